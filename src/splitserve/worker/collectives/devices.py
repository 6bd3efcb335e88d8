"""Links between the devices of one instance: NCCL on GPUs, and gloo under the interpreter.

With NCCL, `wait` makes the current stream wait and not the host. Neither checks a token.
"""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d

from splitserve.config.network import Address
from splitserve.errors import PeerError
from splitserve.protocol.launch import RankLaunch

# The groups are built by hand, so that MASTER_ADDR, MASTER_PORT and the host's name play no part.
_c10d: Any = _distributed_c10d
_GET_INTERFACE_ADDRESS = 0x8915


class DeviceGroup:
    """Implements `Group`."""

    def __init__(self, backend: Any, ranks: range) -> None:
        self._backend, self._ranks = backend, ranks

    def all_reduce(self, values: Tensor) -> None:
        with _blaming("summing with", self._ranks):
            self._backend.allreduce([values]).wait()

    def all_gather(self, mine: Tensor) -> Tensor:
        gathered = mine.new_empty(len(self._ranks), *mine.shape)
        with _blaming("gathering from", self._ranks):
            self._backend.allgather([list(gathered)], [mine]).wait()
        return gathered

    def broadcast(self, values: Tensor) -> None:
        with _blaming("sharing tokens with", self._ranks):
            self._backend.broadcast([values]).wait()

    def send(self, values: Tensor) -> None:
        """From the first of a pair to the second."""
        with _blaming("sending activations between", self._ranks):
            self._backend.send([values], 1, 0).wait()

    def receive(self, values: Tensor) -> None:
        with _blaming("receiving activations between", self._ranks):
            self._backend.recv([values], 0, 0).wait()


class DeviceLinks:
    """A rank's tensor parallel group, and its `Pipeline`. Blocks until every rank has come."""

    def __init__(
        self,
        launch: RankLaunch,
        place: torch.device,
        store: Address | None,
        store_listener: socket.socket | None,
    ) -> None:
        self._launch, self._place = launch, place
        settings, rank = launch.instance, launch.rank
        tp, self._everyone = settings.layout.tp, range(settings.layout.size)
        # Ranks wait for each other's weights too. A step that hangs is the supervisor's to notice.
        self._timeout = timedelta(
            seconds=max(settings.timeouts.startup_timeout, settings.timeouts.step_timeout)
        )
        self._store = None
        if store:
            with _blaming("joining", self._everyone):
                self._store = _c10d.TCPStore(
                    *store,
                    len(self._everyone),
                    is_master=rank == 0,
                    timeout=self._timeout,
                    master_listen_fd=store_listener.detach() if store_listener else None,
                )
        first = rank - rank % tp
        self.group = self._join(range(first, first + tp))
        self._before = self._join(range(rank - tp, rank + 1, tp))
        self._after = self._join(range(rank, rank + tp + 1, tp))
        # NCCL connects on first use, which must come before memory is shared out.
        row = self.receive(1) if self._before else self._rows(1).zero_()
        if self._after:
            self.send(row)

    def receive(self, tokens: int) -> Tensor:
        assert self._before is not None
        residual = self._rows(tokens)
        self._before.receive(residual)
        return residual

    def send(self, residual: Tensor) -> None:
        assert self._after is not None
        self._after.send(residual)

    def least(self, number: int) -> int:
        """Of the numbers that the instance's ranks give. Each calls this once."""
        if self._store is None:
            return number
        with _blaming("sizing the KV pool with", self._everyone):
            self._store.set(f"least/{self._launch.rank}", str(number))
            return min(int(self._store.get(f"least/{rank}")) for rank in self._everyone)

    def _rows(self, tokens: int) -> Tensor:
        width = self._launch.instance.model.spec.hidden_size
        return torch.empty(tokens, width, dtype=torch.float32, device=self._place)

    def _join(self, ranks: range) -> DeviceGroup | None:
        if len(ranks) == 1 or ranks[0] < 0 or ranks[-1] not in self._everyone:
            return None
        host = self._launch.network.host
        if self._place.type == "cuda":
            kind = _c10d.ProcessGroupNCCL
            options = kind.Options()
            if interface := interface_of(host):  # or NCCL would listen on a public one
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        else:
            kind = _c10d.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname=host)]
        options._timeout = self._timeout
        with _blaming("joining", ranks):
            store = _c10d.PrefixStore(str(list(ranks)), self._store)
            backend = kind(store, ranks.index(self._launch.rank), len(ranks), options)
        return DeviceGroup(backend, ranks)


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


@contextlib.contextmanager
def _blaming(action: str, ranks: range) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise PeerError(f"{action} ranks {ranks[0]} to {ranks[-1]}: {cause}") from None
