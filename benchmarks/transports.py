"""Each transport against its limit, and the wait for KV on a slow link.

    python -m benchmarks.transports [--rounds N] [--only shm tcp tls mooncake nixl overlap]

It moves the scattered blocks of a 2,048-token prompt, at Llama-3.1-8B's KV shape, from another
process. It runs in a network namespace of its own, since the libraries listen on every interface
and the slow link is a real queue on that namespace's loopback. `tls` is the `tcp` transport at an
address that is not a loopback one, and its limit is the same plain socket stream.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import random
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.deployed import between, deployed, run
from splitserve.bench.local_target import local_target
from splitserve.config.network import Network
from splitserve.errors import ConfigError
from splitserve.models.loader.source import find_model
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange
from splitserve.transport.memory import HostPool
from splitserve.transport.transfer_engines.requirements import check_library
from splitserve.worker.kv.handshake import pattern
from splitserve.worker.kv.transport_bench import (
    TIMEOUT_S,
    BenchEndpoint,
    remote_pool,
)

PARTS = ("shm", "tcp", "tls", "mooncake", "nixl", "overlap")
PROMPT_TOKENS = 2048
BLOCKS = PROMPT_TOKENS // 16
POOL = PoolShape(blocks=2 * BLOCKS, layers=32, heads=8, page_bytes=2 * 16 * 128 * 2)
SHARD = PoolShape(blocks=2 * BLOCKS, layers=16, heads=2, page_bytes=POOL.page_bytes)
SIZE_BYTES = BLOCKS * POOL.block_bytes
OVERLAP_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OUTER_HOST = "10.0.0.1"
_ISOLATED = "SPLITSERVE_BENCH_ISOLATED"

Move = Callable[[], None]


@contextlib.contextmanager
def memory_copy(pool: HostPool) -> Iterator[Move]:
    source = np.ones((BLOCKS, *POOL.dims[1:]), np.uint8)
    yield lambda: np.copyto(pool.array[:BLOCKS], source)


def _stream_on_request(address: tuple[str, int]) -> None:
    data = np.ones(SIZE_BYTES, np.uint8).data
    with socket.create_connection(address) as sock:
        while sock.recv(1):
            sock.sendall(data)


@contextlib.contextmanager
def socket_stream(pool: HostPool) -> Iterator[Move]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        spawn = multiprocessing.get_context("spawn")
        sender = spawn.Process(target=_stream_on_request, args=[listener.getsockname()])
        sender.start()
        sock, _ = listener.accept()

    def move() -> None:
        sock.sendall(b"\0")
        rest = pool.array[:BLOCKS].data.cast("B")
        while rest:
            count = sock.recv_into(rest)
            assert count, "the sender has gone"
            rest = rest[count:]

    with sock:
        yield move
    sender.join()


def measure(name: str, rounds: int) -> list[float]:
    """Median GB/s: the limit, TP 1 to TP 1, and TP 4 x PP 2 to TP 1."""
    kind, host = ("tcp", _OUTER_HOST) if name == "tls" else (name, "127.0.0.1")
    end = BenchEndpoint(kind, "cpu", Network(token=secrets.token_hex(32), host=host))
    theirs, ours = (random.sample(range(POOL.blocks), BLOCKS) for _ in range(2))
    rectangles = [
        ((layer, layer + SHARD.layers), (head, head + SHARD.heads))
        for layer in range(0, POOL.layers, SHARD.layers)
        for head in range(0, POOL.heads, SHARD.heads)
    ]
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(local_target(end))
        whole = stack.enter_context(remote_pool(end, target, POOL))
        shards = [stack.enter_context(remote_pool(end, target, SHARD)) for _ in rectangles]
        pool, transport = stack.enter_context(end.open(POOL))
        assert isinstance(pool, HostPool)

        def one_piece() -> None:
            first = PageRange.whole(POOL, list(range(BLOCKS)))
            transport.pull(whole, first, first, TIMEOUT_S)

        def scattered() -> None:
            transport.pull(
                whole, PageRange.whole(POOL, theirs), PageRange.whole(POOL, ours), TIMEOUT_S
            )

        def resharded() -> None:
            for shard, rectangle in zip(shards, rectangles, strict=True):
                here = PageRange(ours, *rectangle)
                transport.pull(shard, PageRange.whole(SHARD, theirs), here, TIMEOUT_S)

        def check(parts: list[tuple[tuple[int, int], tuple[int, int]]], shape: PoolShape) -> None:
            for source, block in zip(theirs, ours, strict=True):
                expected = pattern(source, shape.block_bytes)
                for part in parts:
                    arrived = pool.array[block, *PageRange([], *part).rectangle]
                    assert arrived.tobytes() == expected, f"{name} moved the wrong bytes"

        plain = {"shm": memory_copy, "tcp": socket_stream}.get(kind)
        limit = stack.enter_context(plain(pool)) if plain else one_piece
        limit()
        scattered()
        check([((0, POOL.layers), (0, POOL.heads))], POOL)
        resharded()
        check(rectangles, SHARD)
        times = [[_timed(move) for move in (limit, scattered, resharded)] for _ in range(rounds)]
    return [SIZE_BYTES / statistics.median(each) / 1e9 for each in zip(*times, strict=True)]


def _timed(move: Move) -> float:
    began = time.perf_counter()
    move()
    return time.perf_counter() - began


async def overlap(model: str, rounds: int) -> None:
    """Without overlap, the wait would be that of the whole transfer alone."""
    options = {"transport": "tcp", "max_model_len": PROMPT_TOKENS + 16}
    async with deployed(model, mode="split", **options) as split:
        await run(split, 64, 2)
        timeline = await run(split, PROMPT_TOKENS, 2)
        await asyncio.sleep(0.6)  # for the counters to be polled
        size_bytes = split.status().handoffs.bytes * PROMPT_TOKENS // (PROMPT_TOKENS + 64)
        prefill_s = between(timeline.prefill_began, timeline.first_token)
        with _slow_link(size_bytes / (prefill_s / 2)), _whole_transfer(size_bytes) as whole:
            await run(split, PROMPT_TOKENS // 4, 2)  # shows the instances how slow the link is
            rows = []
            for _ in range(rounds):
                alone_s = _timed(whole)
                timeline = await run(split, PROMPT_TOKENS, 2)
                prefill_s = between(timeline.prefill_began, timeline.first_token)
                wait_s = between(timeline.first_token, timeline.transfer_ended)
                rows.append((prefill_s, alone_s, wait_s))
        assert not split.status().handoffs.failed
    prefill_s, alone_s, wait_s = map(statistics.median, zip(*rows, strict=True))
    print(
        "\n| prefill | the transfer alone | wait after the first token | share |\n|---|---|---|---|"
    )
    print(f"| {prefill_s:.2f} s | {alone_s:.2f} s | {wait_s:.2f} s | {wait_s / alone_s:.0%} |")


@contextlib.contextmanager
def _whole_transfer(size_bytes: int) -> Iterator[Move]:
    end = BenchEndpoint("tcp", "cpu", Network(token=secrets.token_hex(32)))
    shape = PoolShape(BLOCKS, 1, 1, size_bytes // BLOCKS)
    with (
        local_target(end) as target,
        remote_pool(end, target, shape) as address,
        end.open(shape) as (_, transport),
    ):
        yield lambda: transport.pull(
            address, PageRange.whole(shape), PageRange.whole(shape), TIMEOUT_S
        )


@contextlib.contextmanager
def _slow_link(bytes_per_s: float) -> Iterator[None]:
    queue = f"tbf rate {int(bytes_per_s)}bps burst 256k latency 20ms"
    subprocess.run(f"tc qdisc add dev lo root {queue}".split(), check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def _isolate(model: str | None) -> None:
    if os.environ.get(_ISOLATED) and [name for _, name in socket.if_nameindex()] == ["lo"]:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(["ip", "address", "add", f"{_OUTER_HOST}/32", "dev", "lo"], check=True)
        return
    if model:
        find_model(model)  # downloads it while there is a route
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", "--net", *user, sys.executable, "-m", "benchmarks.transports"]
    os.execvpe(
        "unshare", command + sys.argv[1:], os.environ | {_ISOLATED: "1", "HF_HUB_OFFLINE": "1"}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default=OVERLAP_MODEL, help="for the slow link")
    arguments = parser.parse_args()
    _isolate(arguments.model if "overlap" in arguments.only else None)
    print("| transport | limit | TP 1 to TP 1 | TP 4 x PP 2 to TP 1 |\n|---|---|---|---|")
    for name in (name for name in arguments.only if name != "overlap"):
        try:
            if name in ("mooncake", "nixl"):
                check_library(name, Network(token="").transfer_engine)
        except ConfigError as error:
            print(f"| `{name}` | {error} | | |")
            continue
        limit, *rates = measure(name, arguments.rounds)
        cells = " | ".join(f"{rate:.2f} GB/s, {rate / limit:.0%}" for rate in rates)
        print(f"| `{name}` | {limit:.2f} GB/s | {cells} |", flush=True)
    if "overlap" in arguments.only:
        asyncio.run(overlap(arguments.model, max(1, arguments.rounds // 3)))


if __name__ == "__main__":
    main()
