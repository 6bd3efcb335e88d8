"""Blocking sockets that prove the cluster token and use TLS beyond loopback."""

import contextlib
import errno
import random
import secrets
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from splitserve.config.network import Address, Network
from splitserve.errors import ConfigError, PeerError
from splitserve.protocol import handshake
from splitserve.transport.base import UnsettledError
from splitserve.transport.net import tls

_T = TypeVar("_T")
_BACKLOG = 512
_MAX_CONNECTIONS = 512
_MAX_FRAME_BYTES = 1 << 22
FRAME_HEADER = struct.Struct("<I")
_TLS_RECORD_BYTES = 1 << 14
_TLS_SEND_BYTES = 1 << 20
# Setting a time-out is a system call, and TLS reads only one record at a time.
_REARM_S = 0.01


def listen_tcp(network: Network) -> socket.socket:
    """Listen on a port that is free, within the allowed range if there is one."""
    ports = [0]
    if network.port_range:
        first, last = network.port_range
        ports = random.SystemRandom().sample(range(first, last + 1), last - first + 1)
    family = socket.AF_INET6 if ":" in network.host else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((network.host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigError(
                    f"can't listen on {network.host}: {error.strerror}; "
                    "set --node-ip to an address of this machine"
                ) from None
    raise ConfigError(f"no port in --port-range is free on {network.host}; widen the range")


def address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def listen_local(name: str | None = None) -> tuple[socket.socket, str]:
    """A Unix socket and its name, by default random. It is abstract, so no file is left behind."""
    name = name or f"splitserve-{secrets.token_hex(12)}"
    return socket.create_server("\0" + name, family=socket.AF_UNIX, backlog=_BACKLOG), name


@contextlib.contextmanager
def blaming(action: str) -> Iterator[None]:
    """Turn a socket's failure into an error that says what was being done, and with whom."""
    try:
        yield
    except UnsettledError as error:
        raise UnsettledError(f"{action}: {error}", error.settled) from None
    except OSError as error:
        raise PeerError(f"{action}: {_cause(error)}") from None


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return tls.describe(error)
    return error.strerror or ("timed out" if isinstance(error, TimeoutError) else str(error))


def encode_frame(value: object) -> bytes:
    payload = msgspec.msgpack.encode(value)
    return FRAME_HEADER.pack(len(payload)) + payload


def frame_size(header: bytes | bytearray, limit_bytes: int) -> int:
    size: int = FRAME_HEADER.unpack(header)[0]
    if size > limit_bytes:
        raise PeerError(f"a frame of {size} bytes is over the limit of {limit_bytes}")
    return size


def decode_frame(decoder: "msgspec.msgpack.Decoder[_T]", frame: bytes | bytearray) -> _T:
    try:
        return decoder.decode(frame)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerError(f"a frame could not be read: {error}") from None


class PeerConnection:
    """Set `deadline`, on the monotonic clock, before each exchange. None waits for ever."""

    def __init__(self, sock: socket.socket, deadline: float | None) -> None:
        self.socket = sock
        self.deadline = deadline
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    @classmethod
    def dial(
        cls,
        address: Address | str,
        token: str,
        deadline: float,
        *,
        trust_network: bool = False,
        allow_forwarding: bool = False,
    ) -> "PeerConnection":
        """To a TCP address, or to a name from `listen_local`.

        `allow_forwarding` is for an address that a user gave, which may lead through a proxy.
        """
        if isinstance(address, str):
            sock = socket.socket(socket.AF_UNIX)
        else:
            sock = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
        connection = cls(sock, deadline)
        with connection.closed_on_error():
            connection._arm()
            sock.connect("\0" + address if isinstance(address, str) else tuple(address))
            if connection._shake_hands(token, is_caller=True, trust_network=trust_network):
                stated = connection.read(tls.ADDRESS_BYTES)
                if not (allow_forwarding or isinstance(address, str)):
                    tls.check_address(stated, address)
        return connection

    def challenge(self, token: str, *, trust_network: bool = False) -> None:
        if self._shake_hands(token, is_caller=False, trust_network=trust_network):
            self.send(tls.encode_address(address_of(self.socket)))

    def send(self, data: bytes | memoryview) -> None:
        if isinstance(self.socket, ssl.SSLSocket) and len(data) > _TLS_RECORD_BYTES:
            self._send_records(memoryview(data))
        else:
            self._arm()
            self.socket.sendall(data)

    def read_into(self, buffer: memoryview) -> None:
        rearm_at = 0.0
        while buffer:
            if (now := time.monotonic()) >= rearm_at:
                self._arm()
                rearm_at = now + _REARM_S
            count = self.socket.recv_into(buffer)
            if not count:
                raise PeerError("the connection closed")
            buffer = buffer[count:]

    def read(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def send_value(self, value: object) -> None:
        self.send(encode_frame(value))

    def read_value(self, kind: Any) -> Any:
        frame = self.read(frame_size(self.read(FRAME_HEADER.size), _MAX_FRAME_BYTES))
        return decode_frame(msgspec.msgpack.Decoder(kind), frame)

    def send_fd(self, fd: int) -> None:
        self._arm()
        socket.send_fds(self.socket, [b"f"], [fd])

    def read_fd(self) -> int:
        self._arm()
        _, fds, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not fds:
            raise PeerError("no shared memory arrived")
        return fds[0]

    def wait_for_close(self) -> None:
        """For a connection that stays open only to show that its other end is alive."""
        self.deadline = None
        with contextlib.suppress(OSError):
            self.read(1)

    def close(self) -> None:
        self.socket.close()

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.close()
            raise

    def _shake_hands(self, token: str, *, is_caller: bool, trust_network: bool) -> bool:
        """Returns whether the connection is now under TLS."""
        wants_tls = not trust_network and _is_beyond_loopback(self.socket)
        part = handshake.as_caller if is_caller else handshake.as_listener
        exchange = part(token, self.send, wants_tls=wants_tls)
        try:
            size = next(exchange)
            while True:
                size = exchange.send(self.read(size))
        except StopIteration as end:
            if not end.value:
                return False
        self.socket = secured = tls.context(token, is_caller=is_caller).wrap_socket(
            self.socket, server_side=not is_caller, do_handshake_on_connect=False
        )
        self._arm()
        secured.do_handshake()
        return True

    def _send_records(self, data: memoryview) -> None:
        # OpenSSL writes each record by itself. Corked, they leave in full-sized segments.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        while data:
            self._arm()
            data = data[self.socket.send(data[:_TLS_SEND_BYTES]) :]
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)

    def _arm(self) -> None:
        remaining_s = None if self.deadline is None else self.deadline - time.monotonic()
        if remaining_s is not None and remaining_s <= 0:
            raise TimeoutError("timed out")
        self.socket.settimeout(remaining_s)


def _is_beyond_loopback(sock: socket.socket) -> bool:
    return sock.family != socket.AF_UNIX and tls.is_beyond_loopback(sock.getpeername()[0])


class Server:
    """Gives each caller that knows the token a thread. A bad caller loses only its connection."""

    def __init__(
        self,
        listener: socket.socket,
        token: str,
        serve: Callable[[PeerConnection], None],
        *,
        trust_network: bool = False,
    ) -> None:
        self._listener = listener
        self._token = token
        self._serve = serve
        self._trust_network = trust_network
        self._connections: set[PeerConnection] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for sock in [self._listener, *(each.socket for each in self._connections.copy())]:
            with contextlib.suppress(OSError):
                # `SSLSocket.shutdown` drops TLS first, and a sending thread would go on without it.
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    sock, _ = self._listener.accept()
                except OSError:
                    self._closed.wait(0.1)  # out of descriptors, or closed
                    continue
                if len(self._connections) >= _MAX_CONNECTIONS:
                    sock.close()
                    continue
                caller = PeerConnection(sock, time.monotonic() + handshake.HANDSHAKE_TIMEOUT_S)
                self._connections.add(caller)
                threading.Thread(target=self._run, args=[caller], name="serve", daemon=True).start()

    def _run(self, connection: PeerConnection) -> None:
        try:
            with contextlib.closing(connection), contextlib.suppress(OSError):
                connection.challenge(self._token, trust_network=self._trust_network)
                if not self._closed.is_set():  # `close` misses a socket that is being wrapped
                    self._serve(connection)
        finally:
            self._connections.discard(connection)
