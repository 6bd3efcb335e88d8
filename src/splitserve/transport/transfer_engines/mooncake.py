"""Mooncake, as a `TransferEngine`."""

import logging
import os
import secrets
import socket
import time
from collections import deque
from typing import Any

from splitserve.config.network import Address, Network, TransferEngineConfig
from splitserve.errors import ConfigError
from splitserve.transport.base import Region
from splitserve.transport.pieces import Pieces
from splitserve.transport.transfer_engines.requirements import import_library

logger = logging.getLogger("splitserve")

_ETCD_TIMEOUT_S = 30.0
_PROGRESS_S = 5.0
_MAX_POOLED_CONNECTIONS = 16
_RETRY_WINDOW_S = 2.0
_COMPLETED, _FAILED = 1, -1


class Mooncake:
    name = "Mooncake"
    needs_progress = False

    def __init__(self, network: Network) -> None:
        config = network.transfer_engine
        protocol, etcd = config.transfer_protocol, config.mooncake_etcd
        host = configure(network.host, config, network.port_range)
        self._module = import_library("mooncake", config, ".engine")
        self._engine = self._module.TransferEngine()
        if etcd:
            _wait_for_etcd(Address.parse(etcd))
        # Its keys in etcd outlive a crash, and it refuses a name that is there.
        name = f"splitserve-{secrets.token_hex(8)}" if etcd else host
        metadata = f"etcd://{etcd}" if etcd else "P2PHANDSHAKE"
        if self._engine.initialize(name, metadata, protocol, ",".join(config.transfer_device)):
            raise ConfigError(
                f"Mooncake did not start on {host}, with {protocol} and {metadata}; "
                "its own log says why"
            )
        self._segment = name if etcd else str(Address(host, self._engine.get_rpc_port()))
        self._incarnations: dict[str, list[str]] = {}  # by peer's segment, in the order met

    def register(self, regions: list[Region]) -> bytes:
        for region in regions:
            if region.gpu is not None and not self._module.SUPPORT_CUDA:
                raise ConfigError(
                    "this build of Mooncake can't reach GPU memory; pip uninstall "
                    "mooncake-transfer-engine-non-cuda, and pip install mooncake-transfer-engine"
                )
            if self._engine.register_memory(region.address, region.size_bytes):
                raise ConfigError(
                    f"Mooncake can't register {region.size_bytes / 2**30:.1f} GiB; raise "
                    "`ulimit -l`, and for a GPU load the nvidia-peermem module"
                )
        return f"{self._segment} {secrets.token_hex(8)}".encode()

    def read(
        self, metadata: bytes, source: Region, target: Region, pieces: Pieces
    ) -> "_MooncakeRead":
        return _MooncakeRead(self._engine, self._name_of(metadata), pieces)

    def progress(self) -> None:
        """It has threads of its own."""

    def close(self) -> None:
        """The engine stops, and takes its keys out of etcd, when it is collected."""

    def _name_of(self, metadata: bytes) -> str:
        """A name that no earlier process at that address has had.

        Mooncake caches a segment by name for good, and has no call that drops one. Turning the
        cache off would cost a connection for each piece. So each restart adds a leading zero to
        the port. Names in etcd are never reused, and stay as they are.
        """
        segment, _, incarnation = metadata.decode(errors="replace").partition(" ")
        incarnations = self._incarnations.setdefault(segment, [])
        if incarnation not in incarnations:
            incarnations.append(incarnation)
        host, colon, port = segment.rpartition(":")
        return host + colon + "0" * incarnations.index(incarnation) + port


class _MooncakeRead:
    """Each piece is a batch of its own.

    A batch of many fails with its first piece, while the others may still be written, and waiting
    for one spins. The state of a single piece is final, and can be polled.
    """

    def __init__(self, engine: Any, segment: str, pieces: Pieces) -> None:
        self._engine = engine
        self._segment = segment
        self._batches: deque[tuple[int, list[int]]] = deque()
        self._failed: list[list[int]] = []
        self._retries_left = _MAX_POOLED_CONNECTIONS
        self._retry_until = time.monotonic() + _RETRY_WINDOW_S
        self.error: str | None = None
        self._submit(pieces.tolist())

    def is_done(self) -> bool:
        while self._batches:
            state = self._engine.transfer_check_status(self._batches[0][0])
            if state not in (_COMPLETED, _FAILED):
                return False
            _, piece = self._batches.popleft()
            if state == _FAILED:
                self._failed.append(piece)
        failed, self._failed = self._failed, []
        if failed and not self.error:
            # Mooncake pools connections by port. Each one to a process that has since been
            # replaced fails at its next use, at once, and is then made afresh.
            if self._retries_left and time.monotonic() < self._retry_until:
                self._retries_left -= 1
                self._submit(failed)
            else:
                self.error = f"Mooncake's transfer from {self._segment} was refused or cut"
        return not self._batches

    def _submit(self, pieces: list[list[int]]) -> None:
        for piece in pieces:
            source, target, size = piece
            batch = self._engine.batch_transfer_async_read(
                self._segment, [target], [source], [size]
            )
            if not 0 < batch < 1 << 63:
                self.error = f"Mooncake can't reach its segment {self._segment}"
                break
            self._batches.append((batch, piece))


def configure(host: str, config: TransferEngineConfig, port_range: tuple[int, int] | None) -> str:
    """Sets the variables that it reads as it starts. Returns the host's address."""
    host = str(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4][0])
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    os.environ["MC_TCP_BIND_ADDRESS"] = host  # what it advertises; it listens everywhere
    if config.transfer_protocol == "tcp":
        os.environ["MC_FORCE_TCP"] = "1"  # or it would take any RDMA device that it finds
    else:
        os.environ.pop("MC_FORCE_TCP", None)
        os.environ["MC_FORCE_HCA"] = "1"  # or with no card that it can use, it would take TCP
    if port_range:
        os.environ["MC_MIN_RPC_PORT"], os.environ["MC_MAX_RPC_PORT"] = map(str, port_range)
    return host


def _wait_for_etcd(address: Address) -> None:
    began = progress_at = time.monotonic()
    while True:
        try:
            socket.create_connection(address, _PROGRESS_S).close()
            return
        except OSError as error:
            cause = error.strerror or str(error)
        if time.monotonic() - began >= _ETCD_TIMEOUT_S:
            raise ConfigError(
                f"Mooncake's etcd at {address} did not answer in {_ETCD_TIMEOUT_S:g} s: "
                f"{cause}; start it, or check --mooncake-etcd or metadata_server"
            )
        if time.monotonic() >= progress_at:
            logger.warning("waiting for Mooncake's etcd at %s: %s", address, cause)
            progress_at = time.monotonic() + _PROGRESS_S
        time.sleep(0.25)
