"""KV lives in the pool's blocks and nowhere else, in pages that can be moved one by one."""

import numpy as np
import pytest

from splitserve.errors import ConfigError
from splitserve.models.sharding import reshard
from tests.backends.compare import assert_right, check_alone, check_together, tokens
from tests.support.ranks import Sequence


@pytest.mark.parametrize("block_size", [2, 8, 22, 48, 256])
def test_other_block_sizes_give_the_same_answers(start, dtype, tiny_llama, block_size):
    check_together(start(tiny_llama, block_size=block_size), tiny_llama, dtype, [3, 33, 50])


@pytest.mark.parametrize("block_size", [1, 5])
def test_an_odd_block_size_works_or_is_refused(start, target, dtype, tiny_llama, block_size):
    if target.odd_block_sizes:
        check_together(start(tiny_llama, block_size=block_size), tiny_llama, dtype, [3, 33])
    else:
        with pytest.raises(ConfigError, match="--block-size"):
            start(tiny_llama, block_size=block_size)


def test_what_a_block_held_before_does_not_show(start, dtype, tiny_llama):
    ranks = start(tiny_llama, pool_tokens=48)
    ranks.pools[0][...] = np.random.default_rng(0).integers(256, size=ranks.pools[0].shape)
    check_alone(ranks, tiny_llama, dtype, [3, 1, 44], seed=1)
    check_alone(ranks, tiny_llama, dtype, [1, 1, 17, 1], seed=2)


def test_a_step_writes_only_the_blocks_of_its_own_tokens(start, tiny_llama):
    ranks = start(tiny_llama)
    sequence = ranks.admit(tokens(80))
    ranks.forward([sequence.take(32)])
    before = ranks.pools[0].copy()
    ranks.forward([sequence.take(17)])
    changed = (ranks.pools[0] != before).any(axis=(1, 2, 3))
    assert set(np.flatnonzero(changed)) == set(sequence.blocks[2:4])


def test_a_step_with_no_logit_rows_stores_its_kv(start, dtype, tiny_llama):
    ranks = start(tiny_llama)
    sequence = ranks.admit(tokens(21))
    assert len(ranks.forward([sequence.take(20, rows=0)])) == 0
    assert_right(ranks.forward([sequence.take(1)]), tiny_llama, sequence.token_ids, [21], dtype)


def test_a_chunk_sees_the_earlier_chunks_of_its_own_step(start, dtype, tiny_llama):
    ranks = start(tiny_llama)
    sequence = ranks.admit(tokens(19))
    ranks.forward([sequence.take(13)])
    logits = ranks.forward([sequence.take(1) for _ in range(6)])
    assert_right(logits, tiny_llama, sequence.token_ids, range(14, 20), dtype)


def test_sequences_may_share_the_blocks_of_a_prefix(start, dtype, tiny_llama):
    ranks = start(tiny_llama)
    first = ranks.admit(tokens(40))
    ranks.forward([first.take(35)])
    second = ranks.admit(first.token_ids[:32] + tokens(9, seed=1))
    second.blocks[:2], second.computed = first.blocks[:2], 32
    rows = ranks.forward([second.take(9), first.take(5)])
    assert_right(rows[:1], tiny_llama, second.token_ids, [41], dtype)
    assert_right(rows[1:], tiny_llama, first.token_ids, [40], dtype)


def test_a_neighbour_whose_kv_is_nan_harms_no_other_row(start, dtype, tiny_llama):
    ranks = start(tiny_llama)
    healthy, poisoned = ranks.admit(tokens(5)), ranks.admit(tokens(20))
    poisoned.computed = 16  # never written
    rows = ranks.forward([poisoned.take(4), healthy.take(5)])
    assert np.isnan(rows[0]).all()
    assert_right(rows[1:], tiny_llama, healthy.token_ids, [5], dtype)


def test_pages_copied_into_another_layout_continue_the_sequence(start, dtype, tiny_llama):
    def cut(part):
        return slice(part.start, part.stop)

    source, target = start(tiny_llama, tp=2), start(tiny_llama, pp=2)
    assert source.backends[0].kv_format == target.backends[0].kv_format
    sequence = source.admit(tokens(39))
    source.forward([sequence.take(37)])
    moved = Sequence(sequence.token_ids, [[2, 0, 1]], computed=37)
    for rank, pool in enumerate(target.pools):
        for there, here in reshard(source.spec, source.layout, target.layout, rank):
            pages = source.pools[there.shard.rank][sequence.blocks]
            pages = pages[:, cut(there.layers), cut(there.heads)]
            pool[moved.blocks, cut(here.layers), cut(here.heads)] = pages
    rows = np.concatenate([target.forward([moved.take(1)]) for _ in range(2)])
    assert_right(rows, tiny_llama, sequence.token_ids, [38, 39], dtype)
