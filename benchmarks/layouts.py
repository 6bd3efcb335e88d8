"""What tensor and pipeline parallelism cost and gain on two cores. The layouts are interleaved."""

import argparse
import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

from benchmarks.deployed import between, deployed, run
from benchmarks.probe import Spread, cpu_name
from splitserve.runtime.deployment import Deployment

Measure = Callable[[Deployment], Awaitable[float]]

LAYOUTS: dict[str, dict[str, Any]] = {
    "two threads": {},
    "one thread": {"threads": 1},
    "TP 2": {"tensor_parallel_size": 2},
    "PP 2": {"pipeline_parallel_size": 2},
}


async def prefill(deployment: Deployment) -> float:
    timeline = await run(deployment, 256, 1)
    return 256 / between(timeline.submitted, timeline.ended)


async def decode(deployment: Deployment) -> float:
    timeline = await run(deployment, 64, 33)
    return 32 / between(timeline.first_token, timeline.ended)


async def prefill_queue(deployment: Deployment) -> float:
    began = time.monotonic()
    await asyncio.gather(*(run(deployment, 256, 1) for _ in range(10)))
    return 2560 / (time.monotonic() - began)


# The last column is repeats in a round. Short measurements are noisier, so they get more.
COMPARISONS: list[tuple[str, Measure, str, str, int]] = [
    ("prefill, 256 tokens", prefill, "TP 2", "two threads", 4),
    ("decode, one sequence", decode, "TP 2", "two threads", 4),
    ("prefill, 10 prompts of 256", prefill_queue, "PP 2", "one thread", 1),
]


def rank_megabytes(deployment: Deployment) -> str:
    pids = deployment.status().instances[0].pids
    return " + ".join(f"{psutil.Process(pid).memory_info().rss / 1e6:.0f}" for pid in pids)


async def compare(model: str, rounds: int) -> None:
    print(f"{model} in bfloat16, colocated, on two cores of {cpu_name()}")
    async with contextlib.AsyncExitStack() as stack:
        running = {}
        for name, options in LAYOUTS.items():
            deployment = deployed(model, mode="colocated", dtype="bfloat16", **options)
            running[name] = await stack.enter_async_context(deployment)
            await run(running[name], 16, 4)
            print(f"{name}: resident MB of each rank, {rank_megabytes(running[name])}")
        for title, measure, ours, baseline, repeats in COMPARISONS:
            pairs = [
                (await measure(running[ours]), await measure(running[baseline]))
                for _ in range(rounds * repeats)
            ]
            rates = [Spread.of(samples).median for samples in zip(*pairs, strict=True)]
            print(
                f"{title}: {ours} {rates[0]:.1f} tokens/s, {baseline} {rates[1]:.1f}, "
                f"ratio {Spread.of([a / b for a, b in pairs]):.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layouts", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    asyncio.run(compare(args.model, args.rounds))


if __name__ == "__main__":
    main()
