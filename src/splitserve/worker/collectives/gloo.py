"""Collectives across machines, through torch.distributed. Its connections check no token."""

import socket
from collections.abc import Sequence

import torch

from splitserve.backends.base import Floats
from splitserve.config.network import Address
from splitserve.protocol.launch import RankLaunch
from splitserve.worker.collectives.process_group import ProcessGroup, open_store


class GlooCollective:
    """Implements `Collective` and `Exchange`."""

    def __init__(
        self,
        launch: RankLaunch,
        ranks: range,
        vocabs: list[range],
        store: Address,
        listener: socket.socket | None,
    ) -> None:
        timeouts = launch.instance.timeouts
        self._vocabs, self._is_first = vocabs, launch.rank == ranks[0]
        self._store = open_store(store, ranks, listener, timeouts.startup_timeout)
        self._group = ProcessGroup(launch, ranks, self._store, timeouts.step_timeout)

    def all_reduce(self, rows: Floats) -> None:
        self._group.all_reduce(torch.from_numpy(rows))

    def dispatch(self, mine: Floats, everyone: Floats, counts: Sequence[int]) -> None:
        everyone[:] = self._group.dispatch(torch.from_numpy(mine), counts).numpy()

    def combine(self, everyone: Floats, mine: Floats, counts: Sequence[int]) -> None:
        mine[:] = self._group.combine(torch.from_numpy(everyone), counts).numpy()

    def gather(self, columns: Floats, whole: Floats | None) -> None:
        vocabs = self._vocabs
        # gloo wants equal shapes.
        mine = torch.zeros(len(columns), max(map(len, vocabs)))
        mine[:, : columns.shape[1]] = torch.from_numpy(columns)
        parts = [torch.empty_like(mine) for _ in vocabs] if self._is_first else []
        self._group.gather(mine, parts)
        if whole is not None:
            for part, vocab in zip(parts, vocabs, strict=True):
                whole[:, vocab.start : vocab.stop] = part[:, : len(vocab)].numpy()
