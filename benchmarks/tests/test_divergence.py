import numpy as np
import pytest

from benchmarks.kv_store import median_interval
from benchmarks.peers.divergence import as_saved, divergence, ratio_of_means


@pytest.mark.parametrize("noise", [0.03, 0.5])
def test_the_floor_of_saved_logits_hardly_changes_the_divergence(noise):
    random = np.random.default_rng(0)
    logits = random.normal(0, 5, (8, 49152)).astype(np.float32)
    noisy = logits + random.normal(0, noise, logits.shape).astype(np.float32)
    p, q = (np.exp(each.astype(float)) for each in (logits, noisy))
    p, q = (each / each.sum(axis=1, keepdims=True) for each in (p, q))
    exact = (p * np.log(p / q)).sum(axis=1).mean()
    assert divergence(as_saved(logits), as_saved(noisy)) == pytest.approx(exact, rel=0.01)


def test_the_stated_uncertainties_match_the_scatter_of_repeats():
    random = np.random.default_rng(0)
    theirs = random.uniform(1, 3, (400, 60))
    ours = theirs * random.normal(1.05, 0.1, theirs.shape)
    ratios, errors = np.transpose(list(map(ratio_of_means, ours, theirs)))
    assert errors.mean() == pytest.approx(ratios.std(), rel=0.1)
    lows, _, highs = np.transpose([median_interval(list(each)) for each in ours / theirs])
    assert 0.93 < ((lows < 1.05) & (highs > 1.05)).mean() < 0.99
