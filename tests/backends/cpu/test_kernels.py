"""The edges of tiles, vectors, segments and the pool, which the conformance suite can't know."""

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from splitserve.backends.cpu.isa import ISA_VARIABLE
from splitserve.backends.reference.backend import ReferenceBackend
from splitserve.models.spec import Quantization
from tests.backends.cpu.single_rank import chunk, model_with, relative_error, start

TOLERANCE = {"float32": 1e-4, "bfloat16": 0.03}


QUANTIZATIONS = {
    "floats": None,
    "int8": Quantization(method="int8", bits=8),
    "int4": Quantization(method="gptq", bits=4, group_size=32, act_order=True),
}


@pytest.mark.parametrize("weights", QUANTIZATIONS)
def test_every_height_of_tile_gives_a_row_the_same_bits(isa, dtype, weights):
    backend, _ = start(model_with(quantization=QUANTIZATIONS[weights]), dtype, blocks=32)
    chunks = [chunk(0, 1, [seed], seed) for seed in range(26)]
    alone = np.concatenate([backend.forward([each]).copy() for each in chunks])
    assert np.isfinite(alone).all()
    for count in range(2, len(chunks) + 1):
        assert_array_equal(backend.forward(chunks[:count]), alone[:count])


@pytest.mark.parametrize("heads", [1, 5, 13, 50])
def test_every_number_of_queries_gives_a_row_the_same_bits(isa, dtype, heads):
    backend, _ = start(model_with(num_heads=heads, num_kv_heads=1), dtype)
    expected = backend.forward([chunk(0, 48, range(3))]).copy()
    assert np.isfinite(expected).all()
    for begin in range(31, 48):
        assert_array_equal(backend.forward([chunk(begin, 48, range(3))]), expected)


@pytest.mark.parametrize(
    ("head_dim", "block_size"),
    [(2, 16), (6, 6), (16, 2), (18, 16), (70, 24), (256, 8), (256, 32), (258, 16), (512, 6)],
)
def test_extreme_heads_are_right_and_stay_inside_the_pool(isa, dtype, head_dim, block_size):
    blocks = -(-275 // block_size)
    steps = [chunk(0, 274, range(blocks)[::-1]), chunk(274, 275, range(blocks)[::-1])]
    model = model_with(head_dim=head_dim, attention_scale=80 / head_dim**0.5)
    native, _ = start(model, dtype, blocks=blocks, block_size=block_size, threads=2)
    reference, _ = start(model, kind=ReferenceBackend, blocks=blocks, block_size=block_size)
    for step in steps:
        assert relative_error(native.forward([step]), reference.forward([step])) < TOLERANCE[dtype]


def test_sharing_out_segments_among_threads_changes_no_bit(isa, dtype):
    backend, _ = start(dtype=dtype, blocks=80)
    long, short = range(50), range(50, 80)
    backend.forward([chunk(0, 500, long)])
    backend.forward([chunk(500, 760, long), chunk(0, 200, short, seed=1)])
    step = [chunk(760, 771, long), chunk(200, 201, short, seed=1)]
    expected = backend.forward(step).copy()
    assert np.isfinite(expected).all()
    backend.threads = 4
    assert_array_equal(backend.forward(step), expected)


def test_segments_that_overflow_the_scratch_are_shared_out_in_turns(dtype):
    """Of the 9 segments' results for these 768 queries, the scratch holds 4 at a time."""
    model = model_with(num_layers=1, num_heads=48, num_kv_heads=1, head_dim=512, max_positions=2304)
    backend, _ = start(model, dtype, blocks=144, max_num_batched_tokens=2304)
    backend.forward([replace(chunk(0, 2304, range(144)), samples=[])])
    step = chunk(2288, 2304, range(144))
    step = replace(step, samples=step.samples * 16)
    expected = backend.forward([step]).copy()
    assert np.isfinite(expected).all()
    backend.threads = 2
    assert_array_equal(backend.forward([step]), expected)


@pytest.mark.parametrize("window", [1, 7, 256, 261])
def test_a_window_may_leave_a_segment_in_the_middle_of_a_span(isa, dtype, window):
    model, blocks = model_with(windows=(window, window)), range(34)
    backend, _ = start(model, dtype, blocks=34, max_num_batched_tokens=544)
    backend.forward([chunk(0, 544, blocks)])
    steps = [chunk(position, position + 1, blocks) for position in range(508, 528)]
    alone = np.concatenate([backend.forward([step]).copy() for step in steps])
    reference, _ = start(model, kind=ReferenceBackend, blocks=34, max_num_batched_tokens=544)
    assert relative_error(alone[-1:], reference.forward([chunk(0, 528, blocks)])) < TOLERANCE[dtype]
    for backend.threads in (1, 4):
        for step, expected in zip(steps, alone, strict=True):
            assert_array_equal(backend.forward([chunk(505, step.start + 1, blocks)])[0], expected)


@pytest.mark.heavy
def test_a_context_of_32k_tokens_matches_the_reference():
    length, step = 32768, 512
    model = model_with(num_layers=1, num_heads=1, num_kv_heads=1, max_positions=length)
    blocks = range(length // 16)
    native, _ = start(model, blocks=len(blocks), threads=2)
    reference, _ = start(model, kind=ReferenceBackend, blocks=len(blocks))
    for begin in range(0, length, step):
        work = [chunk(begin, begin + step, blocks)]
        actual, expected = native.forward(work), reference.forward(work)
    assert relative_error(actual, expected) < TOLERANCE["float32"]


def test_kv_moves_between_instruction_sets(isa, dtype, monkeypatch):
    source, source_pool = start(dtype=dtype)
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    target, target_pool = start(dtype=dtype)
    assert source.kv_format == target.kv_format

    source.forward([chunk(0, 101, range(8))])
    target_pool[...] = source_pool
    step = [chunk(101, 102, range(8))]
    assert relative_error(target.forward(step), source.forward(step)) < TOLERANCE[dtype]


def test_kv_formats_differ_by_type_and_from_the_reference():
    backends = [start(), start(dtype="bfloat16"), start(kind=ReferenceBackend)]
    assert len({backend.kv_format for backend, _ in backends}) == 3
