"""Experts, and the forms of attention that come with them, on every back end."""

import numpy as np
import pytest

from tests.backends.cases import ATTENTION_FORMS, EXPERTS
from tests.backends.compare import assert_right, check_alone, check_together, tokens
from tests.support.ranks import Ranks


@pytest.mark.parametrize("case", EXPERTS)
def test_each_token_gets_the_weighted_sum_of_its_experts(start, dtype, case):
    model = EXPERTS[case]
    check_alone(start(model, threads=2), model, dtype, [37, 1, 5, 1])


def test_float32_decides_even_close_choices_rightly(target):
    model, token_ids = EXPERTS["many"], tokens(24, vocab_size=192)
    assert model.near_ties(token_ids).sum() > 12
    actual = Ranks(target, model).logits(token_ids, [16] + [1] * 8)
    assert_right(actual, model, token_ids, list(range(16, 25)), "float32")


def test_experts_serve_mixed_batches(start, dtype):
    model = EXPERTS["dense-between"]
    check_together(start(model, threads=3), model, dtype, [1, 2, 17, 30])


def test_a_step_with_no_logit_rows_passes_the_last_experts_by(start):
    ranks = start(EXPERTS["shared"])
    sequence = ranks.admit(range(6))
    assert len(ranks.forward([sequence.take(5, rows=0)])) == 0
    assert np.isfinite(ranks.forward([sequence.take(1)])).all()


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tp", "ep"])
@pytest.mark.parametrize(
    ("case", "tp", "pp"),
    [
        ("groups", 2, 1),
        ("top-1", 3, 1),  # most rows choose nothing of a rank's
        ("clamped-with-biases", 3, 1),  # 2 + 2 + 1 experts, and each bias is added once
        ("odd", 2, 1),
        ("shared", 2, 1),
        ("shared-with-a-gate", 3, 1),
        ("dense-between", 2, 2),
        ("int4-groups-of-128", 3, 1),  # shards begin and end inside groups
        ("int4-scattered", 2, 1),
    ],
)
def test_shards_of_experts_add_up_to_the_whole(start, dtype, case, tp, pp, expert_parallel):
    model = EXPERTS[case]
    ranks = start(model, tp=tp, pp=pp, expert_parallel=expert_parallel, pool_tokens=64)
    check_alone(ranks, model, dtype, [37, 1, 5, 1])


@pytest.mark.parametrize("tp", [1, 3])  # with 3, two ranks hold one KV head
@pytest.mark.parametrize("case", ATTENTION_FORMS)
def test_sinks_partial_rope_wide_norms_and_multipliers(start, dtype, case, tp):
    model = ATTENTION_FORMS[case]
    check_alone(start(model, tp=tp, threads=2), model, dtype, [1, 36, 1, 5, 1])


def test_a_sink_counts_once_in_a_long_context(start, dtype):
    model = ATTENTION_FORMS["sinks-odd"]
    check_alone(start(model, threads=3), model, dtype, [500, 200, 1, 1])
