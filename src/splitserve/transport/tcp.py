"""Between machines: ask the peer for a window, and read it from a socket.

    caller -> frame: the window       listener -> frame: its shape, or an error; then the bytes

Large contiguous pieces go straight from pool to pool. Small or strided ones are packed in batches,
since a system call costs more than copying them.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from splitserve.spec.errors import PeerError
from splitserve.spec.kv import PoolShape
from splitserve.spec.network import Network
from splitserve.spec.peers import Address
from splitserve.transport.base import Window, check_same_shape
from splitserve.transport.memory import Bytes, HostPool
from splitserve.transport.sockets import Connection, Server, address_of, blaming, listen_tcp

_DIRECT_PIECE_BYTES = 1 << 16
_BATCH_BYTES = 1 << 19
_SEND_TIMEOUT_S = 60.0


class TcpTransport:
    def __init__(self, pool: HostPool, network: Network) -> None:
        self._pool = pool
        self._token = network.token
        self._idle: defaultdict[str, deque[Connection]] = defaultdict(deque)
        listener = listen_tcp(network)
        self.address = str(address_of(listener))
        self._server = Server(listener, network.token, self._serve)

    def pull(self, address: str, source: Window, target: Window, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with blaming(f"reading KV from {address}"):
            shape = target.within(self._pool.shape)
            connection, reply = self._ask(address, source, deadline)
            try:
                if isinstance(reply, str):
                    raise PeerError(reply)
                check_same_shape(reply, shape)
                self._receive(connection, target)
            except OSError:
                connection.close()
                raise
        self._idle[address].append(connection)

    def close(self) -> None:
        self._server.close()
        for connections in self._idle.values():
            while connections:
                connections.pop().close()

    def _ask(
        self, address: str, source: Window, deadline: float
    ) -> tuple[Connection, PoolShape | str]:
        while True:
            try:
                connection, reused = self._idle[address].pop(), True
            except IndexError:
                connection = Connection.dial(Address.parse(address), self._token, deadline)
                reused = False
            connection.deadline = deadline
            try:
                connection.send_value(source)
                return connection, connection.read_value(PoolShape | str)
            except OSError as error:
                connection.close()
                # A firewall may have dropped an idle connection, so a fresh one decides.
                if not reused or isinstance(error, TimeoutError):
                    raise

    def _receive(self, connection: Connection, target: Window) -> None:
        view = self._pool.array[:, *target.rectangle]
        if _is_direct(view):
            for block in target.blocks:
                connection.read_into(view[block].data.cast("B"))
            return
        for batch in _batches(view, target.blocks):
            packed = np.empty((len(batch), *view.shape[1:]), np.uint8)
            connection.read_into(packed.data.cast("B"))
            view[batch] = packed

    def _serve(self, connection: Connection) -> None:
        while True:
            connection.deadline = None
            window = connection.read_value(Window)
            connection.deadline = time.monotonic() + _SEND_TIMEOUT_S
            try:
                shape = window.within(self._pool.shape)
            except PeerError as error:
                connection.send_value(str(error))
                return
            connection.send_value(shape)
            view = self._pool.array[:, *window.rectangle]
            if _is_direct(view):
                pieces = (view[block] for block in window.blocks)
            else:
                pieces = (np.ascontiguousarray(view[b]) for b in _batches(view, window.blocks))
            for piece in pieces:
                connection.send(piece.data.cast("B"))


def _is_direct(view: Bytes) -> bool:
    piece: Bytes = view[0]
    return piece.flags.c_contiguous and piece.nbytes >= _DIRECT_PIECE_BYTES


def _batches(view: Bytes, blocks: list[int]) -> Iterator[list[int]]:
    size = max(1, _BATCH_BYTES // view[0].nbytes)
    return (blocks[start : start + size] for start in range(0, len(blocks), size))
