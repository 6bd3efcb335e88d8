"""The sizes of groups, passes and threads, which the experts' conformance suite can't know."""

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from splitserve.config.parallel import Layout
from splitserve.models.layers.layer import LayerStack
from splitserve.models.spec import Quantization
from splitserve.protocol.expert_load import ExpertLoad
from tests.backends.cases import experts
from tests.backends.cpu.single_rank import chunk, model_with, start

QUANTIZATIONS = {
    "floats": None,
    "int8": Quantization(method="int8", bits=8),
    "int4": Quantization(method="gptq", bits=4, group_size=32, act_order=True),
}


def model_of(ffn, **options):
    model = model_with(family="mixtral", **options)
    return replace(model, layers=LayerStack.of(replace(layer, ffn=ffn) for layer in model.layers))


def first_stage(ffn, dtype="float32", *, quantization=None, **options):
    """Its result has a row for every token."""
    model = model_of(ffn, quantization=quantization)
    return start(model, dtype, layout=Layout(pp=2), **options)[0]


def single_tokens(count):
    return [chunk(0, 1, [seed], seed) for seed in range(count)]


@pytest.mark.parametrize("weights", QUANTIZATIONS)
def test_every_size_of_group_gives_a_row_the_same_bits(isa, dtype, weights):
    """The larger steps take several passes, since the scratch has only 32 slots."""
    ffn, chunks = experts(5, 3, size=43, bias=True), single_tokens(32)
    options = {"quantization": QUANTIZATIONS[weights], "max_num_batched_tokens": 32}
    backend = first_stage(ffn, dtype, blocks=32, **options)
    alone = np.concatenate([backend.forward([each]).copy() for each in chunks])
    assert np.isfinite(alone).all()
    for count in range(2, len(chunks) + 1):
        backend.threads = 1 + count % 3
        assert_array_equal(backend.forward(chunks[:count]), alone[:count])


@pytest.mark.parametrize("weights", ["floats", "int4"])
def test_a_group_of_several_blocks_gives_a_row_the_same_bits(isa, weights):
    """Experts this wide take their rows in blocks, and threads share an expert's blocks."""
    options = {"quantization": QUANTIZATIONS[weights], "blocks": 10, "threads": 3}
    backend = first_stage(experts(3, 2, size=1040), "bfloat16", **options)
    whole = backend.forward([chunk(0, 160, range(10))]).copy()
    assert np.isfinite(whole).all()
    assert_array_equal(backend.forward([chunk(150, 160, range(10))]), whole[150:])


def test_a_pass_may_have_more_experts_than_one_call_of_a_kernel_takes():
    backend, chunks = first_stage(experts(300, 200, size=8), threads=2), single_tokens(2)
    together = backend.forward(chunks).copy()
    assert backend.expert_load().reads > 256
    assert np.isfinite(together).all()
    assert_array_equal(together, np.concatenate([backend.forward([c]).copy() for c in chunks]))


def test_the_load_counts_only_the_experts_in_use():
    backend = first_stage(experts(8, 3))
    backend.forward(single_tokens(1))
    assert backend.expert_load() == ExpertLoad(tokens=3, reads=3)
    backend.forward([chunk(0, 1, [block]) for block in range(5)])  # the same token in each
    assert backend.expert_load() == ExpertLoad(tokens=3 + 15, reads=3 + 3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "routing", [{}, {"scoring": "sigmoid", "groups": 4, "top_groups": 2}], ids=["softmax", "groups"]
)
def test_a_row_that_is_not_finite_spoils_no_other(isa, value, routing):
    backend, _ = start(model_of(experts(8, 3, routing)), layout=Layout(pp=2), rank=1)
    chunks, residual = single_tokens(4), np.random.default_rng(0).random((4, 72), np.float32)
    expected = backend.forward(chunks, residual).copy()
    residual[2] = value
    logits = backend.forward(chunks, residual)
    assert np.isnan(logits[2]).all()
    assert np.isfinite(expected).all()
    assert_array_equal(logits[[0, 1, 3]], expected[[0, 1, 3]])
