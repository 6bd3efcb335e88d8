"""A worker whose weights and KV are in host memory."""

from collections.abc import Callable

from splitserve.backends.base import Backend, BackendSetup, Collective, Floats
from splitserve.config.network import Network
from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.step import StepPlan
from splitserve.transport.base import Transport
from splitserve.transport.memory import HostPool
from splitserve.transport.shm import ShmTransport
from splitserve.transport.tcp import TcpTransport
from splitserve.transport.transfer_engines.mooncake import MooncakeTransport
from splitserve.transport.transfer_engines.nixl import NixlTransport
from splitserve.worker.kv.handshake import SPARE_BLOCKS
from splitserve.worker.kv.transfer import RankKv
from splitserve.worker.kv.transports import open_transports
from splitserve.worker.worker import Pipeline, Worker, describe

TRANSPORTS: dict[str, Callable[[HostPool, Network], Transport]] = {
    "shm": ShmTransport,
    "nixl": NixlTransport,
    "mooncake": MooncakeTransport,
    "tcp": TcpTransport,
}

# On a virtual machine, the faults of a new pool can add a tenth to a prefill.
_COMMITTED_AHEAD_BYTES = 64 << 20
_COMMIT_BYTES = 256 << 10  # a step that arrives waits for this much


class HostKv:
    """Implements `KvMemory`."""

    def __init__(self, shape: PoolShape, swap_shape: PoolShape, *, shareable: bool) -> None:
        self.shape = shape
        self.pool = HostPool(shape, shareable=shareable)
        self._swap = HostPool(swap_shape, shareable=False)
        self._used_bytes = self._committed_bytes = 0  # the pool is used from its start onwards

    def swap(self, plan: StepPlan) -> None:
        pool, swap = self.pool.array, self._swap.array
        for block, slot in plan.swap_out:
            swap[slot] = pool[block]
        for slot, block in plan.swap_in:
            pool[block] = swap[slot]
        for source, target in plan.copies:
            pool[target] = pool[source]
        if plan.chunks:
            blocks = 1 + max([chunk.block_tables[-1][-1] for chunk in plan.chunks])
            self._used_bytes = max(self._used_bytes, blocks * pool.strides[0])

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def commit_ahead(self) -> bool:
        start = max(self._committed_bytes, self._used_bytes)
        end = min(self._used_bytes + _COMMITTED_AHEAD_BYTES, self.shape.size_bytes)
        if not self._used_bytes or start >= end:
            return False
        self._committed_bytes = min(start + _COMMIT_BYTES, end)
        if not self.pool.commit(start, self._committed_bytes):
            self._committed_bytes = self.shape.size_bytes
        return True


def load_on_host(
    launch: RankLaunch,
    collective: Collective | None,
    pipeline: Pipeline[Floats],
    make_backend: Callable[[BackendSetup], Backend[Floats]],
) -> Worker[Floats]:
    settings = launch.instance
    setup, _ = describe(launch)
    assert settings.cache.num_blocks is not None
    memory = HostKv(
        setup.pool_shape(settings.cache.num_blocks, SPARE_BLOCKS),
        setup.pool_shape(max(1, settings.cache.swap_blocks)),
        shareable=settings.role != "decode" and "shm" in settings.transports,
    )
    transports = open_transports(TRANSPORTS, settings.transports, memory.pool, launch.network)
    on_host = BackendSetup(
        **vars(setup), kv=memory.pool.array, threads=launch.threads, collective=collective
    )
    backend = make_backend(on_host)
    kv = RankKv(setup.model, setup.shard, memory, transports)
    kv.show_pattern()
    return Worker(setup.shard, backend, kv, pipeline)
