"""TLS on control and KV connections, seen from a relay in the middle.

Everything stays on loopback, and is made to count as beyond it.
`tests/runtime/discovery/test_encryption.py` has real links.
"""

import asyncio
import contextlib
import socket
import ssl
import subprocess
import sys
import time

import numpy as np
import pytest

from splitserve.config.network import Address, Network
from splitserve.errors import PeerError
from splitserve.protocol import handshake
from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.rank_messages import RankWarning
from splitserve.runtime.rpc.connection_pool import ConnectionPool
from splitserve.transport.base import PageRange
from splitserve.transport.memory import HostPool
from splitserve.transport.net import tls
from splitserve.transport.net.sockets import PeerConnection, Server, address_of, listen_tcp
from splitserve.transport.tcp import TcpTransport
from tests.runtime.discovery.relay import Relay, flipping
from tests.runtime.rpc.caller import response_to

TOKEN = "secret"
SHAPE = PoolShape(blocks=6, layers=2, heads=2, page_bytes=1 << 17)
WHOLE = PageRange.whole(SHAPE)
PROMPT = "the user's own words"
is_really_beyond_loopback = tls.is_beyond_loopback


@pytest.fixture(autouse=True)
def beyond_loopback(monkeypatch):
    monkeypatch.setattr(tls, "is_beyond_loopback", lambda _: True)


@pytest.fixture
def transparent(monkeypatch):
    """As if the relay were on the route, and had no address of its own."""
    monkeypatch.setattr(tls, "check_address", lambda *_: None)


@contextlib.contextmanager
def kv_ends(*, source_trusts=False, target_trusts=False, **relaying):
    theirs, ours = (HostPool(SHAPE, shareable=False) for _ in range(2))
    theirs.array[:] = np.random.default_rng(0).integers(1, 256, SHAPE.dims, np.uint8)
    source = TcpTransport(theirs, Network(token=TOKEN, trust_network=source_trusts))
    target = TcpTransport(ours, Network(token=TOKEN, trust_network=target_trusts))
    with (
        contextlib.closing(source),
        contextlib.closing(target),
        Relay(Address.parse(source.address), **relaying) as relay,
    ):
        yield (
            theirs.array,
            ours.array,
            relay,
            lambda: target.pull(str(relay.address), WHOLE, WHOLE, 30),
        )


@contextlib.asynccontextmanager
async def control_ends(*, trust_network=False, token=TOKEN, **relaying):
    """The caller has sent the prompt. Each queue has one end's messages and losses."""
    queues = asyncio.Queue(), asyncio.Queue()

    def connections(queue, token):
        def note(link, event):
            queue.put_nowait((link, event))

        return ConnectionPool(Network(token=token, trust_network=trust_network), note, note)

    caller, listener = connections(queues[0], token), connections(queues[1], TOKEN)
    try:
        with Relay(listener.listen(), **relaying) as relay:
            caller.send(relay.address, RankWarning(PROMPT))
            async with asyncio.timeout(60):
                yield caller, listener, *queues, relay
    finally:
        await caller.close()
        await listener.close()


@pytest.mark.parametrize("source_trusts", [False, True])
@pytest.mark.parametrize("target_trusts", [False, True])
def test_kv_is_hidden_unless_both_ends_trust_the_network(transparent, source_trusts, target_trusts):
    with kv_ends(source_trusts=source_trusts, target_trusts=target_trusts) as ends:
        theirs, ours, relay, pull = ends
        pull()
        pull()
    assert np.array_equal(ours, theirs)
    assert len(relay.streams) == 2
    assert (theirs.tobytes()[:32] in relay.recording) == (source_trusts and target_trusts)


@pytest.mark.parametrize("trust_network", [False, True])
async def test_control_messages_are_always_hidden(transparent, trust_network):
    async with control_ends(trust_network=trust_network) as (caller, listener, back, heard, relay):
        large = RankWarning(PROMPT * 200_000)
        caller.send(relay.address, large)
        link, first = await heard.get()
        assert [first, (await heard.get())[1]] == [RankWarning(PROMPT), large]
        listener.send(link, large)
        assert (await back.get())[1] == large
    assert PROMPT.encode() not in relay.recording


async def test_loopback_stays_plain(monkeypatch):
    monkeypatch.setattr(tls, "is_beyond_loopback", is_really_beyond_loopback)
    with kv_ends() as (theirs, _, relay, pull):
        pull()
    assert theirs.tobytes() in relay.recording
    async with control_ends() as (*_, heard, relay):
        await heard.get()
    assert PROMPT.encode() in relay.recording


