"""Snapshots of recurrent states. A state can't rewind, so a prefix hit needs one at its very end.

    blocks are taken -> a step writes them -> published -> free but findable -> evicted

A snapshot is ordinary blocks of the pool, each named after the prefix and its place in the state.
It is never written again, so a sequence that goes on from one takes a copy.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.core.kv_cache.hashing import snapshot_mark
from splitserve.protocol.step import BlockTables

# A short prompt's snapshot is as large as a long one's, and must not push long prefixes out.
_POOL_SHARE = 1 / 2
# A chat template may end a prompt with tokens that it leaves out of the next turn's history.
_TEMPLATE_TAIL_TOKENS = 8


def near_end(length: int, block_size: int) -> int:
    """Where a prompt's snapshot is: the last edge of a block that its next turn will share."""
    return max(0, length - _TEMPLATE_TAIL_TOKENS) // block_size * block_size


class Snapshots:
    def __init__(self, pool: BlockPool, state_blocks: list[int]) -> None:
        self._pool, self._state_blocks = pool, state_blocks
        size = max(1, pool.total(state_blocks))
        self._most = max(2, int(pool.size // pool.dp * _POOL_SHARE) // size)
        # For each data-parallel group, the least recently used first. Some may have been evicted.
        self._kept: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(pool.dp)]

    def keys(self, key: bytes, group: int) -> Iterator[bytes]:
        """Of one group's blocks, for the prefix that `key` names."""
        return (key + index.to_bytes(4) for index in range(self._state_blocks[group]))

    def find(self, key: bytes, dp_rank: int, pool: BlockPool | None = None) -> BlockTables | None:
        """None unless all of it is there."""
        tables = []
        for group, count in enumerate(self._state_blocks):
            tables.append((pool or self._pool).find(self.keys(key, group), group, dp_rank))
            if len(tables[-1]) < count:
                return None
        return tables

    def publish(self, key: bytes, tables: BlockTables, dp_rank: int, edge: bytes = b"") -> None:
        """`edge` is the hash of the last full block before it."""
        for group, table in enumerate(tables):
            for name, block in zip(self.keys(key, group), table, strict=False):
                self._pool.publish(block, name, group)
        if edge:
            own = (table for table, count in zip(tables, self._state_blocks, strict=True) if count)
            self._pool.announce(next(own)[0], snapshot_mark(edge))
        self.touch(key, dp_rank)

    def touch(self, key: bytes, dp_rank: int) -> None:
        kept = self._kept[dp_rank]
        kept[key] = None
        kept.move_to_end(key)
        if len(kept) > self._most:
            oldest, _ = kept.popitem(last=False)
            self._pool.forget(chain(*self.find(oldest, dp_rank) or ()))
