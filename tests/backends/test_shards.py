"""Ranks that each hold part of the model add up to the whole."""

import pytest

from tests.backends.compare import assert_right, tokens


@pytest.mark.parametrize(
    ("family", "tp", "pp"),
    [
        ("tiny_llama", 2, 1),  # 5 + 4 heads: both ranks hold part of the middle group
        ("tiny_llama", 3, 1),  # a group each
        ("tiny_llama", 9, 1),  # three copies of each KV head
        ("tiny_llama", 1, 6),  # middle stages, and a tied head away from its embedding
        ("tiny_llama", 4, 2),
        ("tiny_gpt2", 4, 1),  # learned positions and biases must be added once
        ("tiny_gpt2", 2, 3),
    ],
)
def test_shards_match_transformers(start, dtype, family, tp, pp, request):
    model = request.getfixturevalue(family)
    ranks = start(model, tp=tp, pp=pp, pool_tokens=128)
    long, short = ranks.admit(tokens(41)), ranks.admit(tokens(4, seed=1))
    ranks.forward([long.take(19, rows=0)])
    mixed = ranks.forward([short.take(3), long.take(21)])
    decode = ranks.forward([long.take(1), short.take(1)])
    assert_right(mixed[:1], model, short.token_ids, [3], dtype)
    assert_right(mixed[1:], model, long.token_ids, [40], dtype)
    assert_right(decode[:1], model, long.token_ids, [41], dtype)
    assert_right(decode[1:], model, short.token_ids, [4], dtype)
