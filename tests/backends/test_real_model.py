"""bfloat16 costs a real model almost nothing on the native paths."""

import numpy as np

from testkit.checkpoints import PROSE, SMOLLM
from testkit.oracle import oracle
from tests.support.ranks import Ranks


def applies_to(target):
    return target.name.startswith("native")


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def test_smollm_in_bfloat16_is_within_a_thousandth_of_a_nat_of_transformers(target):
    prompt, sizes = oracle(SMOLLM).tokenizer.encode(PROSE)[:160], [4] * 40
    ranks = Ranks(target, SMOLLM, "bfloat16", pool_tokens=256, threads=2)
    actual = log_softmax(ranks.logits(prompt, sizes))
    expected = log_softmax(oracle(SMOLLM).logits(prompt)[np.cumsum(sizes) - 1])
    assert (np.exp(expected) * (expected - actual)).sum(axis=1).mean() < 1e-3
