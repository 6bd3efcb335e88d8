"""What Mooncake and NIXL have in common: a library that reads a peer's registered memory.

Beside the library runs a connection of ours, which proves the cluster token and always uses TLS
beyond loopback:

    listener -> its pool's shape and address, and the library's metadata
    caller   -> "I am about to read", with the pages if they should be packed first
    listener -> the address to read
                ... the library reads ...
    caller   -> "finished"                 listener -> "and that memory was yours throughout"

The pool and the staging buffers are registered once. A side whose pieces are small is packed,
since both libraries pay by the piece. Neither can cancel a read, so one that outlasts its deadline
is watched until the library has finished with it.
"""

import contextlib
import itertools
import queue
import select
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import msgspec

from splitserve.config.network import Address, Network
from splitserve.errors import PeerError
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange, Region, UnsettledError, check_same_shape
from splitserve.transport.memory import Bytes
from splitserve.transport.net.sockets import PeerConnection, Server, address_of, blaming, listen_tcp
from splitserve.transport.pieces import PageSpan, Pieces, pieces_between

_DIRECT_PIECE_BYTES = 1 << 16
_STAGING_BYTES = 1 << 22
_BUFFERS = 8  # transfers that can be packed at once, in each direction
_PIECES_AT_ONCE = 256  # Mooncake's queue overflows at a few times this
_POLL_S = 5e-5
_STALLED_POLL_S = 0.01
_STALLED_AFTER_S = 1.0
_LONGEST_READ_S = 600.0


class RegisteredPool(Protocol):
    shape: PoolShape

    @property
    def region(self) -> Region: ...

    def staging(self, size_bytes: int) -> Bytes:
        """Host memory that `pack` and `unpack` can use."""

    def pack(self, pages: PageRange, buffer: Bytes) -> None: ...

    def unpack(self, buffer: Bytes, pages: PageRange) -> None: ...


class PendingRead(Protocol):
    def is_done(self) -> bool:
        """Whether the library will write no more. Never blocks."""

    @property
    def error(self) -> str | None: ...


class TransferEngine(Protocol):
    """Safe to call from many threads."""

    name: str
    needs_progress: bool  # a peer's read advances only while we call `progress`

    def register(self, regions: list[Region]) -> bytes:
        """Returns the metadata by which peers reach this agent."""

    def read(
        self, metadata: bytes, source: Region, target: Region, pieces: Pieces
    ) -> PendingRead: ...

    def progress(self) -> None: ...

    def close(self) -> None: ...


class _PoolInfo(msgspec.Struct, frozen=True):
    shape: PoolShape
    pool: Region
    metadata: bytes


class _ReadRequest(msgspec.Struct, frozen=True):
    pack: PageRange | None
    timeout_s: float


class _PeerSession(NamedTuple):
    address: str
    connection: PeerConnection
    pool_info: _PoolInfo


