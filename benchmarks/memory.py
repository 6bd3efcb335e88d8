"""What the default server's second instance costs in memory, after both have served requests.

Memory is the sum of PSS over a server's processes, which counts a shared page once.
"""

import argparse
import asyncio

import psutil

from benchmarks.serving import stream
from tests.support.server import Server

TARGET_MIB = 130
STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 128, 32


def memory_mib(model: str, rounds: int, *flags: str) -> list[float]:
    """Of the front end, and then of each rank."""

    async def serve_some() -> None:
        for _ in range(rounds):
            await asyncio.gather(
                *(stream(server.url, model, PROMPT_TOKENS, OUTPUT_TOKENS) for _ in range(STREAMS))
            )

    with Server(model, *flags) as server:
        asyncio.run(serve_some())
        server.wait_for_counters()
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        return [each.memory_full_info().pss / 2**20 for each in processes]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=2, help=f"of {STREAMS} requests at once")
    args = parser.parse_args()
    totals = []
    for name, flags in (("--instances 1", ("--instances", "1")), ("no flags", ())):
        parts = memory_mib(args.model, args.rounds, *flags)
        totals.append(sum(parts))
        print(f"{name}: {sum(parts):.0f} MiB ({' + '.join(f'{part:.0f}' for part in parts)})")
    print(f"the difference: {totals[1] - totals[0]:.0f} MiB; the target is at most {TARGET_MIB}")


if __name__ == "__main__":
    main()
