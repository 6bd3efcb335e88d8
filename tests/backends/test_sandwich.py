"""Gemma's forms of layer, and gated attention, on every back end."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from splitserve.protocol.expert_load import ExpertLoad
from tests.backends.cases import EXPERTS, SANDWICHES
from tests.backends.compare import check_alone, check_together, run_together, tokens
from tests.backends.test_windows import check_releasing


@pytest.mark.parametrize("case", SANDWICHES)
def test_each_form_gives_the_right_logits(start, dtype, case):
    model = SANDWICHES[case]
    check_together(start(model, threads=2, pool_tokens=128), model, dtype, [1, 9, 40])


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("gated-odd", {"tp": 3}),
        ("packed", {"tp": 2}),
        ("shared-kv", {"tp": 2, "pp": 2}),  # each stage embeds the tokens
        ("spread-heads", {"tp": 3}),
        ("experts", {"tp": 2, "pp": 2}),
        ("experts", {"dp": 2, "tp": 2, "expert_parallel": True}),
    ],
    ids=str,
)
def test_shards_of_each_form_add_up_to_the_whole(start, dtype, case, layout):
    model = SANDWICHES[case]
    check_together(start(model, pool_tokens=128, **layout), model, dtype, [1, 21, 9])


def test_wide_heads_read_a_context_of_hundreds_of_tokens(start, dtype):
    model = SANDWICHES["heads-of-512"]
    check_alone(start(model, threads=3, pool_tokens=288), model, dtype, [270, 1, 2])


@pytest.mark.parametrize("block_size", [6, 16])
@pytest.mark.parametrize("case", ["spread-heads", "shared-kv"])
def test_every_table_may_release_its_blocks(start, target, dtype, case, block_size):
    model, steps = SANDWICHES[case], [(33, 2), (1, 1), (15, 14), (1, 1)]
    check_releasing(start, target, dtype, model, steps, block_size=block_size, pool_tokens=96)


def test_the_wide_layers_of_one_case_really_have_several_tables(start):
    [setup] = start(SANDWICHES["spread-heads"], pool_tokens=16).setups
    assert [setup.cache_slot(layer).groups for layer in range(2)] == [2, 1]


@pytest.mark.parametrize("case", SANDWICHES)
def test_no_form_depends_on_the_batch_the_chunks_or_the_threads(start, target, case):
    if not target.batch_invariant:
        pytest.skip("its sums depend on the batch")
    model = SANDWICHES[case]
    prompts = [tokens(size, size, model.spec.vocab_size) for size in (3, 9, 30)]
    ranks = start(model, pool_tokens=128)
    alone = [ranks.logits(prompt, [1] * len(prompt)) for prompt in prompts]
    assert np.isfinite(alone[-1]).all()
    ranks.backends[0].threads = 3
    for expected, rows in zip(alone, run_together(ranks, prompts, seed=1), strict=True):
        assert_array_equal(list(rows.values()), expected[np.array(list(rows)) - 1])
    assert_array_equal(ranks.forward([ranks.admit(prompts[-1]).take(30, rows=17)]), alone[-1][13:])


def test_a_shared_expert_is_no_part_of_the_load(start):
    ranks = start(EXPERTS["shared-with-a-gate"], pool_tokens=16)
    ranks.forward([ranks.admit([5]).take(1)])
    assert ranks.backends[0].expert_load() == ExpertLoad(tokens=2, reads=2)
