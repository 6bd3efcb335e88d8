"""Collectives across machines, through torch.distributed. Its connections check no token."""

import contextlib
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, TCPStore

from splitserve.backends.base import Floats
from splitserve.errors import PeerError
from splitserve.worker.collectives.member import GroupMember


class GlooCollective:
    def __init__(self, member: GroupMember, store_listener: socket.socket | None) -> None:
        self._member = member
        address = member.contacts[0].group_store
        assert address is not None
        size = len(member.ranks)
        # Built by hand, so that MASTER_ADDR, MASTER_PORT and the host's name play no part.
        gloo: Any = ProcessGroupGloo
        with self._blaming("joining"):
            self._store = TCPStore(
                address.host,
                address.port,
                size,
                is_master=member.index == 0,
                timeout=timedelta(seconds=member.timeouts.startup_timeout),
                master_listen_fd=store_listener.detach() if store_listener else None,
            )
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=member.network.host)]
            options._timeout = timedelta(seconds=member.timeouts.step_timeout)
            options._threads = 1
            self._group = gloo(self._store, member.index, size, options)

    def all_reduce(self, rows: Floats) -> None:
        with self._blaming("summing with"):
            self._group.allreduce([torch.from_numpy(rows)]).wait()

    def gather(self, columns: Floats, whole: Floats | None) -> None:
        vocabs = self._member.vocabs
        # gloo wants equal shapes.
        mine = torch.zeros(len(columns), max(map(len, vocabs)))
        mine[:, : columns.shape[1]] = torch.from_numpy(columns)
        parts = [torch.empty_like(mine) for _ in vocabs] if self._member.index == 0 else []
        with self._blaming("gathering from"):
            self._group.gather([parts] if parts else [], [mine]).wait()
        if whole is not None:
            for part, vocab in zip(parts, vocabs, strict=True):
                whole[:, vocab.start : vocab.stop] = part[:, : len(vocab)].numpy()

    @contextlib.contextmanager
    def _blaming(self, action: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            ranks = self._member.ranks
            cause = str(error).splitlines()[0]
            raise PeerError(f"{action} ranks {ranks[0]} to {ranks[-1]}: {cause}") from None
