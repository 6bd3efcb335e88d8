"""A KV pool and its host pool, both in host memory."""

from collections.abc import Callable

from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.step import StepPlan
from splitserve.transport import pieces
from splitserve.transport.base import PageRange
from splitserve.transport.memory import Bytes, HostPool

# On a virtual machine, the faults of a new pool can add a tenth to a prefill.
_COMMITTED_AHEAD_BYTES = 64 << 20
_COMMIT_BYTES = 256 << 10  # a step that arrives waits for this much


class HostKV:
    """Implements `KVMemory`."""

    def __init__(self, shape: PoolShape, host_shape: PoolShape, *, shareable: bool) -> None:
        self.pool = HostPool(shape, shareable=shareable)
        self._host = HostPool(host_shape, shareable=False)
        self._used_bytes = self._committed_bytes = 0  # the pool is used from its start onwards

    def swap(self, plan: StepPlan) -> None:
        pool, swap = self.pool.array, self._host.array
        for block, slot in plan.swap_out:
            swap[slot] = pool[block]
        for slot, block in plan.swap_in:
            pool[block] = swap[slot]
        for source, target in plan.copies:
            pool[target] = pool[source]
        if plan.chunks:
            blocks = 1 + max([chunk.block_tables[-1][-1] for chunk in plan.chunks])
            self._used_bytes = max(self._used_bytes, blocks * pool.strides[0])

    def copy(self, pairs: list[tuple[int, int]], *, to_host: bool) -> None:
        ends = (self.pool, self._host) if to_host else (self._host, self.pool)
        source, target = (
            end.span(PageRange.whole(end.shape, list(blocks)))
            for end, blocks in zip(ends, zip(*pairs, strict=True), strict=True)
        )
        pieces.copy(source, target)

    def host_block(self, slot: int) -> Bytes:
        block: Bytes = self._host.array[slot]
        return block.reshape(-1)

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def commit_ahead(self) -> bool:
        start = max(self._committed_bytes, self._used_bytes)
        end = min(self._used_bytes + _COMMITTED_AHEAD_BYTES, self.pool.shape.size_bytes)
        if not self._used_bytes or start >= end:
            return False
        self._committed_bytes = min(start + _COMMIT_BYTES, end)
        if not self.pool.commit(start, self._committed_bytes):
            self._committed_bytes = self.pool.shape.size_bytes
        return True
