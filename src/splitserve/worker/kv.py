"""One rank's KV: its pool, its swap space, and the copies in and out of them."""

import os
from collections.abc import Callable

from splitserve.spec.errors import ConfigError, PeerError
from splitserve.spec.geometry import Shard, reshard
from splitserve.spec.kv import PoolShape
from splitserve.spec.model import DTYPE_BYTES
from splitserve.spec.network import Network
from splitserve.spec.peers import KvEndpoint, transport_between
from splitserve.spec.plan import StepPlan
from splitserve.spec.ranks import InstanceSettings, PullOrder
from splitserve.transport.base import Transport, Window
from splitserve.transport.memory import HostPool, machine_id
from splitserve.transport.shm import ShmTransport
from splitserve.transport.tcp import TcpTransport

_TRANSPORTS: dict[str, Callable[[HostPool, Network], Transport]] = {
    "shm": ShmTransport,
    "tcp": TcpTransport,
}


class RankKv:
    def __init__(self, settings: InstanceSettings, shard: Shard, network: Network) -> None:
        self._settings = settings
        self._shard = shard
        lends = settings.role != "decode" and "shm" in settings.transports
        self.pool = self._allocate(settings.num_blocks, "--kv-cache-tokens", shareable=lends)
        self._swap = self._allocate(max(1, settings.swap_blocks), "--swap-space", shareable=False)
        self._transports: dict[str, Transport] = {
            name: _TRANSPORTS[name](self.pool, network) for name in settings.transports
        }
        addresses = {name: t.address for name, t in self._transports.items() if t.address}
        self.endpoint = KvEndpoint(machine=machine_id(), addresses=addresses)

    def swap(self, plan: StepPlan) -> None:
        pool, swap = self.pool.array, self._swap.array
        for block, slot in plan.swap_out:
            swap[slot] = pool[block]
        for slot, block in plan.swap_in:
            pool[block] = swap[slot]

    def pull(self, order: PullOrder, timeout_s: float) -> int:
        """Fill this rank's share of the blocks, from whichever ranks hold it. Returns the bytes."""
        source, shard = order.source, self._shard
        for overlap in reshard(self._settings.model.spec, source.layout, shard.layout, shard.rank):
            theirs = source.endpoints[overlap.source_rank]
            name = transport_between(self.endpoint, theirs, self._settings.transports)
            if name is None:
                raise PeerError(f"no transport reaches {source.id} rank {overlap.source_rank}")
            self._transports[name].pull(
                theirs.addresses[name],
                Window.of(order.source_blocks, overlap.source_layers, overlap.source_heads),
                Window.of(order.target_blocks, overlap.target_layers, overlap.target_heads),
                timeout_s,
            )
        return len(order.target_blocks) * self.pool.shape.block_bytes

    def _allocate(self, blocks: int, flag: str, *, shareable: bool) -> HostPool:
        settings, shard = self._settings, self._shard
        cell_elements = 2 * settings.block_size * settings.model.spec.head_dim
        cell_bytes = cell_elements * DTYPE_BYTES[settings.dtype]
        shape = PoolShape(blocks, len(shard.layers), len(shard.kv_heads), cell_bytes)
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if shape.size_bytes > memory_bytes:
            raise ConfigError(
                f"{shape.size_bytes / 2**30:.1f} GiB of KV do not fit this machine's "
                f"{memory_bytes / 2**30:.1f} GiB; lower {flag}"
            )
        return HostPool(shape, shareable=shareable)
