"""`shm` for a pool that can't be mapped, as a GPU's can't: the bytes cross in a shared buffer."""

import mmap

import numpy as np

from splitserve.config.network import Network
from splitserve.errors import PeerError
from splitserve.transport.base import Pool
from splitserve.transport.memory import shared_file
from splitserve.transport.net.sockets import PeerConnection, listen_local
from splitserve.transport.streaming import ByteStream, StreamingTransport

_BUFFER_BYTES = 1 << 23


class StagedShmTransport(StreamingTransport):
    def __init__(self, pool: Pool, network: Network) -> None:
        super().__init__(pool, network, *listen_local())

    def _open_payload(self, connection: PeerConnection, *, is_caller: bool) -> ByteStream:
        fd = connection.read_fd() if is_caller else shared_file("splitserve-staging", _BUFFER_BYTES)
        with open(fd, "rb"):
            if not is_caller:
                connection.send_fd(fd)
            return _SharedBuffer(connection, memoryview(mmap.mmap(fd, _BUFFER_BYTES)))


class _SharedBuffer:
    """The sender fills it and says how far. The reader empties it and says so."""

    def __init__(self, connection: PeerConnection, memory: memoryview) -> None:
        self._connection, self._memory, self._unread = connection, memory, memory[:0]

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
