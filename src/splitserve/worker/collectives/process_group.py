"""Groups of torch.distributed: NCCL between GPUs, and gloo otherwise. Neither checks a token.

They are built by hand, so that MASTER_ADDR, MASTER_PORT and the host's name play no part.
With NCCL, `wait` makes the current stream wait and not the host.
"""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch._C import _distributed_c10d

from splitserve.config.network import Address
from splitserve.errors import PeerError
from splitserve.protocol.launch import RankLaunch

_c10d: Any = _distributed_c10d


def open_store(
    address: Address, ranks: range, listener: socket.socket | None, timeout_s: float
) -> Any:
    """The store at which `ranks` meet. The one that has the listener serves it."""
    with blaming_ranks("joining", ranks):
        return _c10d.TCPStore(
            *address,
            len(ranks),
            is_master=listener is not None,
            timeout=timedelta(seconds=timeout_s),
            master_listen_fd=listener.detach() if listener else None,
        )


class ProcessGroup:
    """Implements `DeviceCollective` and `DeviceExchange`. Blocks until all ranks have joined."""

    def __init__(self, launch: RankLaunch, ranks: range, store: Any, timeout_s: float) -> None:
        self._ranks, self._index = ranks, ranks.index(launch.rank)
        if launch.instance.device == "cuda":
            kind = _c10d.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = _c10d.ProcessGroupGloo
            options = kind._Options()
            options._threads = 1
        options._timeout = timedelta(seconds=timeout_s)
        with blaming_ranks("joining", ranks):
            if kind is _c10d.ProcessGroupGloo:
                options._devices = [kind.create_device(hostname=launch.network.host)]
            store = _c10d.PrefixStore(str(list(ranks)), store)
            self._backend = kind(store, self._index, len(ranks), options)

    def all_reduce(self, values: Tensor) -> None:
        with blaming_ranks("summing with", self._ranks):
            self._backend.allreduce([values]).wait()

    def all_gather(self, mine: Tensor) -> Tensor:
        gathered = mine.new_empty(len(self._ranks), *mine.shape)
        with blaming_ranks("gathering from", self._ranks):
            self._backend.allgather([list(gathered)], [mine]).wait()
        return gathered

    def gather(self, mine: Tensor, parts: list[Tensor]) -> None:
        """Into `parts`, which only the first rank gives."""
        with blaming_ranks("gathering from", self._ranks):
            self._backend.gather([parts] if parts else [], [mine]).wait()

    def dispatch(self, mine: Tensor, counts: Sequence[int]) -> Tensor:
        return self._all_to_all(mine.repeat(len(counts), 1), [len(mine)] * len(counts), counts)

    def combine(self, everyone: Tensor, counts: Sequence[int]) -> Tensor:
        # Added here, since the order of a library's sum depends on where a row is.
        own = counts[self._index]
        parts = self._all_to_all(everyone, counts, [own] * len(counts))
        first, *others = parts.view(len(counts), own, parts.shape[1])
        total: Tensor = first.float()
        for other in others:
            total += other
        return total.to(everyone.dtype)

    def _all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.shape[1])
        with blaming_ranks("exchanging tokens with", self._ranks):
            self._backend.alltoall_base(result, rows, list(received), list(sent)).wait()
        return result

    def broadcast(self, values: Tensor) -> None:
        with blaming_ranks("sharing tokens with", self._ranks):
            self._backend.broadcast([values]).wait()

    def send(self, values: Tensor) -> None:
        """From the first of a pair to the second."""
        with blaming_ranks("sending activations between", self._ranks):
            self._backend.send([values], 1, 0).wait()

    def receive(self, values: Tensor) -> None:
        with blaming_ranks("receiving activations between", self._ranks):
            self._backend.recv([values], 0, 0).wait()


@contextlib.contextmanager
def blaming_ranks(action: str, ranks: range) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise PeerError(f"{action} ranks {ranks[0]} to {ranks[-1]}: {cause}") from None
