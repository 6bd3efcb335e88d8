"""NIXL on UCX, as a `TransferEngine`. Its progress thread burns a core while idle, so we poll."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from splitserve.config.network import Network
from splitserve.errors import ConfigError, PeerError
from splitserve.transport.base import Region
from splitserve.transport.pieces import Pieces
from splitserve.transport.transfer_engines.requirements import import_library

_IDLE_PROGRESS_S = 0.05


class Nixl:
    """Its errors have no common base but `Exception`."""

    name = "NIXL"
    needs_progress = True

    def __init__(self, network: Network) -> None:
        _configure(network)
        api = import_library("nixl", network.transfer_engine, "._api")
        config = api.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
        try:
            self._agent = api.nixl_agent(f"splitserve-{secrets.token_hex(8)}", config)
        except Exception as error:
            raise ConfigError(
                f"NIXL did not start with {network.transfer_engine.transfer_protocol} ({error}); "
                "UCX's own log says why"
            ) from None
        self._lock = threading.Lock()
        self._peers: dict[bytes, _RemoteAgent] = {}
        self._closed = threading.Event()
        # So that a read which its caller has given up can still come to an end.
        self._progress_thread = threading.Thread(
            target=self._progress_when_idle, name="nixl", daemon=True
        )
        self._progress_thread.start()

    def register(self, regions: list[Region]) -> bytes:
        with self._lock:
            for region in regions:
                entry = (region.address, region.size_bytes, region.gpu or 0, "")
                try:
                    self._agent.register_memory([entry], _kind(region))
                except Exception as error:
                    raise ConfigError(
                        f"NIXL can't register {region.size_bytes / 2**30:.1f} GiB of "
                        f"{_kind(region)} ({error}); raise `ulimit -l`, or check UCX_TLS"
                    ) from None
            return bytes(self._agent.get_agent_metadata())

    def read(self, metadata: bytes, source: Region, target: Region, pieces: Pieces) -> "_NixlRead":
        agent = self._agent
        theirs = [(address, size, source.gpu or 0) for address, _, size in pieces.tolist()]
        ours = [(address, size, target.gpu or 0) for _, address, size in pieces.tolist()]
        with self._lock:
            try:
                if metadata not in self._peers or self._peers[metadata].is_lost:
                    self._peers[metadata] = _RemoteAgent(agent, agent.add_remote_agent(metadata))
                peer = self._peers[metadata]
                handle = agent.initialize_xfer(
                    "READ",
                    agent.get_xfer_descs(ours, _kind(target)),
                    agent.get_xfer_descs(theirs, _kind(source)),
                    peer.name,
                )
            except Exception as error:
                raise PeerError(f"NIXL can't reach it ({error})") from None
            read = _NixlRead(peer, self._lock, handle)
            read.advance(agent.transfer)
        return read

    def progress(self) -> None:
        with self._lock:
            self._agent.get_new_notifs()

    def close(self) -> None:
        self._closed.set()
        self._progress_thread.join()

    def _progress_when_idle(self) -> None:
        while not self._closed.wait(_IDLE_PROGRESS_S):
            self.progress()


@dataclass
class _RemoteAgent:
    """One connection. NIXL does not mend one that has failed, until the peer is added afresh."""

    agent: Any
    name: str
    is_lost: bool = False

    def mark_lost(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            with contextlib.suppress(Exception):
                self.agent.remove_remote_agent(self.name)


class _NixlRead:
    def __init__(self, peer: _RemoteAgent, lock: threading.Lock, handle: Any) -> None:
        self._peer, self._lock, self._handle = peer, lock, handle
        self._state = "PROC"
        self.error: str | None = None

    def is_done(self) -> bool:
        with self._lock:
            if self._state == "PROC":
                self.advance(self._peer.agent.check_xfer_state)
        return self._state != "PROC"

    def advance(self, call: Callable[[Any], str]) -> None:
        """Under the lock. UCX fails a connection whole, so an error ends every piece."""
        try:
            self._state = call(self._handle)
        except Exception as error:
            self._state = str(error)
        if self._state == "PROC":
            return
        with contextlib.suppress(Exception):
            self._handle.release()
        if self._state != "DONE":
            self.error = f"NIXL's transfer was refused or cut ({self._state})"
            self._peer.mark_lost()


def _kind(region: Region) -> str:
    return "DRAM" if region.gpu is None else "VRAM"


def _configure(network: Network) -> None:
    """UCX reads these as it starts."""
    config = network.transfer_engine
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    devices = list(config.transfer_device)
    if config.transfer_protocol == "tcp":
        os.environ.setdefault("UCX_TLS", "^ib")
    else:
        os.environ.setdefault("UCX_TLS", "^tcp")
        devices = [name if ":" in name else f"{name}:1" for name in devices]
    if devices:
        os.environ["UCX_NET_DEVICES"] = ",".join(devices)
    if network.port_range:
        os.environ["UCX_TCP_PORT_RANGE"] = "-".join(map(str, network.port_range))
