"""On a batch-invariant back end, a row's logits are the same bits however work is divided."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from testkit.checkpoints import make_llama
from tests.backends.cases import CASES
from tests.backends.compare import run_together, tokens


def applies_to(target):
    return target.batch_invariant


@pytest.fixture(params=["tiny_llama", "tiny_gpt2"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def wide_heads(tmp_path_factory):
    shape = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1}
    return make_llama(tmp_path_factory.mktemp("wide-heads"), head_dim=64, **shape)


def decoded(ranks, prompt):
    """The logits after every token, computed one token a step."""
    rows = ranks.logits(prompt, [1] * len(prompt))
    assert np.isfinite(rows).all()  # or NaN would compare equal to NaN
    return rows


@pytest.mark.parametrize("sizes", [[130], [64, 66], [13] * 10, [1, 16, 97, 2, 14]], ids=str)
def test_prefill_in_any_chunks_equals_decode(start, model, sizes):
    ranks, prompt = start(model), tokens(130)
    assert_array_equal(ranks.logits(prompt, sizes), decoded(ranks, prompt)[np.cumsum(sizes) - 1])


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("order", [1, -1], ids=["in-order", "reversed"])
def test_many_chunks_of_one_sequence_in_a_step_equal_decode(start, model, threads, order):
    """In bfloat16, two positions share each word of the value cache."""
    prompt = tokens(63)
    expected = decoded(start(model), prompt)
    ranks = start(model, threads=threads)
    for _ in range(5):
        sequence = ranks.admit(prompt)
        chunks = [sequence.take(1) for _ in prompt]
        assert_array_equal(ranks.forward(chunks[::order]), expected[::order])


def test_neighbours_change_nothing(start, model):
    prompts = [tokens(3 + 3 * seed, seed) for seed in range(18)]
    ranks = start(model)
    alone = [decoded(ranks, prompt) for prompt in prompts]
    for expected, rows in zip(alone, run_together(ranks, prompts, seed=1), strict=True):
        assert_array_equal(list(rows.values()), expected[np.array(list(rows)) - 1])


@pytest.mark.parametrize("change", [{"threads": 2}, {"threads": 5}, {"pp": 3}], ids=str)
def test_threads_and_stages_change_nothing(start, model, change):
    prompt, sizes = tokens(150), [140, 1, 8, 1]
    expected = start(model).logits(prompt, sizes)
    assert np.isfinite(expected).all()
    assert_array_equal(start(model, **change).logits(prompt, sizes), expected)


@pytest.mark.parametrize(
    "case",
    [
        *("window-5", "window-70", "head-norms-of-128", "post-norm-projected"),
        *("int4-groups-of-128", "int4-scattered-odd", "int8-whole-rows", "int8-groups-of-7"),
        *("float-key-and-gate", "mixed-bits-and-groups"),
    ],
)
def test_windows_norms_and_packed_weights_are_invariant_too(start, case):
    model = CASES[case]
    prompts = [tokens(size, size, model.spec.vocab_size) for size in (130, 3, 9, 20, 41)]
    alone = [decoded(start(model), prompt) for prompt in prompts]
    ranks = start(model, threads=3)
    for sizes in ([130], [1, 16, 97, 2, 14]):
        assert_array_equal(ranks.logits(prompts[0], sizes), alone[0][np.cumsum(sizes) - 1])
    for expected, rows in zip(alone, run_together(ranks, prompts, seed=1), strict=True):
        assert_array_equal(list(rows.values()), expected[np.array(list(rows)) - 1])


def test_long_contexts_are_invariant_too(start, wide_heads):
    prompt = tokens(1540)
    ends = np.cumsum(sizes := [512, 512, 1, 512, 1, 1, 1])
    expected = start(wide_heads, pool_tokens=2048).logits(prompt, sizes)
    assert np.isfinite(expected).all()
    other_ends = np.cumsum(other := [300, 211, 1, 500, 13, 500, 15])
    actual = start(wide_heads, pool_tokens=2048, threads=3).logits(prompt, other)
    assert_array_equal(actual[np.isin(other_ends, ends)], expected[np.isin(ends, other_ends)])
