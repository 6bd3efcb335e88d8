"""What every transport must do."""

import contextlib
import os
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from splitserve.config.network import Address, Network
from splitserve.errors import PeerError
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange
from splitserve.transport.cuda_ipc import CudaIpcTransport
from splitserve.transport.memory import HostPool
from splitserve.transport.net.sockets import (
    PeerConnection,
    Server,
    address_of,
    listen_local,
    listen_tcp,
)
from splitserve.transport.shm import ShmTransport
from splitserve.transport.staged_shm import StagedShmTransport
from splitserve.transport.tcp import TcpTransport
from splitserve.worker.kv.transports import TRANSPORTS
from testkit.server import wait_until
from tests.support.devices import MARKS, visible_device_pool
from tests.support.isolation import ISOLATED

NETWORK = Network(token="secret")
SMALL = PoolShape(blocks=40, layers=4, heads=3, page_bytes=512)
WHOLE = ((0, 4), (0, 3))
OVER_TCP = (TcpTransport, TRANSPORTS["mooncake"], TRANSPORTS["nixl"])


@pytest.fixture(
    params=[
        pytest.param((ShmTransport, None), id="shm"),
        pytest.param((TcpTransport, None), id="tcp"),
        pytest.param((TRANSPORTS["mooncake"], None), id="mooncake", marks=ISOLATED),
        pytest.param((TRANSPORTS["nixl"], None), id="nixl", marks=ISOLATED),
        pytest.param((TRANSPORTS["nixl"], "interpreter"), id="nixl-interpreter", marks=ISOLATED),
        *(
            pytest.param((kind, device), id=f"{kind.__name__}-{device}", marks=mark)
            for kind in (CudaIpcTransport, StagedShmTransport, TcpTransport)
            for device, mark in MARKS.items()
        ),
    ]
)
def case(request):
    return request.param


@pytest.fixture
def kind(case):
    return case[0]


@pytest.fixture
def rank(case):
    """Makes a pool full of noise, and its transport."""
    kind, device = case
    noise = np.random.default_rng(0)
    with contextlib.ExitStack() as stack:

        def make(shape=SMALL, network=NETWORK):
            if device:
                pool, array = visible_device_pool(device, shape)
            else:
                pool = HostPool(shape, shareable=True)
                array = pool.array
            array[:] = noise.integers(0, 256, shape.dims, np.uint8)
            return array, stack.enter_context(contextlib.closing(kind(pool, network)))

        yield make


@contextlib.contextmanager
def impostor(kind, serve):
    """The address of a peer that knows the token, and then does as `serve` says."""
    if kind not in OVER_TCP:
        listener, address = listen_local()
    else:
        listener = listen_tcp(NETWORK)
        address = str(address_of(listener))
    with contextlib.closing(Server(listener, NETWORK.token, serve)):
        yield address


@pytest.mark.parametrize("page_bytes", [64, 4096, 65536])
def test_a_window_arrives_exactly_and_nothing_else_is_touched(rank, page_bytes):
    theirs, source = rank(PoolShape(24, 5, 4, page_bytes))
    ours, target = rank(PoolShape(30, 3, 4, page_bytes))
    draw = np.random.default_rng(1)

    def span(size, total):
        start = int(draw.integers(total - size + 1))
        return start, start + size

    for _ in range(12):
        count, layers, heads = draw.integers(1, [25, 4, 5]).tolist()
        there = PageRange(draw.permutation(24)[:count].tolist(), span(layers, 5), span(heads, 4))
        here = PageRange(draw.permutation(30)[:count].tolist(), span(layers, 3), span(heads, 4))
        expected = ours.copy()
        expected[here.blocks, *here.rectangle] = theirs[there.blocks, *there.rectangle]
        target.pull(source.address, there, here, 30)
        assert np.array_equal(ours, expected)


@pytest.mark.parametrize("heads", [(0, 2), (1, 2)])
def test_each_end_may_divide_its_blocks_as_another_cache_group_does(rank, heads):
    (theirs, source), (ours, target) = rank(), rank(PoolShape(9, 1, 1, 3072))
    there = PageRange([7, 2], (5, 8), heads, view=(12, 2, 256))
    here = PageRange([0, 8], (1, 4), heads, view=(4, 3, 256))
    expected = ours.copy().reshape(9, *here.view)
    pages = theirs.reshape(-1, *there.view)[there.blocks, *there.rectangle]
    expected[here.blocks, *here.rectangle] = pages
    target.pull(source.address, there, here, 30)
    assert ours.tobytes() == expected.tobytes()


def test_a_window_larger_than_any_buffer_on_its_way_arrives_whole(rank, monkeypatch):
    monkeypatch.setattr("splitserve.transport.staged_shm._BUFFER_BYTES", 10_000)
    (theirs, source), (ours, target) = rank(), rank()
    if staging := sys.modules.get("splitserve.worker.kv.device_memory"):
        monkeypatch.setattr(staging, "_STAGING_BYTES", 3 * SMALL.block_bytes)
    monkeypatch.setattr(
        "splitserve.transport.transfer_engines.base._STAGING_BYTES", 3 * SMALL.block_bytes
    )
    blocks = list(range(SMALL.blocks))
    target.pull(source.address, PageRange(blocks, *WHOLE), PageRange(blocks[::-1], *WHOLE), 30)
    assert np.array_equal(ours, theirs[::-1])


