"""One rank's KV: the memory that holds it, and the ways in which a peer's reaches it.

`reshard` in `models/sharding.py` says which of a peer's pages are this rank's.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from splitserve.backends.base import ModelSetup
from splitserve.errors import PeerError, UnmappableError
from splitserve.models.sharding import Overlap, Rectangle, reshard
from splitserve.protocol.instance_info import GpuReach, InstanceInfo, KVEndpoint, obstacle
from splitserve.protocol.rank_messages import HandshakeDone, PullDone
from splitserve.protocol.step import NULL_BLOCK, PullKV, StepPlan
from splitserve.transport.base import PageRange, Pool, Transport, UnsettledError
from splitserve.transport.memory import Bytes, machine_id
from splitserve.worker.kv import handshake

logger = logging.getLogger("splitserve")


class KVMemory(Protocol):
    """A pool, and the host pool that holds its swap space and RAM tier."""

    @property
    def pool(self) -> Pool: ...

    def swap(self, plan: StepPlan) -> None:
        """A step that begins after this finds the blocks that were swapped in."""

    def copy(self, pairs: list[tuple[int, int]], *, to_host: bool) -> None:
        """Each (from block, to block), beside the steps. It is complete when this returns."""

    def host_block(self, slot: int) -> Bytes:
        """One block of the host pool, flat."""

    def fence(self) -> Callable[[], None]:
        """Calling the result waits for the steps and swaps that have been begun so far."""

    def commit_ahead(self) -> bool:
        """Take a few of the page faults that later steps would. False once there are none."""


class RankKV:
    def __init__(
        self,
        setup: ModelSetup,
        memory: KVMemory,
        transports: Mapping[str, Transport],  # best first
        gpu: GpuReach | None = None,
    ) -> None:
        self._setup, self._transports = setup, transports
        self.memory = memory
        addresses = {name: t.address for name, t in transports.items() if t.address}
        self.endpoint = KVEndpoint(machine=machine_id(), addresses=addresses, gpu=gpu)
        shape = memory.pool.shape
        first_spare = shape.blocks - handshake.SPARE_BLOCKS
        self.num_blocks = first_spare // len(setup.cache_groups)  # for each
        self._passed_over: set[str] = set()  # addresses that failed where another transport worked
        if transports:
            contents = handshake.pattern(setup.shard.rank, shape.block_bytes)
            handshake.put(memory.pool, PageRange.whole(shape, [first_spare]), contents)

    def verify(self, source: InstanceInfo, who: str, timeout_s: float) -> HandshakeDone:
        """Read and check the source's pattern. One at a time, since they share a block."""
        for overlap in self._overlaps(source):
            theirs = source.endpoints[rank := overlap.source.shard.rank]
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
                    f"{who} can't read the KV of {source.id} rank {rank} "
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
        source, used, size_bytes = order.source, [], 0
        is_ours = self._setup.shard.cache.holds(order.ours)
        try:
            for theirs, ours in self._overlaps(source) if is_ours else ():
                if not theirs.shard.cache.holds(order.theirs):
                    continue
                targets = ours.shard.cache.own_tables(order.ours)[ours.group]
                if (first := targets.count(NULL_BLOCK)) == len(targets):
                    continue
                sources = theirs.shard.cache.own_tables(order.theirs)[theirs.group]
                there = self._pages(theirs, sources[first : len(targets)])
                here = self._pages(ours, targets[first:])
                size_bytes += here.within(self.memory.pool.shape).size_bytes
                used.append(self._pull(source, theirs.shard.rank, there, here, timeout_s))
        except UnsettledError:
            raise
        except PeerError as error:
            return PullDone(order.id, 0, [], str(error))
        return PullDone(order.id, size_bytes, used, None)

    def _overlaps(self, source: InstanceInfo) -> list[Overlap]:
        shard = self._setup.shard
        return reshard(self._setup.model, source.layout, shard.layout, shard.rank)

    def _pages(self, part: Rectangle, blocks: list[int]) -> PageRange:
        shard, group, layers, heads = part
        view = replace(self._setup, shard=shard).pool_shape(1, group=group).dims[1:]
        return PageRange(blocks, (layers.start, layers.stop), (heads.start, heads.stop), view)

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
        pool, theirs = self.memory.pool, overlap.source.shard
        blocks = source.kv_tokens // source.fingerprint.block_size
        there = self._pages(overlap.source, [blocks * len(theirs.cache.groups)])
        here = self._pages(overlap.target, [pool.shape.blocks - 1])
        shape = there.view_of(pool.shape)
        block = np.frombuffer(handshake.pattern(theirs.rank, shape.block_bytes), np.uint8)
        expected = block.reshape(shape.dims[1:])[there.rectangle].tobytes()
        handshake.put(pool, here, bytes(len(expected)))
        address = source.endpoints[theirs.rank].addresses[name]
        self._transports[name].pull(address, there, here, timeout_s)
        if handshake.get(pool, here) != expected:
            raise PeerError(f"the bytes from {address} arrived wrong")
