"""What the default server's second instance costs in memory, after it has served requests.

Memory is the sum of PSS over a server's processes, which counts a shared page once. Under a
light load `auto` may leave one instance idle, so `--mode split` shows the cost when both work.
"""

import argparse
import asyncio

import psutil

from benchmarks.client import time_streams
from testkit.server import Server

TARGET_MIB = 130
STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 128, 32


def memory_mib(model: str, rounds: int, *flags: str) -> list[float]:
    """Of the front end, and then of each rank."""
    with Server(model, *flags) as server:
        for _ in range(rounds):
            asyncio.run(time_streams(server.url, STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS))
        server.wait_for_counters()
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        return [each.memory_full_info().pss / 2**20 for each in processes]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=2, help=f"of {STREAMS} requests at once")
    args = parser.parse_args()
    alone = sum(memory_mib(args.model, args.rounds, "--instances", "1"))
    print(f"--instances 1: {alone:.0f} MiB; the default's target is at most {TARGET_MIB} more")
    for flags in ((), ("--mode", "split")):
        total = sum(memory_mib(args.model, args.rounds, *flags))
        print(f"{' '.join(flags) or 'no flags'}: {total:.0f} MiB, {total - alone:.0f} more")


if __name__ == "__main__":
    main()
