"""Inputs for the suite, and how near to transformers' logits each dtype must come."""

import functools

import numpy as np

from testkit.oracle import oracle
from testkit.routing import without_near_ties
from tests.backends.synthetic import SyntheticModel

# A row's root-mean-square error, over its spread. One wrong key or position costs far more.
TOLERANCE = {"float32": 1e-4, "float16": 0.015, "bfloat16": 0.1}


def tokens(count, seed=0, vocab_size=512):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


@functools.cache
def tokens_for(model, count, seed, vocab_size):
    """Random tokens whose experts rounding can't change, so that the usual tolerance holds."""
    return without_near_ties(tokens(count, seed, vocab_size), _oracle(model).near_ties, vocab_size)


def _oracle(model):
    return model if isinstance(model, SyntheticModel) else oracle(model)


@functools.lru_cache(maxsize=64)
def _expected(model, token_ids):
    return _oracle(model).logits(token_ids)


def assert_right(actual, model, token_ids, ends, dtype):
    """`actual[i]` must be the logits that follow the first `ends[i]` tokens."""
    expected = _expected(model, tuple(token_ids))[np.asarray(ends) - 1]
    assert actual.shape == expected.shape
    errors = np.sqrt(np.mean((actual - expected) ** 2, axis=1)) / expected.std(axis=1)
    assert errors.max() < TOLERANCE[dtype], dict(zip(ends, errors, strict=True))


def check_alone(ranks, model, dtype, chunk_sizes, seed=0):
    token_ids = tokens_for(model, sum(chunk_sizes), seed, ranks.spec.vocab_size)
    actual = ranks.logits(token_ids, chunk_sizes)
    assert_right(actual, model, token_ids, np.cumsum(chunk_sizes).tolist(), dtype)


def run_together(ranks, prompts, seed, steps_of=(1, 1, 1, 2, 5, 16, 23)):
    """Advance random subsets by random amounts. Gives `{end: logits}` for each prompt."""
    random = np.random.default_rng(seed)
    sequences = [ranks.admit(prompt) for prompt in prompts]
    results = [{} for _ in prompts]
    while live := [index for index, sequence in enumerate(sequences) if sequence.left]:
        chosen = random.permutation(live)[: random.integers(len(live) // 2, len(live)) + 1]
        chunks = []
        for index in chosen:
            count = int(random.choice(steps_of))
            has_logits = count >= sequences[index].left or random.random() < 0.7
            chunks.append(sequences[index].take(count, rows=int(has_logits)))
        wanted = [index for index, chunk in zip(chosen, chunks, strict=True) if chunk.samples]
        for index, row in zip(wanted, ranks.forward(chunks), strict=True):
            results[index][sequences[index].computed] = row
    return results


def check_together(ranks, model, dtype, lengths, seed=0):
    prompts = [tokens_for(model, n, i, ranks.spec.vocab_size) for i, n in enumerate(lengths)]
    for prompt, rows in zip(prompts, run_together(ranks, prompts, seed), strict=True):
        assert_right(np.stack(list(rows.values())), model, prompt, list(rows), dtype)
