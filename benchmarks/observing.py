"""What watching costs: throughput with and without a scrape and a dashboard's poll each second.

Rounds alternate on one server, in the order A B B A, so that drift falls on both alike. Requests
are counted in both, since that can't be turned off.
"""

import argparse
import asyncio
import time
from urllib.parse import urlsplit

import psutil
import uvloop

from benchmarks.probe import Spread, cpu_name
from benchmarks.serving import stream
from tests.support.checkpoints import SMOLLM
from tests.support.server import Server

STREAMS, PROMPT_TOKENS = 16, 64
WATCHED = ("/metrics", "/dashboard.json")


async def fetch(root: str, path: str) -> None:
    url = urlsplit(root)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    writer.write(f"GET {path} HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n\r\n".encode())
    reply = await asyncio.wait_for(reader.read(), 60)
    writer.close()
    assert reply.startswith(b"HTTP/1.1 200"), reply[:500]


async def watch(root: str) -> None:
    while True:
        await asyncio.gather(asyncio.sleep(1), *(fetch(root, path) for path in WATCHED))


async def tokens_per_s(server: Server, output_tokens: int, *, watched: bool) -> float:
    async with asyncio.TaskGroup() as group:
        watcher = group.create_task(watch(server.url)) if watched else None
        began = time.monotonic()
        await asyncio.gather(
            *(
                stream(server.url, server.model, PROMPT_TOKENS, output_tokens)
                for _ in range(STREAMS)
            )
        )
        seconds = time.monotonic() - began
        if watcher:
            watcher.cancel()
    return STREAMS * output_tokens / seconds


async def front_end_ms(server: Server, path: str, count: int = 200) -> float:
    """The front end's processor time for one fetch, which a noisy machine blurs far less."""
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    for _ in range(count):
        await fetch(server.url, path)
    return (sum(process.cpu_times()[:2]) - before) / count * 1e3


async def measure(server: Server, output_tokens: int, seconds: float) -> None:
    await tokens_per_s(server, output_tokens, watched=True)
    rates: dict[bool, list[float]] = {False: [], True: []}
    deadline = time.monotonic() + seconds
    while not rates[True] or time.monotonic() < deadline:
        for watched in (False, True, True, False):
            rates[watched].append(await tokens_per_s(server, output_tokens, watched=watched))
    costs = [1 - on / off for off, on in zip(rates[False], rates[True], strict=True)]
    print(f"unwatched: {Spread.of(rates[False]):.0f} tokens/s")
    print(f"watched:   {Spread.of(rates[True]):.0f} tokens/s")
    print(f"cost, over {len(costs)} pairs: {Spread.of(costs):.1%}; the aim is under 2%")
    for path in WATCHED:
        print(f"{path}: {await front_end_ms(server, path):.2f} ms of the front end's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=50)
    arguments = parser.parse_args()
    print(f"{cpu_name()}: {arguments.model}, split, {STREAMS} streams")
    with Server(arguments.model, "--mode", "split", "--dtype", "bfloat16") as server:
        uvloop.run(measure(server, arguments.output_tokens, arguments.seconds))


if __name__ == "__main__":
    main()
