"""Transports in which the peer takes part: ask it for some pages, and it sends the bytes.

caller -> frame: the pages        listener -> frame: its shape, or an error; then the bytes
"""

import socket
import threading
import time
from typing import NamedTuple, Protocol

from splitserve.config.network import Address, Network
from splitserve.errors import PeerError
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange, Pool, check_same_shape
from splitserve.transport.net.sockets import PeerConnection, Server, blaming

_SEND_TIMEOUT_S = 60.0
# Peers come and go, and each limits its connections.
_MAX_IDLE_CONNECTIONS = 64
_IDLE_S = 60.0


class ByteStream(Protocol):
    """A stream of bytes. The two ends may cut it into different pieces."""

    def send(self, data: memoryview) -> None: ...

    def read_into(self, buffer: memoryview) -> None: ...


class _PeerStream(NamedTuple):
    frames: PeerConnection
    payload: ByteStream


class _IdleStreams:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._streams: list[tuple[float, str, _PeerStream]] = []  # oldest first

    def take(self, address: str) -> _PeerStream | None:
        with self._lock:
            found = [index for index, (_, to, _) in enumerate(self._streams) if to == address]
            return self._streams.pop(found[-1])[2] if found else None

    def put(self, address: str, stream: _PeerStream) -> None:
        with self._lock:
            now = time.monotonic()
            self._streams.append((now, address, stream))
            while len(self._streams) > _MAX_IDLE_CONNECTIONS or now - self._streams[0][0] > _IDLE_S:
                self._streams.pop(0)[2].frames.close()

    def close(self) -> None:
        with self._lock:
            while self._streams:
                self._streams.pop()[2].frames.close()


class StreamingTransport:
    """The bytes follow their frame on the socket, unless a subclass overrides `_open_payload`."""

    def __init__(self, pool: Pool, network: Network, listener: socket.socket, address: str) -> None:
        self._pool = pool
        self._network = network
        self._idle = _IdleStreams()
        self.address, self._is_local = address, listener.family == socket.AF_UNIX
        self._server = Server(
            listener, network.token, self._serve, trust_network=network.trust_network
        )

    def pull(self, address: str, source: PageRange, target: PageRange, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with blaming(f"reading KV from {address}"):
            shape = target.within(self._pool.shape)
            stream, reply = self._request(address, source, deadline)
            with stream.frames.closed_on_error():
                if isinstance(reply, str):
                    raise PeerError(reply)
                check_same_shape(reply, shape)
                for piece in self._pool.write(target):
                    stream.payload.read_into(piece)
        self._idle.put(address, stream)

    def close(self) -> None:
        self._server.close()
        self._idle.close()

    def _open_payload(self, connection: PeerConnection, *, is_caller: bool) -> ByteStream:
        return connection

    def _dial(self, address: str, deadline: float) -> _PeerStream:
        peer, network = address if self._is_local else Address.parse(address), self._network
        frames = PeerConnection.dial(
            peer, network.token, deadline, trust_network=network.trust_network
        )
        with frames.closed_on_error():
            return _PeerStream(frames, self._open_payload(frames, is_caller=True))

    def _request(
        self, address: str, source: PageRange, deadline: float
    ) -> tuple[_PeerStream, PoolShape | str]:
        while True:
            reused = self._idle.take(address)
            stream = reused or self._dial(address, deadline)
            stream.frames.deadline = deadline
            try:
                stream.frames.send_value(source)
                return stream, stream.frames.read_value(PoolShape | str)
            except OSError as error:
                stream.frames.close()
                # A firewall may have dropped an idle connection, so a fresh one decides.
                if not reused or isinstance(error, TimeoutError):
                    raise

    def _serve(self, connection: PeerConnection) -> None:
        payload = self._open_payload(connection, is_caller=False)
        while True:
            connection.deadline = None
            pages = connection.read_value(PageRange)
            connection.deadline = time.monotonic() + _SEND_TIMEOUT_S
            try:
                shape = pages.within(self._pool.shape)
            except PeerError as error:
                connection.send_value(str(error))
                return
            connection.send_value(shape)
            for piece in self._pool.read(pages):
                payload.send(piece)