class TransferEngineTransport:
    def __init__(self, pool: RegisteredPool, network: Network, engine: TransferEngine) -> None:
        self._pool, self._engine, self._token = pool, engine, network.token
        self._buffer_bytes = max(_STAGING_BYTES, pool.shape.block_bytes)
        staging = pool.staging(3 * _BUFFERS * self._buffer_bytes)
        buffers = staging.reshape(_BUFFERS, 3, -1)
        # Reading uses two by turns, so that one is unpacked while the other fills.
        self._inbound = _StagingBuffers(list(buffers[:, :2]))
        self._outbound = _StagingBuffers(list(buffers[:, 2]))
        metadata = engine.register([pool.region, _region_of(staging)])
        self._pool_info = _PoolInfo(pool.shape, pool.region, metadata)
        self._idle: defaultdict[str, deque[_PeerSession]] = defaultdict(deque)
        self._stalled: dict[PendingRead, str] = {}
        self._closed = threading.Event()
        listener = listen_tcp(network)
        self.address = str(address_of(listener))
        self._server = Server(listener, network.token, self._serve)

    def pull(self, address: str, source: PageRange, target: PageRange, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with blaming(f"reading KV from {address} with {self._engine.name}"):
            if address in self._stalled.copy().values():
                raise PeerError("an earlier transfer from it is still stalled")
            shape = target.within(self._pool.shape)
            session = self._session(address, deadline)
            with session.connection.closed_on_error():
                check_same_shape(source.within(session.pool_info.shape), shape)
                self._pull(session, source, target, deadline)
        self._idle[address].append(session)

    def close(self) -> None:
        self._closed.set()
        self._server.close()
        for sessions in self._idle.values():
            while sessions:
                sessions.pop().connection.close()
        self._engine.close()

    def _session(self, address: str, deadline: float) -> _PeerSession:
        with contextlib.suppress(IndexError):
            while _is_readable((session := self._idle[address].pop()).connection):
                session.connection.close()  # an idle connection is readable only once it has closed
            session.connection.deadline = deadline
            return session
        connection = PeerConnection.dial(Address.parse(address), self._token, deadline)
        with connection.closed_on_error():
            return _PeerSession(address, connection, connection.read_value(_PoolInfo))

    def _pull(
        self, session: _PeerSession, source: PageRange, target: PageRange, deadline: float
    ) -> None:
        remote = PageSpan(session.pool_info.pool.address, session.pool_info.shape, source)
        if remote.run_bytes >= _DIRECT_PIECE_BYTES:
            with _reading(session, None, deadline) as region:
                self._fill(session, region, remote, target, deadline)
            return
        for theirs, ours in self._batches(source, target):
            with _reading(session, theirs, deadline) as region:
                packed = PageSpan.packed(region.address, theirs.within(remote.pool))
                self._fill(session, region, packed, ours, deadline)

    def _fill(
        self,
        session: _PeerSession,
        region: Region,
        remote: PageSpan,
        target: PageRange,
        deadline: float,
    ) -> None:
        local = PageSpan(self._pool.region.address, self._pool.shape, target)
        if local.run_bytes >= _DIRECT_PIECE_BYTES:
            self._read(session, region, self._pool.region, pieces_between(remote, local), deadline)
            return
        batches = list(self._batches(remote.pages, target))
        # Leaving waits for the unpacker, so it writes nothing after a failure.
        with self._inbound.acquire(deadline) as pair, ThreadPoolExecutor(1, "unpack") as unpacker:
            unpacking: Future[None] | None = None
            for (theirs, ours), buffer in zip(batches, itertools.cycle(pair)):
                shape = ours.within(local.pool)
                packed = PageSpan.packed(buffer.ctypes.data, shape)
                pieces = pieces_between(remote._replace(pages=theirs), packed)
                self._read(session, region, _region_of(buffer), pieces, deadline)
                if unpacking:
                    unpacking.result()
                if ours is batches[-1][1]:
                    self._pool.unpack(buffer[: shape.size_bytes], ours)
                else:
                    unpacking = unpacker.submit(self._pool.unpack, buffer[: shape.size_bytes], ours)

    def _batches(
        self, source: PageRange, target: PageRange
    ) -> Iterator[tuple[PageRange, PageRange]]:
        """Each fits a staging buffer."""
        size = max(1, _STAGING_BYTES // target.within(self._pool.shape).block_bytes)
        return zip(source.batches(size), target.batches(size), strict=True)

    def _read(
        self, session: _PeerSession, source: Region, target: Region, pieces: Pieces, deadline: float
    ) -> None:
        for start in range(0, len(pieces), _PIECES_AT_ONCE):
            batch = pieces[start : start + _PIECES_AT_ONCE]
            read = self._engine.read(session.pool_info.metadata, source, target, batch)
            began = time.monotonic()
            while not read.is_done():
                if time.monotonic() >= deadline:
                    raise UnsettledError("timed out", self._watch(read, session.address))
                time.sleep(_pause_s(began))
            if read.error:
                raise PeerError(read.error)

    def _watch(self, read: PendingRead, address: str) -> Future[None]:
        settled: Future[None] = Future()
        self._stalled[read] = address

        def watch() -> None:
            while not read.is_done():
                if self._closed.wait(_STALLED_POLL_S):
                    return
            del self._stalled[read]
            settled.set_result(None)

        threading.Thread(target=watch, name="stalled", daemon=True).start()
        return settled

    def _serve(self, connection: PeerConnection) -> None:
        connection.send_value(self._pool_info)
        while True:
            connection.deadline = None
            request: _ReadRequest = connection.read_value(_ReadRequest)
            deadline = time.monotonic() + max(0, min(_LONGEST_READ_S, request.timeout_s))
            connection.deadline = deadline
            if request.pack is None:
                self._expose(connection, self._pool.region, deadline)
                continue
            size_bytes = request.pack.within(self._pool.shape).size_bytes
            if size_bytes > self._buffer_bytes:
                raise PeerError("the page range is larger than a staging buffer")
            with self._outbound.acquire(deadline) as buffer:
                self._pool.pack(request.pack, buffer[:size_bytes])
                self._expose(connection, _region_of(buffer), deadline)

    def _expose(self, connection: PeerConnection, region: Region, deadline: float) -> None:
        connection.send_value(region)
        began = time.monotonic()
        while self._engine.needs_progress and time.monotonic() < deadline:
            if _is_readable(connection):
                break
            self._engine.progress()
            time.sleep(_pause_s(began))
        connection.read(1)
        connection.send(b"\0")


class _StagingBuffers:
    """The last one returned is reused first, so few are ever touched and they stay in cache."""

    def __init__(self, buffers: list[Bytes]) -> None:
        self._free: queue.LifoQueue[Bytes] = queue.LifoQueue()
        for buffer in buffers:
            self._free.put(buffer)

    @contextlib.contextmanager
    def acquire(self, deadline: float) -> Iterator[Bytes]:
        try:
            buffer = self._free.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            raise PeerError("timed out waiting for a staging buffer") from None
        try:
            yield buffer
        except UnsettledError as error:
            error.settled.add_done_callback(lambda _: self._free.put(buffer))
            raise
        except BaseException:
            self._free.put(buffer)
            raise
        self._free.put(buffer)


@contextlib.contextmanager
def _reading(session: _PeerSession, pack: PageRange | None, deadline: float) -> Iterator[Region]:
    session.connection.send_value(_ReadRequest(pack, deadline - time.monotonic()))
    yield session.connection.read_value(Region)
    session.connection.send(b"\0")
    session.connection.read(1)


def _region_of(buffer: Bytes) -> Region:
    return Region(buffer.ctypes.data, buffer.nbytes, None)


def _is_readable(connection: PeerConnection) -> bool:
    poller = select.poll()
    poller.register(connection.socket, select.POLLIN)
    return bool(poller.poll(0))


def _pause_s(began: float) -> float:
    return _POLL_S if time.monotonic() - began < _STALLED_AFTER_S else _STALLED_POLL_S / 10
