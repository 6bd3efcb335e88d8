"""Collectives on one machine: each rank writes its slot, passes a barrier, and reads every slot.

There are two sets of slots, used in turn, so one barrier a round is enough: nobody can start the
round after next until everybody has finished reading this one. The barrier is a byte passed over a
socket. That orders their memory on any CPU, and shows a dead rank at once.
"""

import mmap
import os
import select
import socket
import time
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from splitserve.backends.base import Floats
from splitserve.errors import PeerError
from splitserve.protocol.launch import RankLaunch
from splitserve.transport.memory import shared_file
from splitserve.transport.net.sockets import PeerConnection, blaming

_SLOT_FLOATS = 1 << 19
# Waking from sleep takes longer than a usual wait, so a rank spins first, yielding its core.
_SPIN_S = 0.002


class ShmCollective:
    """Implements `Collective` and `Exchange`."""

    def __init__(
        self,
        launch: RankLaunch,
        ranks: range,
        vocabs: list[range],
        sockets: list[str],
        listener: socket.socket,
    ) -> None:
        """`vocabs` and `sockets` have an entry for each of `ranks`."""
        self._index, self._vocabs = ranks.index(launch.rank), vocabs
        self._timeout_s = launch.instance.timeouts.step_timeout
        self._round = 0
        self._slot_floats = max(_SLOT_FLOATS, *map(len, vocabs))
        size = len(ranks)
        size_bytes = 2 * size * self._slot_floats * 4
        with blaming(f"joining ranks {ranks[0]} to {ranks[-1]}"):
            connections = _connect_all(launch, self._index, sockets, listener)
            if self._index == 0:
                fd = shared_file("splitserve-collective", size_bytes)
                for connection in connections.values():
                    connection.send_fd(fd)
            else:
                fd = connections[0].read_fd()
        slots = np.frombuffer(mmap.mmap(fd, size_bytes), np.float32).reshape(2, size, -1)
        os.close(fd)
        self._slots: list[list[Floats]] = [list(slots[0]), list(slots[1])]
        self._peers = [_BarrierPeer(ranks[index], c.socket) for index, c in connections.items()]

    def all_reduce(self, rows: Floats) -> None:
        flat = rows.reshape(-1)
        for start in range(0, len(flat), self._slot_floats):
            part = flat[start : start + self._slot_floats]
            count = len(part)
            first, second, *others = self._exchange(part)
            np.add(first[:count], second[:count], out=part)
            for other in others:
                part += other[:count]

    def gather(self, columns: Floats, whole: Floats | None) -> None:
        vocabs = self._vocabs
        step = self._slot_floats // max(map(len, vocabs))
        for start in range(0, len(columns), step):
            part = columns[start : start + step]
            slots = self._exchange(part.reshape(-1))
            if whole is not None:
                for slot, vocab in zip(slots, vocabs, strict=True):
                    theirs = slot[: len(part) * len(vocab)].reshape(len(part), len(vocab))
                    whole[start : start + step, vocab.start : vocab.stop] = theirs

    def dispatch(self, mine: Floats, everyone: Floats, counts: Sequence[int]) -> None:
        ends, size = list(accumulate(counts)), self._slot_floats
        parts = [everyone[end - n : end].reshape(-1) for end, n in zip(ends, counts, strict=True)]
        for start in range(0, max(map(len, parts)), size):
            slots = self._exchange(mine.reshape(-1)[start : start + size])
            for part, slot in zip(parts, slots, strict=True):
                piece = part[start : start + size]
                piece[:] = slot[: len(piece)]

    def combine(self, everyone: Floats, mine: Floats, counts: Sequence[int]) -> None:
        flat, sums, size = everyone.reshape(-1), mine.reshape(-1), self._slot_floats
        own = sum(counts[: self._index]) * everyone.shape[1]  # where our rows begin in `flat`
        for start in range(0, len(flat), size):
            first, second, *others = self._exchange(flat[start : start + size])
            low, high = max(own, start), min(own + len(sums), start + size)
            if low < high:
                part, where = sums[low - own : high - own], slice(low - start, high - start)
                np.add(first[where], second[where], out=part)
                for other in others:
                    part += other[where]

    def _exchange(self, mine: Floats) -> list[Floats]:
        self._round ^= 1
        slots = self._slots[self._round]
        slots[self._index][: len(mine)] = mine
        try:
            for peer in self._peers:
                peer.signal()
            for peer in self._peers:
                peer.wait(self._timeout_s)
        except OSError as error:
            raise PeerError(f"waiting for rank {peer.rank}: {error.strerror or error}") from None
        return slots


class _BarrierPeer:
    def __init__(self, rank: int, sock: socket.socket) -> None:
        self.rank = rank
        self._socket = sock
        sock.setblocking(True)
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def signal(self) -> None:
        self._socket.send(b"\0")

    def wait(self, timeout_s: float) -> None:
        sleep_at = time.monotonic() + _SPIN_S
        while not self._readable.poll(0):
            if time.monotonic() < sleep_at:
                os.sched_yield()
            elif not self._readable.poll(min(timeout_s * 1000, 2**31 - 1)):
                raise TimeoutError(f"no answer in {timeout_s:g} s")
        if not self._socket.recv(1):
            raise PeerError("it has gone")


def _connect_all(
    launch: RankLaunch, own_index: int, sockets: list[str], listener: socket.socket
) -> dict[int, PeerConnection]:
    """Each rank dials those before it, and then answers those after it."""
    deadline = time.monotonic() + launch.instance.timeouts.startup_timeout
    token = launch.network.token
    connections = {}
    for index in range(own_index):
        connections[index] = PeerConnection.dial(sockets[index], token, deadline)
        connections[index].send_value(own_index)
    while len(connections) < len(sockets) - 1:
        listener.settimeout(max(deadline - time.monotonic(), 0.001))
        connection = PeerConnection(listener.accept()[0], deadline)
        try:
            connection.challenge(token)
            connections[connection.read_value(int)] = connection
        except OSError:
            connection.close()
    return connections
