"""`shm` for a pool that can't be mapped, as a GPU's can't: the bytes cross in a shared buffer."""

import mmap
import os

import numpy as np

from splitserve.config.network import Network
from splitserve.errors import PeerError
from splitserve.transport.base import Pool
from splitserve.transport.memory import shared_file
from splitserve.transport.sockets import Connection, listen_local
from splitserve.transport.streaming import Line, StreamingTransport, Wire

_BUFFER_BYTES = 1 << 23


class StagedShmTransport(StreamingTransport):
    def __init__(self, pool: Pool, network: Network) -> None:
        super().__init__(pool, network, *listen_local())

    def _dial(self, address: str, deadline: float) -> Line:
        connection = Connection.dial(address, self._network.token, deadline)
        try:
            return Line(connection, _SharedBuffer(connection, connection.read_fd()))
        except OSError:
            connection.close()
            raise

    def _answer(self, connection: Connection) -> Wire:
        fd = shared_file("splitserve-staging", _BUFFER_BYTES)
        buffer = _SharedBuffer(connection, os.dup(fd))
        with open(fd, "rb"):
            connection.send_fd(fd)
        return buffer


class _SharedBuffer:
    """The sender fills it and says how far. The reader empties it and says so."""

    def __init__(self, connection: Connection, fd: int) -> None:
        self._connection = connection
        with open(fd, "rb"):
            self._memory = memoryview(mmap.mmap(fd, _BUFFER_BYTES))
        self._unread = self._memory[:0]

    def send(self, data: memoryview) -> None:
        for start in range(0, len(data), _BUFFER_BYTES):
            part = data[start : start + _BUFFER_BYTES]
            _copy(self._memory[: len(part)], part)
            self._connection.send_value(len(part))
            self._connection.read(1)

    def read_into(self, buffer: memoryview) -> None:
        while buffer:
            if not self._unread:
                size = self._connection.read_value(int)
                if not 0 < size <= _BUFFER_BYTES:
                    raise PeerError(f"{size} bytes can't be in a buffer of {_BUFFER_BYTES}")
                self._unread = self._memory[:size]
            count = min(len(buffer), len(self._unread))
            _copy(buffer[:count], self._unread[:count])
            buffer, self._unread = buffer[count:], self._unread[count:]
            if not self._unread:
                self._connection.send(b"\0")


def _copy(target: memoryview, source: memoryview) -> None:
    """Through numpy, which lets the thread that launches kernels run meanwhile."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
