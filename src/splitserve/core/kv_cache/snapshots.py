"""Snapshots of recurrent states. A state can't rewind, so a prefix hit needs one at its very end.

    blocks are taken -> a step writes them -> published -> free but findable -> evicted

A snapshot is ordinary blocks of the pool, each named after the prefix and its place in the state.
It is never written again, so a sequence that goes on from one takes a copy.

A full pool first evicts those that a conversation's later turn has superseded. Then it evicts those
of short prefixes while they are over their share, and only then its least recently used blocks.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.core.kv_cache.hashing import snapshot_mark
from splitserve.protocol.step import BlockTables

# A short prefix's snapshot is as large as a long one's, and must not push long prefixes out.
_SHORT_SHARE = 1 / 2
# A chat template may end a prompt with tokens that it leaves out of the next turn's history.
_TEMPLATE_TAIL_TOKENS = 8


def near_end(length: int, block_size: int) -> int:
    """Where a prompt's snapshot is: the last edge of a block that its next turn will share."""
    return max(0, length - _TEMPLATE_TAIL_TOKENS) // block_size * block_size


class NewSnapshot(NamedTuple):
    key: bytes
    tables: BlockTables
    length: int
    dp_rank: int
    edge: bytes  # the hash of the last full block before it, if routers are to hear of it
    turn: int | None  # the sequence whose prompt or answer it ends; None where prompts part


class _Entry(NamedTuple):
    block: int  # its first
    turn: int | None


class _Records:
    """Of one data-parallel group, each the oldest first. Some may have been evicted."""

    def __init__(self) -> None:
        self.all: OrderedDict[bytes, _Entry] = OrderedDict()
        self.short: OrderedDict[bytes, None] = OrderedDict()
        self.superseded: dict[bytes, None] = {}

    def remove(self, key: bytes) -> None:
        for table in (self.all, self.short, self.superseded):
            table.pop(key, None)


class Snapshots:
    def __init__(self, pool: BlockPool, state_blocks: list[int], block_size: int) -> None:
        self._pool, self._state_blocks = pool, state_blocks
        self._capacity = pool.size // pool.dp // max(1, pool.total(state_blocks))
        # A prefix is short if its other blocks are fewer than its snapshot's.
        self._short_tokens = sum(state_blocks) * block_size / max(1, state_blocks.count(0))
        self._records = [_Records() for _ in range(pool.dp)]
        for group, count in enumerate(state_blocks):
            if count:
                pool.before_evicting(group, self._evict_one)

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

    def publish(self, new: NewSnapshot) -> None:
        for group, table in enumerate(new.tables):
            for name, block in zip(self.keys(new.key, group), table, strict=False):
                self._pool.publish(block, name, group)
        first = next(t[0] for t, n in zip(new.tables, self._state_blocks, strict=True) if n)
        if new.edge:
            self._pool.announce(first, snapshot_mark(new.edge))
        records = self._records[new.dp_rank]
        records.remove(new.key)
        records.all[new.key] = _Entry(first, new.turn)
        if new.length < self._short_tokens:
            records.short[new.key] = None
        if len(records.all) > 2 * self._capacity:
            records.remove(next(iter(records.all)))

    def is_better_taken(self, key: bytes, dp_rank: int) -> bool:
        """Than copied, by a later turn: only one conversation has it, and the pool is full."""
        records = self._records[dp_rank]
        is_private = key in records.all and records.all[key].turn is not None
        # The later turn needs a state of its own, and then a snapshot.
        is_full = self._pool.would_evict([2 * count for count in self._state_blocks], dp_rank)
        return is_private and is_full and key not in records.superseded

    def hit(self, key: bytes, dp_rank: int, turn: int, *, goes_further: bool) -> None:
        """Sequence `turn` starts from it. If that `goes_further`, it will have a later snapshot."""
        records = self._records[dp_rank]
        if (entry := records.all.get(key)) is None:
            return
        records.all.move_to_end(key)
        if key in records.short:
            records.short.move_to_end(key)
        if key in records.superseded:  # so several conversations share it
            del records.superseded[key]
            records.all[key] = _Entry(entry.block, None)
        elif entry.turn == turn:  # it resumes after a preemption
            records.superseded[key] = None
        elif goes_further and entry.turn is not None:
            earlier = (other for other, each in records.all.items() if each.turn == entry.turn)
            records.superseded.update(dict.fromkeys(earlier))

    def _evict_one(self, dp_rank: int) -> None:
        records = self._records[dp_rank]
        excess = max(0, len(records.short) - int(self._capacity * _SHORT_SHARE))
        for key in [*records.superseded, *islice(records.short, excess)]:
            if key in records.all and self._pool.are_free([records.all[key].block]):
                records.remove(key)
                if tables := self.find(key, dp_rank):
                    self._pool.forget(chain(*tables))
                    return
