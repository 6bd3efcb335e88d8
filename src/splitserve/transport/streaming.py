"""Transports in which the peer takes part: ask it for a window, and it sends the bytes.

caller -> frame: the window       listener -> frame: its shape, or an error; then the bytes
"""

import socket
import threading
import time
from typing import NamedTuple, Protocol

from splitserve.config.network import Address, Network
from splitserve.errors import PeerError
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange, Pool, check_same_shape
from splitserve.transport.sockets import Connection, Server, blaming

_SEND_TIMEOUT_S = 60.0
# Peers come and go, and each limits its connections.
_MOST_IDLE_LINES = 64
_IDLE_S = 60.0


class Wire(Protocol):
    """A stream of bytes. The two ends may cut it into different pieces."""

    def send(self, data: memoryview) -> None: ...

    def read_into(self, buffer: memoryview) -> None: ...


class Line(NamedTuple):
    frames: Connection
    wire: Wire


class _IdleLines:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: list[tuple[float, str, Line]] = []  # oldest first

    def take(self, address: str) -> Line | None:
        with self._lock:
            found = [index for index, (_, to, _) in enumerate(self._lines) if to == address]
            return self._lines.pop(found[-1])[2] if found else None

    def put(self, address: str, line: Line) -> None:
        with self._lock:
            now = time.monotonic()
            self._lines.append((now, address, line))
            while len(self._lines) > _MOST_IDLE_LINES or now - self._lines[0][0] > _IDLE_S:
                self._lines.pop(0)[2].frames.close()

    def close(self) -> None:
        with self._lock:
            while self._lines:
                self._lines.pop()[2].frames.close()


class StreamingTransport:
    """The bytes follow their frame on the socket, unless a subclass gives them another `Wire`."""

    def __init__(self, pool: Pool, network: Network, listener: socket.socket, address: str) -> None:
        self._pool = pool
        self._network = network
        self._idle = _IdleLines()
        self.address, self._is_local = address, listener.family == socket.AF_UNIX
        self._server = Server(
            listener, network.token, self._serve, trust_network=network.trust_network
        )

    def pull(self, address: str, source: PageRange, target: PageRange, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with blaming(f"reading KV from {address}"):
            shape = target.within(self._pool.shape)
            line, reply = self._ask(address, source, deadline)
            with line.frames.closed_on_error():
                if isinstance(reply, str):
                    raise PeerError(reply)
                check_same_shape(reply, shape)
                for piece in self._pool.write(target):
                    line.wire.read_into(piece)
        self._idle.put(address, line)

    def close(self) -> None:
        self._server.close()
        self._idle.close()

    def _open_wire(self, connection: Connection, *, is_caller: bool) -> Wire:
        return connection

    def _dial(self, address: str, deadline: float) -> Line:
        peer, network = address if self._is_local else Address.parse(address), self._network
        frames = Connection.dial(peer, network.token, deadline, trust_network=network.trust_network)
        with frames.closed_on_error():
            return Line(frames, self._open_wire(frames, is_caller=True))

    def _ask(
        self, address: str, source: PageRange, deadline: float
    ) -> tuple[Line, PoolShape | str]:
        while True:
            reused = self._idle.take(address)
            line = reused or self._dial(address, deadline)
            line.frames.deadline = deadline
            try:
                line.frames.send_value(source)
                return line, line.frames.read_value(PoolShape | str)
            except OSError as error:
                line.frames.close()
                # A firewall may have dropped an idle connection, so a fresh one decides.
                if not reused or isinstance(error, TimeoutError):
                    raise

    def _serve(self, connection: Connection) -> None:
        wire = self._open_wire(connection, is_caller=False)
        while True:
            connection.deadline = None
            window = connection.read_value(PageRange)
            connection.deadline = time.monotonic() + _SEND_TIMEOUT_S
            try:
                shape = window.within(self._pool.shape)
            except PeerError as error:
                connection.send_value(str(error))
                return
            connection.send_value(shape)
            for piece in self._pool.read(window):
                wire.send(piece)
