"""Between GPUs on one machine: map the peer's pool, and copy out of it with one kernel.

The peer hands over its pool's handle when first asked, and takes no part after that.
"""

import contextlib
import threading
import time
from contextlib import AbstractContextManager
from typing import Protocol

import msgspec

from splitserve.config.network import Network
from splitserve.errors import PeerError, UnmappableError
from splitserve.protocol.kv_pool import MemoryHandle, PoolShape
from splitserve.transport.base import PageRange, check_same_shape
from splitserve.transport.net.sockets import PeerConnection, Server, blaming, listen_local
from splitserve.transport.pieces import PageSpan

_ACTION = "reading KV from a peer's GPU"


class MappablePool(Protocol):
    shape: PoolShape

    def export(self) -> MemoryHandle:
        """Raises `UnmappableError`, with the reason, if it can't be shared."""

    def mapped(self, handle: MemoryHandle) -> AbstractContextManager[int]:
        """A peer's pool, as an address that `copy_from` can read. Raises as `export` does."""

    def copy_from(self, source: PageSpan, target: PageRange) -> None:
        """Returns when the copy is complete."""


class _ExportedPool(msgspec.Struct, frozen=True):
    shape: PoolShape
    handle: MemoryHandle


class CudaIpcTransport:
    def __init__(self, pool: MappablePool, network: Network) -> None:
        self._pool = pool
        self._token = network.token
        self._peers: dict[str, tuple[int, PoolShape]] = {}
        # Reading memory that has been unmapped would end this process's use of its GPU.
        self._mappings = threading.Lock()
        listener, self.address = listen_local()
        self._server = Server(listener, network.token, self._share)

    def pull(self, address: str, source: PageRange, target: PageRange, timeout_s: float) -> None:
        if address not in self._peers:
            self._attach(address, time.monotonic() + timeout_s)
        with blaming(_ACTION), self._mappings:
            if address not in self._peers:
                raise PeerError("the connection closed")
            base, shape = self._peers[address]
            check_same_shape(source.within(shape), target.within(self._pool.shape))
            self._pool.copy_from(PageSpan(base, shape, source), target)

    def close(self) -> None:
        self._server.close()

    def _share(self, connection: PeerConnection) -> None:
        try:
            exported: _ExportedPool | str = _ExportedPool(self._pool.shape, self._pool.export())
        except UnmappableError as error:
            exported = str(error)
        connection.send_value(exported)
        connection.wait_for_close()

    def _attach(self, address: str, deadline: float) -> None:
        with contextlib.ExitStack() as held:
            with blaming(_ACTION):
                connection = PeerConnection.dial(address, self._token, deadline)
                held.callback(connection.close)
                exported: _ExportedPool | str = connection.read_value(_ExportedPool | str)
            if isinstance(exported, str):
                raise UnmappableError(exported)
            with self._mappings:
                if address not in self._peers:
                    base = held.enter_context(self._pool.mapped(exported.handle))
                    self._peers[address] = base, exported.shape
                    arguments = (address, connection, held.pop_all())
                    threading.Thread(target=self._detach, args=arguments, daemon=True).start()

    def _detach(self, address: str, connection: PeerConnection, held: contextlib.ExitStack) -> None:
        """Our mapping would keep a dead peer's whole pool in the GPU's memory."""
        connection.wait_for_close()
        with self._mappings, held:
            del self._peers[address]
