"""Blocks that have left a sliding window may be taken from the tables, and put to any use."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from splitserve.protocol.step import NULL_BLOCK
from tests.backends.compare import assert_right, tokens
from tests.backends.synthetic import SyntheticModel

SMALL = {"num_heads": 2, "num_kv_heads": 1}
MODELS = {
    "all": SyntheticModel(shape=SMALL, windows=(19, 19)),
    "mixed": SyntheticModel(shape=SMALL, windows=(19, None, 5)),  # three cache groups
    "paired": SyntheticModel(shape=SMALL, windows=(None, 17, 17, None)),  # two layers in a block
}


def run(ranks, prompts, steps, *, releases):
    """Each step has a size for each prompt. Gives `[step, prompt, vocab]`."""
    sequences, logits = [ranks.admit(prompt) for prompt in prompts], []
    for sizes in steps:
        chunks = [each.take(size) for each, size in zip(sequences, sizes, strict=True)]
        logits.append(ranks.forward(chunks))
        for sequence in sequences if releases else ():
            ranks.release_behind_windows(sequence)
    assert releases == (NULL_BLOCK in sequences[0].tables[-1])
    return np.stack(logits)


def check_releasing(start, target, dtype, model, steps, **options):
    ends = np.cumsum(steps, axis=0).T
    prompts = [tokens(each[-1], seed, model.spec.vocab_size) for seed, each in enumerate(ends)]
    actual = run(start(model, threads=2, **options), prompts, steps, releases=True)
    for index, prompt in enumerate(prompts):
        assert_right(actual[:, index], model, prompt, ends[index].tolist(), dtype)
    if target.batch_invariant:
        assert_array_equal(actual, run(start(model, **options), prompts, steps, releases=False))


@pytest.mark.parametrize(
    ("layers", "tp", "pp", "block_size"),
    [
        ("all", 1, 1, 16),
        ("all", 2, 2, 16),
        ("mixed", 1, 1, 16),
        ("mixed", 1, 1, 6),
        ("mixed", 2, 1, 16),
        ("mixed", 1, 2, 16),
        ("paired", 2, 2, 16),
    ],
)
def test_released_blocks_are_never_read(start, target, dtype, layers, tp, pp, block_size):
    """On Triton with no TP, the steps that only decode are graphs, with a row of padding."""
    steps = [(33, 2, 20), (1, 1, 1), (1, 1, 1), (15, 1, 14), (1, 1, 1)]
    options = {"tp": tp, "pp": pp, "block_size": block_size, "pool_tokens": 144}
    check_releasing(start, target, dtype, MODELS[layers], steps, max_num_seqs=4, **options)


def test_released_blocks_may_span_hundreds_of_tokens(start, target, dtype):
    model = SyntheticModel(shape=SMALL, windows=(128,))
    steps = [(250,), (20,), (1,), (240,), (1,), (1,)]
    check_releasing(start, target, dtype, model, steps, max_num_seqs=1)