def test_a_later_pull_sees_what_the_source_has_since_written(rank):
    (theirs, source), (ours, target) = rank(), rank()
    for value in (1, 2):
        theirs[3] = value
        target.pull(source.address, PageRange([3], *WHOLE), PageRange([0], *WHOLE), 30)
        assert (ours[0] == value).all()


def test_pulls_from_many_threads_do_not_mix(rank):
    (theirs, source), (ours, target) = rank(), rank()

    def pull(block):
        target.pull(source.address, PageRange([block], *WHOLE), PageRange([39 - block], *WHOLE), 30)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(pull, range(40)))
    assert np.array_equal(ours, theirs[::-1])


@pytest.mark.parametrize(
    ("there", "complaint"),
    [
        (PageRange([40], *WHOLE), "outside"),
        (PageRange([-1], *WHOLE), "outside"),
        (PageRange([0], (1, 5), (0, 3)), "outside"),
        (PageRange([39], (4, 8), (0, 3), view=(8, 3, 512)), "outside"),
        (PageRange([0, 1], *WHOLE), "shaped"),
        (PageRange([0], (0, 3), (0, 3)), "shaped"),
    ],
)
def test_a_window_that_does_not_fit_is_refused_before_a_byte_is_written(rank, there, complaint):
    (theirs, source), (ours, target) = rank(), rank()
    before = ours.copy()
    with pytest.raises(PeerError, match=complaint):
        target.pull(source.address, there, PageRange([0], *WHOLE), 30)
    assert np.array_equal(ours, before)
    target.pull(source.address, PageRange([5], *WHOLE), PageRange([0], *WHOLE), 30)
    assert np.array_equal(ours[0], theirs[5])


def test_a_peer_with_another_token_reads_nothing(rank):
    (_, source), (ours, target) = rank(), rank(network=Network(token="other"))
    before = ours.copy()
    with pytest.raises(PeerError, match="SPLITSERVE_CLUSTER_TOKEN"):
        target.pull(source.address, PageRange([0], *WHOLE), PageRange([0], *WHOLE), 30)
    assert np.array_equal(ours, before)


def test_a_peer_that_has_gone_is_an_error(rank):
    (_, source), (_, target) = rank(), rank()
    window = PageRange([0], *WHOLE)
    target.pull(source.address, window, window, 30)
    source.close()

    def fails():
        try:
            target.pull(source.address, window, window, 30)
        except PeerError:
            return True

    wait_until(fails, "the peer to be missed")


def test_a_silent_peer_is_an_error_at_the_deadline(rank, kind):
    _, target = rank()
    done = threading.Event()
    with impostor(kind, lambda _: done.wait(60)) as address:
        with pytest.raises(PeerError, match="timed out"):
            target.pull(address, PageRange([0], *WHOLE), PageRange([0], *WHOLE), 0.2)
        done.set()


@pytest.mark.parametrize("reply", [b"", b"\xc1junk", b"\x93\x01\x02\x03"])
def test_a_peer_that_answers_nonsense_is_an_error(rank, kind, reply):
    _, target = rank()
    frame = struct.pack("<I", len(reply)) + reply
    with impostor(kind, lambda peer: peer.send(frame)) as address, pytest.raises(PeerError):
        target.pull(address, PageRange([0], *WHOLE), PageRange([0], *WHOLE), 30)


def test_junk_closes_only_its_own_connection(rank, kind):
    (theirs, source), (ours, target) = rank(), rank()
    address = Address.parse(source.address) if kind in OVER_TCP else source.address
    for junk in (struct.pack("<I", 2**32 - 1), struct.pack("<I", 64) + os.urandom(64)):
        connection = PeerConnection.dial(address, NETWORK.token, None)
        connection.socket.settimeout(30)
        with connection.socket as sock, contextlib.suppress(ConnectionError):
            sock.sendall(junk)
            while sock.recv(4096):
                pass
    target.pull(source.address, PageRange([1], *WHOLE), PageRange([1], *WHOLE), 30)
    assert np.array_equal(ours[1], theirs[1])


def test_a_transfer_cut_halfway_is_an_error():
    def half(peer):
        peer.read_value(PageRange)
        shape = PoolShape(1, SMALL.layers, SMALL.heads, SMALL.page_bytes)
        peer.send_value(shape)
        peer.send(bytes(shape.size_bytes // 2))

    target = TcpTransport(HostPool(SMALL, shareable=False), NETWORK)
    with (
        contextlib.closing(target),
        impostor(TcpTransport, half) as address,
        pytest.raises(PeerError, match=f"from {address}: the connection closed"),
    ):
        target.pull(address, PageRange([0], *WHOLE), PageRange([0], *WHOLE), 30)
