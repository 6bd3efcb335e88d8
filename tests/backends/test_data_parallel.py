"""Groups that attend for their own sequences and share the experts, on every back end."""

import numpy as np
import pytest

from tests.backends.cases import EXPERTS
from tests.backends.compare import check_alone, check_together, run_together, tokens


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("clamped-with-biases", {"dp": 3, "expert_parallel": True}),  # 2 + 2 + 1 experts
        ("clamped-with-biases", {"dp": 2, "tp": 2}),  # one of four ranks adds the bias
        ("shared", {"dp": 2, "tp": 2, "expert_parallel": True}),
        ("shared-with-a-gate", {"dp": 2}),
        ("dense-between", {"dp": 2, "pp": 2, "expert_parallel": True}),
        ("int4-scattered", {"dp": 2}),
    ],
    ids=str,
)
def test_groups_with_many_rows_few_or_none_give_the_right_logits(start, dtype, case, layout):
    model = EXPERTS[case]
    check_together(start(model, pool_tokens=128, **layout), model, dtype, [1, 30, 9])


def test_one_group_may_have_a_whole_step(start, dtype):
    model = EXPERTS["shared"]
    ranks = start(model, dp=2, pool_tokens=64, max_num_batched_tokens=24)
    check_alone(ranks, model, dtype, [24, 1])


def test_logits_depend_neither_on_the_batch_nor_on_the_group(start, target, dtype):
    if not target.batch_invariant:
        pytest.skip("its sums depend on the batch")
    ranks = start(EXPERTS["shared"], dp=3, tp=2, expert_parallel=True)
    prompt = tokens(20, vocab_size=ranks.spec.vocab_size)
    alone = [ranks.logits(prompt, [20])[0] for _ in range(3)]  # in each group
    crowded = [rows[20] for rows in run_together(ranks, [prompt] * 4, seed=0)]
    assert all(np.array_equal(each, alone[0]) for each in alone + crowded)
