"""Communication between the devices of one instance, for each kind of parallelism."""

import contextlib
import fcntl
import os
import socket
import struct

import torch
from torch import Tensor

from splitserve.config.network import Address
from splitserve.protocol.launch import RankLaunch
from splitserve.worker.collectives.process_group import ProcessGroup, blaming_ranks, open_store

_GET_INTERFACE_ADDRESS = 0x8915


class DeviceCommunicator:
    """A rank's two collectives, and its `Pipeline`. Blocks until every rank has joined."""

    def __init__(
        self,
        launch: RankLaunch,
        device: torch.device,
        store: Address | None,
        store_listener: socket.socket | None,
    ) -> None:
        self._launch, self._device = launch, device
        config, rank = launch.instance, launch.rank
        stage, self._all_ranks = config.layout.stage_size, range(config.layout.size)
        # Ranks wait for each other's weights too. A step that hangs is the supervisor's to notice.
        self._timeout_s = max(config.timeouts.startup_timeout, config.timeouts.step_timeout)
        self._store = None
        if store:
            self._store = open_store(store, self._all_ranks, store_listener, self._timeout_s)
        if store and device.type == "cuda" and (interface := interface_of(launch.network.host)):
            # Or NCCL would listen on a public one.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self.group = self._join(launch.tp_group)
        self.exchange = self._join(launch.dp_group)
        self._previous_stage = self._join(range(rank - stage, rank + 1, stage))
        self._next_stage = self._join(range(rank, rank + stage + 1, stage))
        # NCCL connects on first use, which must come before memory is shared out.
        row = self.receive(1) if self._previous_stage else self._rows(1).zero_()
        if self._next_stage:
            self.send(row)

    def receive(self, tokens: int) -> Tensor:
        assert self._previous_stage is not None
        residual = self._rows(tokens)
        self._previous_stage.receive(residual)
        return residual

    def send(self, residual: Tensor) -> None:
        assert self._next_stage is not None
        self._next_stage.send(residual)

    def share(self, numbers: list[int]) -> list[int]:
        """Those of the first rank of its TP group. It waits for the device."""
        if self.group is None:
            return numbers
        self.group.broadcast(values := torch.tensor(numbers, device=self._device))
        return values.tolist()

    def min_over_ranks(self, number: int) -> int:
        """Every rank of the instance calls this once."""
        if self._store is None:
            return number
        with blaming_ranks("sizing the KV pool with", self._all_ranks):
            self._store.set(f"min/{self._launch.rank}", str(number))
            return min(int(self._store.get(f"min/{rank}")) for rank in self._all_ranks)

    def _rows(self, tokens: int) -> Tensor:
        width = self._launch.instance.model.spec.hidden_size
        return torch.empty(tokens, width, dtype=torch.float32, device=self._device)

    def _join(self, ranks: range) -> ProcessGroup | None:
        if len(ranks) == 1 or ranks[0] < 0 or ranks[-1] not in self._all_ranks:
            return None
        return ProcessGroup(self._launch, ranks, self._store, self._timeout_s)


def interface_of(host: str) -> str | None:
    """The network interface whose first IPv4 address this is."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                request = struct.pack("256s", os.fsencode(name))
                reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, request)
                if socket.inet_ntoa(reply[20:24]) == host:
                    return name
    return None
