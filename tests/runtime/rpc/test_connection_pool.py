"""Control connections over real sockets."""

import asyncio
import contextlib
import random
import struct
import time

import pytest

from splitserve.config.network import Address, Network
from splitserve.errors import PeerError
from splitserve.protocol import handshake
from splitserve.protocol.rank_messages import RankWarning
from splitserve.runtime.rpc.channel import MAX_FRAME_BYTES
from splitserve.runtime.rpc.connection_pool import ConnectionPool
from splitserve.transport.net.sockets import PeerConnection, address_of, listen_tcp
from tests.runtime.rpc.caller import response_to


class End:
    def __init__(self, token="secret"):
        self._events = asyncio.Queue()
        self.connections = ConnectionPool(Network(token=token), self._record, self._record)
        self.address = self.connections.listen()

    def _record(self, link, event):
        self._events.put_nowait((link, event))

    async def next(self):
        return await asyncio.wait_for(self._events.get(), 30)


@pytest.fixture
async def end():
    made = []
    yield lambda *token: made.append(End(*token)) or made[-1]
    for each in made:
        await each.connections.close()


async def test_messages_arrive_whole_and_in_order_both_ways(end):
    caller, listener = end(), end()
    sent = [RankWarning("x" * size) for size in (0, 3_000_000, 1, 70_000)]
    for message in sent:
        caller.connections.send(listener.address, message)
    received = [await listener.next() for _ in sent]
    assert [message for _, message in received] == sent
    listener.connections.send(received[0][0], RankWarning("back"))
    assert await caller.next() == (listener.address, RankWarning("back"))


async def test_a_caller_with_another_token_is_told_so_and_is_not_heard(end):
    stranger, friend, listener = end("other"), end(), end()
    stranger.connections.send(listener.address, RankWarning("stranger"))
    assert "SPLITSERVE_CLUSTER_TOKEN" in (await stranger.next())[1]
    friend.connections.send(listener.address, RankWarning("friend"))
    assert (await listener.next())[1] == RankWarning("friend")


def test_a_response_cannot_be_replayed():
    greetings = []
    first, second = (
        handshake.as_listener("secret", greetings.append, wants_tls=False) for _ in "ab"
    )
    next(first), next(second)
    response = response_to(greetings[0], "secret")
    with pytest.raises(StopIteration):
        first.send(response)
    with pytest.raises(PeerError, match="does not know the cluster token"):
        second.send(response)


async def test_an_address_where_nobody_answers_is_named(end, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_S", 0.2)
    caller = end()
    with listen_tcp(Network(token="")) as mute:
        address = address_of(mute)
        caller.connections.send(address, RankWarning(""))
        assert await caller.next() == (address, "no handshake within 0.2 s")
    monkeypatch.undo()
    caller.connections.send(Address(*address), RankWarning(""))
    assert f"can't connect to {address}" in (await caller.next())[1]


async def test_a_bad_frame_closes_that_connection_only(end):
    friend, listener = end(), end()
    friend.connections.send(listener.address, RankWarning("before"))
    link, _ = await listener.next()
    draw = random.Random(0)
    bodies = [
        b"",
        b"\x92\xa6Notice\x01",
        b"\x91" * 50_000,
        *(draw.randbytes(40) for _ in range(20)),
    ]
    frames = [struct.pack("<I", len(body)) + body for body in bodies]
    for frame in [struct.pack("<I", MAX_FRAME_BYTES + 1), *frames]:
        dial = (PeerConnection.dial, listener.address, "secret", time.monotonic() + 30)
        with contextlib.closing(await asyncio.to_thread(*dial)) as connection:
            connection.send(frame)
            assert (await listener.next())[1].startswith("a frame")
    friend.connections.send(listener.address, RankWarning("after"))
    assert await listener.next() == (link, RankWarning("after"))
