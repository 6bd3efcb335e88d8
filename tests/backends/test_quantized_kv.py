"""Quantised KV stays near the exact answer, and every back end rounds it as the reference does."""

import dataclasses
import functools

import numpy as np
import pytest

from testkit.checkpoints import make_model
from testkit.oracle import oracle
from tests.backends.cases import ATTENTION_FORMS, ODD, SANDWICHES
from tests.backends.compare import tokens
from tests.backends.synthetic import SyntheticModel
from tests.models.cases import MODELS
from tests.support.ranks import REFERENCE, Ranks, SavedModel

# Root-mean-square errors of logits, over their spread. A wrong scale or slot costs far more.
FROM_EXACT = {"int8": 0.03, "fp8": 0.12}
CHUNKS = [21, 1, 1, 14]
SYNTHETIC = {
    "sinks": ATTENTION_FORMS["sinks"],
    "odd": SyntheticModel(shape=ODD | {"head_dim": 18}),
    **{name: SANDWICHES[name] for name in ("heads-of-512", "shared-kv", "spread-heads")},
}


def error(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()


def logits_of(ranks, token_ids):
    sequence = ranks.admit(token_ids)
    return np.concatenate([ranks.forward([sequence.take(size, rows=size)]) for size in CHUNKS])


@functools.cache
def expected_of(name, kv):
    """The model, its tokens, their exact logits, and the reference back end's."""
    model = dataclasses.replace(SYNTHETIC[name], kv_quantization=kv)
    token_ids = tokens(sum(CHUNKS), vocab_size=model.spec.vocab_size)
    return model, token_ids, model.logits(token_ids), logits_of(Ranks(REFERENCE, model), token_ids)


@pytest.mark.parametrize("kv", FROM_EXACT)
@pytest.mark.parametrize("name", SYNTHETIC)
def test_logits_are_near_the_exact_ones_and_nearer_the_references(target, name, kv):
    model, token_ids, exact, reference = expected_of(name, kv)
    actual = logits_of(Ranks(target, model), token_ids)
    assert error(actual, exact) < FROM_EXACT[kv]
    assert error(actual, reference) < error(reference, exact) / 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        return make_model(tmp_path_factory.mktemp(name), MODELS[name][0], **MODELS[name][1])

    return save


@pytest.mark.parametrize(
    ("name", "kv"), [("deepseek", "int8"), ("deepseek", "fp8"), ("qwen3.5", "int8")]
)
def test_latent_and_hybrid_models_stay_near_transformers(target, saved, name, kv):
    model, token_ids = SavedModel(saved(name), kv), tokens(sum(CHUNKS))
    actual, exact = (
        logits_of(Ranks(target, model), token_ids),
        oracle(saved(name)).logits(token_ids),
    )
    # The median, since rounding may change a token's experts.
    assert 1e-4 < np.median(list(map(error, actual, exact))) < FROM_EXACT[kv]


def test_int8_keys_keep_their_precision_beside_outlier_channels(target):
    """Such channels would take nearly all the levels, but for the Hadamard transform."""
    model = SyntheticModel(shape={"head_dim": 128}, kv_quantization="int8", key_outlier=50)
    token_ids = tokens(sum(CHUNKS), vocab_size=model.spec.vocab_size)
    assert error(logits_of(Ranks(target, model), token_ids), model.logits(token_ids)) < 0.05


@pytest.mark.parametrize("kv", FROM_EXACT)
@pytest.mark.parametrize("name", ["key", "value"])
def test_a_nan_is_not_rounded_to_a_number(target, name, kv):
    model = SyntheticModel(kv_quantization=kv)
    model.bias(next(each for each in model.spec.weights() if each.name == name))[3] = np.nan
    assert np.isnan(Ranks(target, model).logits([1, 2, 3], [3])).all()
