"""The host pool, by entry. It is the RAM tier, and all KV passes through it to and from a store."""

from itertools import chain
from typing import NamedTuple

from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.core.kv_cache.manager import KVCacheManager
from splitserve.models.cache_groups import CacheSpec
from splitserve.protocol.step import BlockTables


class Kind(NamedTuple):
    """The cache groups with one spec. Layouts divide its layers between them in their own ways."""

    spec: CacheSpec
    groups: list[int]
    is_state: bool
    counts: list[int]  # an entry's blocks in each of the instance's groups
    size: int  # their sum


class Entry(NamedTuple):
    """What a tier keeps or lacks as a whole: one kind's KV for one block, or one snapshot."""

    kind: int
    hash: bytes
    dp_rank: int


def flat(tables: BlockTables) -> list[int]:
    return list(chain(*tables))


class HostCache:
    def __init__(self, kv: KVCacheManager) -> None:
        self.pool, self._kv = kv.host, kv
        self.kinds = [_kind(kv, spec) for spec in dict.fromkeys(kv.groups)]

    def share(self, fraction: float) -> int:
        """In blocks."""
        return max(1, int(self.pool.size // self.pool.dp * fraction))

    def size(self, entry: Entry) -> int:
        return self.kinds[entry.kind].size

    def find(self, entry: Entry, pool: BlockPool | None = None) -> BlockTables | None:
        """None unless all of it is there. Takes no reference."""
        kind, pool = self.kinds[entry.kind], pool or self.pool
        tables: BlockTables = [[] for _ in kind.counts]
        for group in kind.groups:
            tables[group] = pool.find(self._keys(entry, group), group, entry.dp_rank)
            if len(tables[group]) < kind.counts[group]:
                return None
        unwritten = self._kv.swapping_out if pool is self.pool else None
        return None if unwritten and any(b in unwritten for b in chain(*tables)) else tables

    def allocate(self, entry: Entry) -> BlockTables | None:
        return self.pool.allocate(self.kinds[entry.kind].counts, entry.dp_rank)

    def publish(self, entry: Entry, tables: BlockTables) -> None:
        kind = self.kinds[entry.kind]
        for group in kind.groups:
            announce = group == 0 and not kind.is_state
            for key, block in zip(self._keys(entry, group), tables[group], strict=True):
                self.pool.publish(block, key, group, announce=announce)

    def touch(self, entries: list[Entry]) -> list[Entry]:
        """Count a use of a prefix, so that its tail is evicted first. Returns those it lacks."""
        found = list(map(self.find, entries))
        blocks = [block for tables in found if tables for block in chain(*tables)]
        self.pool.retain(blocks)
        self.pool.release(blocks)
        return [entry for entry, tables in zip(entries, found, strict=True) if tables is None]

    def _keys(self, entry: Entry, group: int) -> list[bytes]:
        if self.kinds[entry.kind].is_state:
            return list(self._kv.cache.snapshots.keys(entry.hash, group))
        return [entry.hash]


def _kind(kv: KVCacheManager, spec: CacheSpec) -> Kind:
    groups = [group for group, other in enumerate(kv.groups) if other == spec]
    state = kv.demand.state_blocks[groups[0]]
    counts = [(state or 1) * (other == spec) for other in kv.groups]
    return Kind(spec, groups, state > 0, counts, sum(counts))
