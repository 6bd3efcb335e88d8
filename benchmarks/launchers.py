"""Time per token with the Ray launcher against the local one. The launchers take turns.

Each turn has a deployment of its own, so Ray's background processes weigh on Ray's turns alone.
It all runs in a network namespace with no route out, since Ray probes outside addresses.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.deployed import between, deployed, run
from benchmarks.probe import Spread, cpu_name
from splitserve.models.loader.source import find_model
from tests.support.netns import Namespace, quiet_ray_environment, why_no_namespaces

_PROMPT_TOKENS = 128
_GAPS = 64
_REQUESTS = 5


async def ms_per_token(folder: str, launcher: str) -> float:
    async with deployed(folder, mode="split", launcher=launcher, dtype="bfloat16") as deployment:
        await run(deployment, _PROMPT_TOKENS, _GAPS + 1)
        timelines = [await run(deployment, _PROMPT_TOKENS, _GAPS + 1) for _ in range(_REQUESTS)]
    return statistics.median(between(t.first_token, t.ended) for t in timelines) * 1000 / _GAPS


async def compare(folder: str, rounds: int) -> None:
    samples: dict[str, list[float]] = {"local": [], "ray": []}
    for turn in range(rounds):
        for launcher in sorted(samples, reverse=turn % 2 == 1):
            samples[launcher].append(await ms_per_token(folder, launcher))
    for launcher, times in samples.items():
        print(f"{launcher}: {Spread.of(times):.2f} ms a token")
    ratios = [ray / local for ray, local in zip(samples["ray"], samples["local"], strict=True)]
    print(f"ray / local: {Spread.of(ratios):.3f}; the target is at most 1.05")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launchers", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.in_namespace:
        asyncio.run(compare(args.model, args.rounds))
        return 0
    if reason := why_no_namespaces():
        parser.error(reason)
    folder = find_model(args.model).folder  # while there is a network
    print(f"{args.model} in bfloat16, split, one sequence, on {cpu_name()}")
    print(f"medians and quartiles of {args.rounds} rounds", flush=True)
    words = ("-m", "benchmarks.launchers", f"--model={folder}", f"--rounds={args.rounds}")
    with tempfile.TemporaryDirectory(dir="/tmp") as home, Namespace() as namespace:
        command = namespace.command(sys.executable, *words, "--in-namespace")
        return subprocess.call(command, env=os.environ | quiet_ray_environment(home))


if __name__ == "__main__":
    sys.exit(main())
