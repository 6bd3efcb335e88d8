"""A hand-off in a real split deployment, as its front end sees it, so its messages count too."""

import asyncio
import statistics

import numpy as np

from benchmarks.cases import BLOCK_SIZE
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.deployment import hand_off, split_deployment
from benchmarks.gpu.results import Figure
from splitserve.protocol.request import Request

_TARGET = 2  # percent of TTFT


def run(bench: Bench) -> None:
    asyncio.run(_run(bench))


async def _run(bench: Bench) -> None:
    tokens, random, seconds, shares = bench.scaled(4096), np.random.default_rng(0), [], []
    limits = {"kv_cache_tokens": 2 * tokens + BLOCK_SIZE, "max_num_seqs": 2}
    async with split_deployment(bench, bench.source, **limits) as deployment:
        for _ in range(1 + bench.scaled(7)):
            prompt = random.integers(bench.source.spec.vocab_size, size=tokens).tolist()
            _, times = await hand_off(deployment, Request(prompt=prompt, max_tokens=2))
            seconds.append(times.transfer_ended - times.transfer_began)
            shares.append(100 * seconds[-1] / (times.first_token - times.submitted))
        # The first opened the connection.
        share, took_s = statistics.median(shares[1:]), statistics.median(seconds[1:])
        note = f"{1e3 * took_s:.2f} ms over {deployment.status().handoffs.transport}"
        bench.record(Figure(f"{tokens} tokens", share, "% of TTFT", at_most=_TARGET, note=note))
