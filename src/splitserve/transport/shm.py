"""On one machine: map the peer's pool, read-only, and copy out of it once.

The peer hands over its pool's descriptor when first asked, and takes no part after that.
"""

import mmap
import threading
import time

import numpy as np

from splitserve.config.network import Network
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange
from splitserve.transport.memory import Bytes, HostPool
from splitserve.transport.net.sockets import PeerConnection, Server, blaming, listen_local
from splitserve.transport.pieces import PageSpan, copy


class ShmTransport:
    def __init__(self, pool: HostPool, network: Network) -> None:
        self._pool = pool
        self._token = network.token
        self._peers: dict[str, Bytes] = {}
        self._server: Server | None = None
        self.address: str | None = None
        if pool.fd is not None:
            listener, self.address = listen_local()
            self._server = Server(listener, network.token, self._share)

    def pull(self, address: str, source: PageRange, target: PageRange, timeout_s: float) -> None:
        with blaming("reading KV through shared memory"):
            theirs = self._peers.get(address)
            if theirs is None:
                theirs = self._attach(address, time.monotonic() + timeout_s)
            there = PageSpan(theirs.ctypes.data, PoolShape(*theirs.shape), source)
            copy(there, self._pool.span(target))

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _share(self, connection: PeerConnection) -> None:
        assert self._pool.fd is not None
        connection.send_value(self._pool.shape)
        connection.send_fd(self._pool.fd)
        connection.wait_for_close()

    def _attach(self, address: str, deadline: float) -> Bytes:
        connection = PeerConnection.dial(address, self._token, deadline)
        with connection.closed_on_error():
            shape: PoolShape = connection.read_value(PoolShape)
            with open(connection.read_fd(), "rb") as file:
                memory = mmap.mmap(file.fileno(), shape.size_bytes, prot=mmap.PROT_READ)
        array = self._peers[address] = np.frombuffer(memory, np.uint8).reshape(shape.dims)
        threading.Thread(target=self._detach, args=(address, connection), daemon=True).start()
        return array

    def _detach(self, address: str, connection: PeerConnection) -> None:
        """Our mapping would keep a dead peer's whole pool in memory."""
        connection.wait_for_close()
        self._peers.pop(address, None)
        connection.close()