def test_nothing_imports_cryptography_until_tls_is_needed():
    script = "import sys, splitserve.runtime.rank.main; sys.exit('cryptography' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_altered_kv_is_an_error_and_never_reaches_the_pool(transparent):
    alter = flipping(SHAPE.size_bytes // 2, from_caller=False)
    with kv_ends(alter=alter) as (theirs, ours, _, pull):
        with pytest.raises(PeerError, match="TLS failed"):
            pull()
        assert ours.any()
        assert ((ours == theirs) | (ours == 0)).all()


async def test_an_altered_message_is_not_delivered(transparent):
    async with control_ends(alter=flipping(50_000, from_caller=True)) as (
        caller,
        _,
        _,
        heard,
        relay,
    ):
        caller.send(relay.address, RankWarning("x" * 100_000))
        while (event := (await heard.get())[1]) == RankWarning(PROMPT):
            pass
        assert event.startswith("TLS failed")


CHOICES_OF_TLS = [(handshake.RESPONSE_BYTES - 33, True), (handshake.GREETING_BYTES, False)]


@pytest.mark.parametrize(("position", "from_caller"), CHOICES_OF_TLS)
def test_a_relay_cannot_turn_tls_off(transparent, position, from_caller):
    """The end that is lied to would be content with plain text."""
    alter = flipping(position, from_caller=from_caller)
    with kv_ends(source_trusts=from_caller, target_trusts=not from_caller, alter=alter) as ends:
        _, ours, _, pull = ends
        with pytest.raises(PeerError, match="cluster token"):
            pull()
        assert not ours.any()


async def test_a_relay_cannot_pass_one_member_off_as_another():
    with kv_ends() as (_, ours, _, pull), pytest.raises(PeerError, match="was diverted to"):
        pull()
    assert not ours.any()
    async with control_ends() as (_, _, back, heard, _):
        assert "was diverted to" in (await back.get())[1]
        assert (await heard.get())[1] == "the connection closed"


def without_the_token(*, is_caller):
    made = tls.context.__wrapped__("a guess", is_caller=is_caller)
    made.verify_mode = ssl.CERT_NONE
    return made


async def test_tls_itself_needs_the_token(monkeypatch, transparent):
    """As when a relay lets the token handshake through, and then takes one end's place."""
    genuine, served = tls.context, []

    def impostor_as(side):
        def context(token, *, is_caller):
            is_impostor = is_caller == (side == "caller")
            return (
                without_the_token(is_caller=is_caller)
                if is_impostor
                else genuine(token, is_caller=is_caller)
            )

        context.__wrapped__ = genuine.__wrapped__
        monkeypatch.setattr(tls, "context", context)

    listener = listen_tcp(Network(token=""))
    with contextlib.closing(Server(listener, TOKEN, served.append)):
        for side in ("caller", "listener"):
            impostor_as(side)
            with pytest.raises(ssl.SSLError, match=r"ALERT|CERTIFICATE_VERIFY_FAILED"):
                PeerConnection.dial(address_of(listener), TOKEN, time.monotonic() + 30)
            async with control_ends() as (_, _, back, heard, relay):
                assert isinstance((await back.get())[1], str)
                assert heard.empty()
            assert PROMPT.encode() not in relay.recording
    assert not served


async def test_plain_text_behind_the_handshake_is_not_taken_for_a_message(transparent):
    def alter(data, offset, is_from_caller):
        frame = b"\x09\0\0\0\x92\xa6Notice\xa0"
        return data + frame if is_from_caller and offset == 0 else data

    async with control_ends(alter=alter) as (_, _, back, heard, _):
        assert isinstance((await back.get())[1], str)
        assert heard.empty()


async def test_a_tls_handshake_that_stalls_ends_at_the_deadline(monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_S", 0.5)
    connections, listener = (
        ConnectionPool(Network(token=TOKEN), print, print),
        listen_tcp(Network(token="")),
    )

    def stall(address):
        with socket.create_connection(address, 30) as sock:
            greeting = sock.recv(handshake.GREETING_BYTES, socket.MSG_WAITALL)
            sock.sendall(response_to(greeting, TOKEN))
            assert sock.recv(handshake.VERDICT_BYTES)[0] == 1
            assert sock.recv(1) == b""

    with contextlib.closing(Server(listener, TOKEN, print)):
        for address in (connections.listen(), address_of(listener)):
            await asyncio.to_thread(stall, address)
    await connections.close()


async def test_another_token_and_another_release_are_named():
    async with control_ends(token="other") as (_, _, back, _, _):
        assert "set the same SPLITSERVE_CLUSTER_TOKEN" in (await back.get())[1]

    def as_before(data, *_):
        return data.replace(b"splitserve/2", b"splitserve/1")

    async with control_ends(alter=as_before) as (_, _, back, _, _):
        assert "another release of splitserve" in (await back.get())[1]
    with kv_ends(alter=as_before) as (*_, pull), pytest.raises(PeerError, match="another release"):
        pull()
