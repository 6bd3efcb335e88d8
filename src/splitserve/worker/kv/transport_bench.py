"""Measuring a transport by itself. A target makes pools on request, and an initiator reads them."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from splitserve.config.network import Address, Network
from splitserve.errors import ConfigError, PeerError, SplitserveError
from splitserve.protocol.instance_info import KVEndpoint, obstacle
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange, Pool, Transport
from splitserve.transport.memory import HostPool, machine_id
from splitserve.transport.net.sockets import PeerConnection, Server, blaming
from splitserve.worker.kv import handshake
from splitserve.worker.kv.transports import TRANSPORTS

MAX_POOL_BYTES = 1 << 30
TIMEOUT_S = 60.0


class BenchEndpoint(NamedTuple):
    """How one side keeps its pools and reaches the other."""

    transport: str
    device: str
    network: Network

    @contextlib.contextmanager
    def open(self, shape: PoolShape) -> Iterator[tuple[Pool, Transport]]:
        pool: Pool
        if self.device == "cuda":
            from splitserve.backends.cuda.gpu import Gpu
            from splitserve.worker.kv.device_memory import DeviceKV

            pool = DeviceKV(Gpu(0), shape)
        else:
            pool = HostPool(shape, shareable=self.transport == "shm")
        with contextlib.closing(TRANSPORTS[self.transport](pool, self.network)) as transport:
            yield pool, transport


class _PoolRequest(msgspec.Struct, frozen=True):
    transport: str
    shape: PoolShape


class TransferTiming(msgspec.Struct, frozen=True):
    piece_bytes: int
    batch: int
    gb_per_s: float
    latency_s: dict[str, float]  # of a whole batch, by percentile


def serve_pools(end: BenchEndpoint, listener: socket.socket) -> Server:
    """Each pool lasts as long as the connection that asked for it."""

    def serve(connection: PeerConnection) -> None:
        request: _PoolRequest = connection.read_value(_PoolRequest)
        connection.deadline = None
        try:
            if request.transport != end.transport:
                raise ConfigError(f"it runs --transport {end.transport}; use the same on both")
            if min(request.shape.dims) < 1 or request.shape.size_bytes > MAX_POOL_BYTES:
                raise ConfigError(f"a pool is at most {MAX_POOL_BYTES >> 20} MiB")
            with end.open(request.shape) as (pool, transport):
                _fill(pool, PageRange.whole(request.shape), handshake.pattern)
                addresses = {end.transport: transport.address or ""}
                connection.send_value(KVEndpoint(machine=machine_id(), addresses=addresses))
                connection.wait_for_close()
        except SplitserveError as error:
            connection.send_value(str(error))

    return Server(listener, end.network.token, serve)


@contextlib.contextmanager
def remote_pool(end: BenchEndpoint, target: Address, shape: PoolShape) -> Iterator[str]:
    """The address of a pool that is filled with each block's `handshake.pattern`."""
    action = f"asking the target at {target}"
    with blaming(action):
        connection = PeerConnection.dial(
            target, end.network.token, time.monotonic() + TIMEOUT_S, allow_forwarding=True
        )
    with contextlib.closing(connection):
        with blaming(action):
            connection.send_value(_PoolRequest(end.transport, shape))
            theirs: KVEndpoint | str = connection.read_value(KVEndpoint | str)
            if isinstance(theirs, str):
                raise PeerError(theirs)
        ours = KVEndpoint(machine=machine_id(), addresses=theirs.addresses)
        if end.transport != "cuda-ipc" and (why := obstacle(end.transport, ours, theirs)):
            raise ConfigError(f"--transport {end.transport} can't reach {target}: {why}")
        yield theirs.addresses[end.transport]


def sweep(
    end: BenchEndpoint, target: Address, piece_bytes: int, batches: list[int], seconds: float
) -> Iterator[TransferTiming]:
    """Pieces are scattered at both ends, and every batch that is timed is checked."""
    shape = PoolShape(2 * max(batches), 1, 1, piece_bytes)
    rng = np.random.default_rng(0)
    with remote_pool(end, target, shape) as address, end.open(shape) as (pool, transport):

        def scattered(batch: int) -> PageRange:
            return PageRange.whole(shape, rng.permutation(shape.blocks)[:batch].tolist())

        def timed(remote: PageRange, local: PageRange) -> float:
            _fill(pool, local, lambda _, size_bytes: bytes(size_bytes))
            began = time.perf_counter()
            transport.pull(address, remote, local, TIMEOUT_S)
            took_s = time.perf_counter() - began
            for theirs, ours in zip(remote.blocks, local.batches(1), strict=True):
                if handshake.get(pool, ours) != handshake.pattern(theirs, piece_bytes):
                    raise PeerError(f"a piece of {piece_bytes} bytes from {address} arrived wrong")
            return took_s

        timed(PageRange.whole(shape), PageRange.whole(shape))  # connects, and maps every page
        for batch in batches:
            times: list[float] = []
            deadline = time.monotonic() + seconds
            while len(times) < 3 or time.monotonic() < deadline:
                times.append(timed(scattered(batch), scattered(batch)))
            latency_s = {f"p{rank}": float(np.percentile(times, rank)) for rank in (50, 90, 99)}
            rate = piece_bytes * batch * len(times) / sum(times) / 1e9
            yield TransferTiming(piece_bytes, batch, rate, latency_s)


def _fill(pool: Pool, pages: PageRange, contents: Callable[[int, int], bytes]) -> None:
    for one in pages.batches(1):
        handshake.put(pool, one, contents(one.blocks[0], pool.shape.block_bytes))
