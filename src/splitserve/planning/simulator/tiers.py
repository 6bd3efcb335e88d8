"""The tiers under the pools: stores of a set size, and links that move one thing at a time."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from splitserve.config.kv_store import StoreName
from splitserve.config.parallel import Layout
from splitserve.models.cache_groups import CacheSpec, StateCacheSpec
from splitserve.models.sharding import shard_of
from splitserve.planning.costs.base import LinkSpeed
from splitserve.planning.simulator.clock import Clock
from splitserve.planning.simulator.cluster import InstancePlacement, SimulatedCluster
from splitserve.planning.simulator.copies import SWAP_BYTES_PER_S
from splitserve.protocol.kv_store import CopyKV, LookupKV, ReadKV, StoreCommand, StoreDone, WriteKV
from splitserve.protocol.launch import InstanceConfig

# Assumed: one NVMe drive in each node, and a round trip to the ranks' threads.
_DISK = LinkSpeed(latency_s=200e-6, bytes_per_s=3e9)
_COPY_LATENCY_S = 100e-6
_LOOKUP_S = 2e-6  # for each block

_Key = tuple[int, bytes]  # a kind of cache, and a hash


def entry_bytes(config: InstanceConfig) -> dict[CacheSpec, int]:
    """For each kind of cache, what a store keeps for one block, or for one snapshot."""
    sizes, size, dtype = Counter[CacheSpec](), config.cache.block_size, config.dtype
    for group in shard_of(config.model.spec, Layout(), 0).cache.groups:
        spec = group.spec
        blocks = spec.blocks(size, dtype) if isinstance(spec, StateCacheSpec) else 1
        sizes[spec] += blocks * size * len(group.layers) * group.layer_bytes(dtype)
    return dict(sizes)


@dataclass
class _Link:
    speed: LinkSpeed
    free_at: float = 0.0

    def done_at(self, size_bytes: int, now: float) -> float:
        self.free_at = max(self.free_at, now) + size_bytes / self.speed.bytes_per_s
        return self.free_at + self.speed.latency_s


class _Store:
    def __init__(self, capacity_bytes: float) -> None:
        self.entries: OrderedDict[_Key, int] = OrderedDict()  # the least recently used first
        self.used_bytes, self._capacity_bytes = 0, capacity_bytes

    def use(self, key: _Key) -> bool:
        if is_here := key in self.entries:
            self.entries.move_to_end(key)
        return is_here

    def put(self, key: _Key, size_bytes: int) -> int:
        """Returns the bytes written."""
        if self.use(key):
            return 0
        self.entries[key] = size_bytes
        self.used_bytes += size_bytes
        while self.used_bytes > self._capacity_bytes:
            self.used_bytes -= self.entries.popitem(last=False)[1]
        return size_bytes


class SimulatedStores:
    """Each node has its own folder, and all share Mooncake Store. One with no size is endless."""

    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster
        self._stores: dict[tuple[StoreName, int], _Store] = {}
        self._links: dict[tuple[StoreName, int, bool], _Link] = {}

    def reach(self, name: StoreName, node: int, *, writes: bool) -> tuple[_Store, _Link]:
        instances = self._cluster.instances
        config, is_disk = instances[0].config.cache.kv_store, name == "disk"
        if (key := (name, node * is_disk)) not in self._stores:
            size_bytes = config.disk_bytes if is_disk else config.lent_bytes * len(instances)
            self._stores[key] = _Store(size_bytes or math.inf)
        speed = _DISK if is_disk else self._cluster.costs.hardware.between_nodes
        return self._stores[key], self._links.setdefault((name, node, writes), _Link(speed))


class SimulatedTiers:
    """One instance's ranks, as they answer the commands of its core."""

    def __init__(
        self,
        clock: Clock,
        stores: SimulatedStores,
        placement: InstancePlacement,
        groups: list[CacheSpec],
        answer: Callable[[StoreDone], None],
    ) -> None:
        config, self._node = placement.config, placement.ranks[0].node
        self._clock, self._stores, self._answer = clock, stores, answer
        sizes = entry_bytes(config)
        self._entry_bytes = list(sizes.values())
        self._kind_of = list(map(list(sizes).index, groups))
        cache = shard_of(config.model.spec, config.layout, 0).cache
        self._block_bytes = config.cache.block_size * cache.block_token_bytes(config.dtype)
        # A block is on so many ranks, which copy their parts at once.
        ranks = config.layout.tp * config.layout.pp // len(cache.partitions)
        self._block_bytes *= ranks
        speed = LinkSpeed(_COPY_LATENCY_S, SWAP_BYTES_PER_S * ranks)
        self._buses = _Link(speed), _Link(speed)

    def start(self, command: StoreCommand) -> None:
        clock = self._clock
        if isinstance(command, CopyKV):
            size_bytes = len(command.pairs) * self._block_bytes
            done_at = self._buses[command.to_host].done_at(size_bytes, clock.now)
            clock.at(done_at, self._answer, StoreDone(command.id, size_bytes))
            return
        writes = isinstance(command, WriteKV)
        store, link = self._stores.reach(command.store, self._node, writes=writes)
        if isinstance(command, LookupKV):
            done_at = clock.now + link.speed.latency_s + _LOOKUP_S * len(command.hashes)
            clock.at(done_at, self._look_up, store, command)
            return
        keys = [
            (next(k for k, t in zip(self._kind_of, each.blocks, strict=True) if t), each.hash)
            for each in command.entries
        ]
        moved = [key for key in keys if (key in store.entries) != writes]
        size_bytes = sum([self._entry_bytes[kind] for kind, _ in moved])
        clock.at(link.done_at(size_bytes, clock.now), self._move, store, command, keys)

    def _look_up(self, store: _Store, command: LookupKV) -> None:
        kinds = range(len(self._entry_bytes))
        by_block = [[store.use((kind, each)) for kind in kinds] for each in command.hashes[::-1]]
        found = [bytes(flags[::-1]) for flags in zip(*by_block, strict=True)]
        self._answer(StoreDone(command.id, found=[found[kind] for kind in self._kind_of]))

    def _move(self, store: _Store, command: ReadKV | WriteKV, keys: list[_Key]) -> None:
        sizes, error = [self._entry_bytes[kind] for kind, _ in keys], None
        if isinstance(command, WriteKV):
            sizes = list(map(store.put, keys, sizes))
        elif not all(key in store.entries for key in keys):
            sizes, error = [], "a block has been evicted"
        self._answer(StoreDone(command.id, sum(sizes), error, used_bytes=store.used_bytes))
