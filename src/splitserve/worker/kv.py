"""One rank's KV: the memory that holds it, and the ways in which a peer's reaches it."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Protocol

from splitserve.spec.errors import ConfigError, PeerError, UnmappableError
from splitserve.spec.geometry import Shard, reshard
from splitserve.spec.kv import PoolShape
from splitserve.spec.model import ModelSpec
from splitserve.spec.peers import GpuReach, InstanceInfo, KvEndpoint, obstacle
from splitserve.spec.plan import StepPlan
from splitserve.spec.ranks import PullDone, PullOrder
from splitserve.transport.base import Transport, Window
from splitserve.transport.memory import machine_id

logger = logging.getLogger("splitserve")


class KvMemory(Protocol):
    """A pool and its swap space."""

    shape: PoolShape

    def swap(self, plan: StepPlan) -> None:
        """A step that begins after this finds the blocks that were swapped in."""

    def fence(self) -> Callable[[], None]:
        """Calling the result waits for the steps and swaps that have been begun so far."""


class RankKv:
    def __init__(
        self,
        model: ModelSpec,
        shard: Shard,
        memory: KvMemory,
        transports: Mapping[str, Transport],  # best first
        gpu: GpuReach | None = None,
    ) -> None:
        self._model, self._shard, self._transports = model, shard, transports
        self.memory = memory
        addresses = {name: t.address for name, t in transports.items() if t.address}
        self.endpoint = KvEndpoint(machine=machine_id(), addresses=addresses, gpu=gpu)
        self._unmappable: set[str] = set()

    def pull(self, order: PullOrder, timeout_s: float) -> PullDone:
        """Fill this rank's share of the blocks, from whichever ranks hold it."""
        source, shard, used = order.source, self._shard, []
        try:
            for overlap in reshard(self._model, source.layout, shard.layout, shard.rank):
                there = Window.of(order.source_blocks, overlap.source_layers, overlap.source_heads)
                here = Window.of(order.target_blocks, overlap.target_layers, overlap.target_heads)
                used.append(self._pull(source, overlap.source_rank, there, here, timeout_s))
        except PeerError as error:
            return PullDone(order.id, 0, [], str(error))
        size_bytes = len(order.target_blocks) * self.memory.shape.block_bytes
        return PullDone(order.id, size_bytes, used, None)

    def _pull(
        self, source: InstanceInfo, rank: int, there: Window, here: Window, timeout_s: float
    ) -> str:
        """By the best transport that works, whose name it returns."""
        theirs = source.endpoints[rank]
        names = [name for name in self._transports if not obstacle(name, self.endpoint, theirs)]
        for name in names:
            address, is_last = theirs.addresses[name], name == names[-1]
            if address in self._unmappable:
                continue
            try:
                self._transports[name].pull(address, there, here, timeout_s)
                return name
            except UnmappableError as error:
                if is_last:
                    raise
                self._unmappable.add(address)
                logger.warning("KV from %s is staged through host memory: %s", source.id, error)
        raise PeerError(f"no transport reaches {source.id} rank {rank}")


def check_fits_host(shape: PoolShape, flag: str) -> None:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if shape.size_bytes > memory_bytes:
        raise ConfigError(
            f"{shape.size_bytes / 2**30:.1f} GiB of KV do not fit this machine's "
            f"{memory_bytes / 2**30:.1f} GiB; lower {flag}"
        )
