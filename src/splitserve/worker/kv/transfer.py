"""One rank's KV: the memory that holds it, and the ways in which a peer's reaches it.

`reshard` in `models/sharding.py` says which of a peer's pages are this rank's.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Protocol

from splitserve.errors import PeerError, UnmappableError
from splitserve.models.sharding import Overlap, Shard, reshard
from splitserve.models.spec import ModelSpec
from splitserve.protocol.instance_info import GpuReach, InstanceInfo, KVEndpoint, obstacle
from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.rank_messages import HandshakeDone, PullDone
from splitserve.protocol.step import PullKV, StepPlan
from splitserve.transport.base import PageRange, Pool, Transport, UnsettledError
from splitserve.transport.memory import machine_id
from splitserve.worker.kv import handshake

logger = logging.getLogger("splitserve")


class KVMemory(Protocol):
    """A pool and its swap space."""

    shape: PoolShape

    @property
    def pool(self) -> Pool: ...

    def swap(self, plan: StepPlan) -> None:
        """A step that begins after this finds the blocks that were swapped in."""

    def fence(self) -> Callable[[], None]:
        """Calling the result waits for the steps and swaps that have been begun so far."""

    def commit_ahead(self) -> bool:
        """Take a few of the page faults that later steps would. False once there are none."""


class RankKV:
    def __init__(
        self,
        model: ModelSpec,
        shard: Shard,
        memory: KVMemory,
        transports: Mapping[str, Transport],  # best first
        gpu: GpuReach | None = None,
    ) -> None:
        self._model, self._shard, self._transports = model, shard, transports
        self.memory = memory
        addresses = {name: t.address for name, t in transports.items() if t.address}
        self.endpoint = KVEndpoint(machine=machine_id(), addresses=addresses, gpu=gpu)
        groups = len(model.cache_groups)
        self.num_blocks = (memory.shape.blocks - handshake.SPARE_BLOCKS) // groups  # for each
        self._first_spare = self.num_blocks * groups  # where peers work out that it is
        self._passed_over: set[str] = set()  # addresses that failed where another transport worked
        if transports:
            shape = memory.shape
            layers, heads = range(shape.layers), range(shape.heads)
            contents = handshake.pattern(shard.rank, layers, heads, shape.page_bytes)
            handshake.put(memory.pool, PageRange.whole(shape, [self._first_spare]), contents)

    def verify(self, source: InstanceInfo, who: str, timeout_s: float) -> HandshakeDone:
        """Read and check the source's pattern. One at a time, since they share a block."""
        shard = self._shard
        for overlap in reshard(self._model, source.layout, shard.layout, shard.rank):
            theirs = source.endpoints[overlap.source_rank]
            failures: dict[str, str] = {}
            for name in self._choices(theirs):
                try:
                    self._check(name, source, overlap, timeout_s)
                    break
                except PeerError as error:
                    failures[name] = f"{name} failed: {error}"
            else:
                reasons = [obstacle(name, self.endpoint, theirs) for name in self._transports]
                cause = "; ".join(failures.values()) or next(filter(None, reasons[::-1]), "")
                problem = (
                    f"{who} can't read the KV of {source.id} rank {overlap.source_rank} "
                    f"at {source.address}: {cause or 'it has no transport'}"
                )
                return HandshakeDone(source.incarnation, problem)
            for failed, why in failures.items():
                self._passed_over.add(theirs.addresses[failed])
                logger.warning("KV from %s comes over %s, because %s", source.id, name, why)
        return HandshakeDone(source.incarnation, None)

    def pull(self, order: PullKV, timeout_s: float) -> PullDone:
        """Fill this rank's share of the blocks, from whichever ranks hold it.

        Raises `UnsettledError` if it has failed and the blocks may still be written.
        """
        source, shard, used, pages = order.source, self._shard, [], 0
        try:
            for overlap in reshard(self._model, source.layout, shard.layout, shard.rank):
                theirs, ours = order.groups[overlap.group]
                if not ours:
                    continue
                there = PageRange.of(theirs, overlap.source_layers, overlap.source_heads)
                here = PageRange.of(ours, overlap.target_layers, overlap.target_heads)
                pages += len(ours) * len(overlap.target_layers) * len(overlap.target_heads)
                used.append(self._pull(source, overlap.source_rank, there, here, timeout_s))
        except UnsettledError:
            raise
        except PeerError as error:
            return PullDone(order.id, 0, [], str(error))
        return PullDone(order.id, pages * self.memory.shape.page_bytes, used, None)

    def _pull(
        self, source: InstanceInfo, rank: int, there: PageRange, here: PageRange, timeout_s: float
    ) -> str:
        """By the best transport that works, whose name it returns."""
        theirs = source.endpoints[rank]
        names = self._choices(theirs)
        for name in names:
            address, is_last = theirs.addresses[name], name == names[-1]
            try:
                self._transports[name].pull(address, there, here, timeout_s)
                return name
            except UnmappableError as error:
                if is_last:
                    raise
                self._passed_over.add(address)
                logger.warning("KV from %s is staged through host memory: %s", source.id, error)
        raise PeerError(f"no transport reaches {source.id} rank {rank}")

    def _choices(self, theirs: KVEndpoint) -> list[str]:
        names = [name for name in self._transports if not obstacle(name, self.endpoint, theirs)]
        return [name for name in names if theirs.addresses[name] not in self._passed_over]

    def _check(self, name: str, source: InstanceInfo, overlap: Overlap, timeout_s: float) -> None:
        pool, groups = self.memory.pool, len(self._model.cache_groups)
        first_spare = source.kv_tokens // source.fingerprint.block_size * groups
        there = PageRange.of([first_spare], overlap.source_layers, overlap.source_heads)
        here = PageRange.of([self._first_spare + 1], overlap.target_layers, overlap.target_heads)
        expected = handshake.pattern(
            overlap.source_rank, overlap.source_layers, overlap.source_heads, pool.shape.page_bytes
        )
        handshake.put(pool, here, bytes(len(expected)))
        address = source.endpoints[overlap.source_rank].addresses[name]
        self._transports[name].pull(address, there, here, timeout_s)
        if handshake.get(pool, here) != expected:
            raise PeerError(f"the bytes from {address} arrived wrong")
