"""A chunk may ask for the logits of any number of its last tokens."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.backends.cases import CASES
from tests.backends.compare import assert_right, tokens

# Two layers, since a back end may compute only the wanted rows of the last.
MODEL = CASES["window-in-one-layer"]


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2)], ids=["one-rank", "sharded"])
def test_rows_of_one_chunk_equal_those_of_one_token_chunks(start, target, dtype, tp, pp):
    ranks = start(MODEL, tp=tp, pp=pp, threads=2, pool_tokens=256)
    prompts = [tokens(size, size, MODEL.spec.vocab_size) for size in (40, 7, 3)]
    long, short, silent = map(ranks.admit, prompts)
    first = ranks.forward([short.take(3, rows=2), silent.take(3, rows=0), long.take(21, rows=21)])
    second = ranks.forward([long.take(19, rows=10), short.take(1)])
    for prompt, actual, ends in (
        (prompts[0], [*first[2:], *second[:10]], [*range(1, 22), *range(31, 41)]),
        (prompts[1], [*first[:2], second[10]], [2, 3, 4]),
    ):
        sequence = ranks.admit(prompt)
        singly = ranks.forward([sequence.take(1) for _ in prompt])[np.array(ends) - 1]
        assert_right(np.stack(actual), MODEL, prompt, ends, dtype)
        assert_right(singly, MODEL, prompt, ends, dtype)
        if target.batch_invariant:
            assert_array_equal(actual, singly)


def test_a_step_may_have_more_rows_than_sequences(start, dtype):
    ranks = start(MODEL, threads=2, max_num_seqs=1, max_num_batched_tokens=37)
    sequence = ranks.admit(tokens(37, vocab_size=MODEL.spec.vocab_size))
    logits = ranks.forward([sequence.take(37, rows=37)])
    assert_right(logits, MODEL, sequence.token_ids, range(1, 38), dtype)
