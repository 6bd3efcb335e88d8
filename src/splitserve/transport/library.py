"""What Mooncake and NIXL have in common: a library that reads a peer's registered memory.

Beside the library runs a connection of ours, which proves the cluster token and always uses TLS
beyond loopback:

    listener -> its pool's shape and address, and the library's card
    caller   -> "I am about to read", with a window if that should be packed first
    listener -> the address to read
                ... the library reads ...
    caller   -> "finished"                 listener -> "and that memory was yours throughout"

The pool and the staging buffers are registered once. An end whose pieces are small is packed,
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
from splitserve.transport.pieces import Pieces, Place, pieces_between
from splitserve.transport.sockets import Connection, Server, address_of, blaming, listen_tcp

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

    def pack(self, window: PageRange, buffer: Bytes) -> None: ...

    def unpack(self, buffer: Bytes, window: PageRange) -> None: ...


class Read(Protocol):
    def is_over(self) -> bool:
        """Whether the library will write no more. Never blocks."""

    @property
    def error(self) -> str | None: ...


class Library(Protocol):
    """Safe to call from many threads."""

    name: str
    needs_driving: bool  # a peer's read advances only while we call `drive`

    def register(self, regions: list[Region]) -> bytes:
        """Returns the card by which peers know us."""

    def read(self, card: bytes, source: Region, target: Region, pieces: Pieces) -> Read: ...

    def drive(self) -> None: ...

    def close(self) -> None: ...


class _Offer(msgspec.Struct, frozen=True):
    shape: PoolShape
    pool: Region
    card: bytes


class _Ask(msgspec.Struct, frozen=True):
    pack: PageRange | None
    timeout_s: float


class _Line(NamedTuple):
    address: str
    connection: Connection
    offer: _Offer


class LibraryTransport:
    def __init__(self, pool: RegisteredPool, network: Network, library: Library) -> None:
        self._pool, self._library, self._token = pool, library, network.token
        self._buffer_bytes = max(_STAGING_BYTES, pool.shape.block_bytes)
        staging = pool.staging(3 * _BUFFERS * self._buffer_bytes)
        buffers = staging.reshape(_BUFFERS, 3, -1)
        # Reading uses two by turns, so that one is unpacked while the other fills.
        self._inbound = _Buffers(list(buffers[:, :2]))
        self._outbound = _Buffers(list(buffers[:, 2]))
        card = library.register([pool.region, _region_of(staging)])
        self._offer = _Offer(pool.shape, pool.region, card)
        self._idle: defaultdict[str, deque[_Line]] = defaultdict(deque)
        self._unsettled: dict[Read, str] = {}
        self._closed = threading.Event()
        listener = listen_tcp(network)
        self.address = str(address_of(listener))
        self._server = Server(listener, network.token, self._serve)

    def pull(self, address: str, source: PageRange, target: PageRange, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with blaming(f"reading KV from {address} with {self._library.name}"):
            if address in self._unsettled.copy().values():
                raise PeerError("an earlier transfer from it is still stalled")
            shape = target.within(self._pool.shape)
            line = self._line(address, deadline)
            with line.connection.closed_on_error():
                check_same_shape(source.within(line.offer.shape), shape)
                self._pull(line, source, target, deadline)
        self._idle[address].append(line)

    def close(self) -> None:
        self._closed.set()
        self._server.close()
        for lines in self._idle.values():
            while lines:
                lines.pop().connection.close()
        self._library.close()

    def _line(self, address: str, deadline: float) -> _Line:
        with contextlib.suppress(IndexError):
            while _has_news((line := self._idle[address].pop()).connection):
                line.connection.close()  # only its end can arrive unasked
            line.connection.deadline = deadline
            return line
        connection = Connection.dial(Address.parse(address), self._token, deadline)
        with connection.closed_on_error():
            return _Line(address, connection, connection.read_value(_Offer))

    def _pull(self, line: _Line, source: PageRange, target: PageRange, deadline: float) -> None:
        there = Place(line.offer.pool.address, line.offer.shape, source)
        if there.run_bytes >= _DIRECT_PIECE_BYTES:
            with _reading(line, None, deadline) as region:
                self._fill(line, region, there, target, deadline)
            return
        for theirs, ours in self._batches(source, target):
            with _reading(line, theirs, deadline) as region:
                packed = Place.packed(region.address, theirs.within(there.pool))
                self._fill(line, region, packed, ours, deadline)

    def _fill(
        self, line: _Line, region: Region, there: Place, target: PageRange, deadline: float
    ) -> None:
        here = Place(self._pool.region.address, self._pool.shape, target)
        if here.run_bytes >= _DIRECT_PIECE_BYTES:
            self._read(line, region, self._pool.region, pieces_between(there, here), deadline)
            return
        batches = list(self._batches(there.window, target))
        # Leaving waits for the unpacker, so it writes nothing after a failure.
        with self._inbound.borrow(deadline) as pair, ThreadPoolExecutor(1, "unpack") as unpacker:
            unpacking: Future[None] | None = None
            for (theirs, ours), buffer in zip(batches, itertools.cycle(pair)):
                shape = ours.within(here.pool)
                packed = Place.packed(buffer.ctypes.data, shape)
                pieces = pieces_between(there._replace(window=theirs), packed)
                self._read(line, region, _region_of(buffer), pieces, deadline)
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
        self, line: _Line, source: Region, target: Region, pieces: Pieces, deadline: float
    ) -> None:
        for start in range(0, len(pieces), _PIECES_AT_ONCE):
            batch = pieces[start : start + _PIECES_AT_ONCE]
            read = self._library.read(line.offer.card, source, target, batch)
            began = time.monotonic()
            while not read.is_over():
                if time.monotonic() >= deadline:
                    raise UnsettledError("timed out", self._watch(read, line.address))
                time.sleep(_pause_s(began))
            if read.error:
                raise PeerError(read.error)

    def _watch(self, read: Read, address: str) -> Future[None]:
        settled: Future[None] = Future()
        self._unsettled[read] = address

        def watch() -> None:
            while not read.is_over():
                if self._closed.wait(_STALLED_POLL_S):
                    return
            del self._unsettled[read]
            settled.set_result(None)

        threading.Thread(target=watch, name="unsettled", daemon=True).start()
        return settled

    def _serve(self, connection: Connection) -> None:
        connection.send_value(self._offer)
        while True:
            connection.deadline = None
            ask: _Ask = connection.read_value(_Ask)
            deadline = time.monotonic() + max(0, min(_LONGEST_READ_S, ask.timeout_s))
            connection.deadline = deadline
            if ask.pack is None:
                self._lend(connection, self._pool.region, deadline)
                continue
            size_bytes = ask.pack.within(self._pool.shape).size_bytes
            if size_bytes > self._buffer_bytes:
                raise PeerError("the window is larger than a staging buffer")
            with self._outbound.borrow(deadline) as buffer:
                self._pool.pack(ask.pack, buffer[:size_bytes])
                self._lend(connection, _region_of(buffer), deadline)

    def _lend(self, connection: Connection, region: Region, deadline: float) -> None:
        connection.send_value(region)
        began = time.monotonic()
        while self._library.needs_driving and time.monotonic() < deadline:
            if _has_news(connection):
                break
            self._library.drive()
            time.sleep(_pause_s(began))
        connection.read(1)
        connection.send(b"\0")


class _Buffers:
    """The last one returned is lent first, so few are ever touched and they stay in cache."""

    def __init__(self, buffers: list[Bytes]) -> None:
        self._free: queue.LifoQueue[Bytes] = queue.LifoQueue()
        for buffer in buffers:
            self._free.put(buffer)

    @contextlib.contextmanager
    def borrow(self, deadline: float) -> Iterator[Bytes]:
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
def _reading(line: _Line, pack: PageRange | None, deadline: float) -> Iterator[Region]:
    line.connection.send_value(_Ask(pack, deadline - time.monotonic()))
    yield line.connection.read_value(Region)
    line.connection.send(b"\0")
    line.connection.read(1)


def _region_of(buffer: Bytes) -> Region:
    return Region(buffer.ctypes.data, buffer.nbytes, None)


def _has_news(connection: Connection) -> bool:
    poller = select.poll()
    poller.register(connection.socket, select.POLLIN)
    return bool(poller.poll(0))


def _pause_s(began: float) -> float:
    return _POLL_S if time.monotonic() - began < _STALLED_AFTER_S else _STALLED_POLL_S / 10
