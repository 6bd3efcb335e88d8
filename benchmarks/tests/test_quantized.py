"""The benchmarks of quantised models measure the models that they say they do."""

import numpy as np
import pytest

from benchmarks.perplexity import window_losses
from benchmarks.quantized import write_gptq
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from splitserve.models.loader.tensors import modules
from testkit.checkpoints import make_model, random_prompt
from testkit.oracle import oracle


def test_perplexity_is_of_transformers_probabilities(tiny_llama):
    windows = np.array([random_prompt(20, seed) for seed in range(2)])
    measured = window_losses(find_model(tiny_llama), "float32", 1, windows)
    for window, loss in zip(windows, measured, strict=True):
        odds = np.exp(oracle(tiny_llama).logits(window.tolist())[:-1].astype(float))
        chances = odds[range(19), window[1:]] / odds.sum(axis=1)
        assert loss == pytest.approx(-np.log(chances).mean(), rel=1e-4)


def test_the_4_bit_copy_is_within_half_a_step_of_the_original(tmp_path):
    source = find_model(make_model(tmp_path / "original", "llama", tie_word_embeddings=True))
    write_gptq(source, tmp_path, 32)
    copy, original = (
        open_weights(s).linear(modules(s.spec)["up", 1].weight).matrix
        for s in (find_model(tmp_path), source)
    )
    scales, zeros = copy.scales[:, copy.groups], copy.zeros[:, copy.groups]
    assert (np.abs((copy.codes - zeros) * scales - original.values) <= 0.51 * scales).all()
