"""How long a stream pauses when its decode instance is killed or frozen, on default settings.

Also how long a killed rank takes to be ready again.
"""

import argparse
import asyncio
import itertools
import os
import signal
import time

from benchmarks.deployed import between, deployed, fresh_prompt, run
from benchmarks.probe import Spread, cpu_name
from splitserve.errors import SplitserveError
from splitserve.protocol.request import Request, Token
from splitserve.runtime.deployment import Deployment

PROMPT_TOKENS, FAULT_AT_TOKEN, OUTPUT_TOKENS = 256, 32, 48
_DEADLINE_S = 120
_BACKOFF_RESET_S = 10.5  # an instance that fails sooner than this is replaced after a longer pause


async def longest_gap_s(deployment: Deployment, fault: signal.Signals) -> float:
    events: asyncio.Queue[Token | SplitserveError] = asyncio.Queue()
    request = Request(prompt=fresh_prompt(PROMPT_TOKENS), max_tokens=OUTPUT_TOKENS)
    deployment.submit(request, events.put_nowait)
    times = []
    for index in range(OUTPUT_TOKENS):
        event = await events.get()
        if not isinstance(event, Token):
            raise event
        times.append(time.monotonic())
        if index == FAULT_AT_TOKEN:
            [victim] = [each for each in deployment.status().instances if each.role == "decode"]
            os.kill(victim.pids[0], fault)
    return max(b - a for a, b in itertools.pairwise(times))


async def until_ready(deployment: Deployment) -> None:
    while any(each.state != "ready" for each in deployment.status().instances):
        await asyncio.sleep(0.005)


async def replacement_s(deployment: Deployment) -> float:
    await until_ready(deployment)
    await asyncio.sleep(_BACKOFF_RESET_S)
    victim, began = deployment.status().instances[-1], time.monotonic()
    os.kill(victim.pids[0], signal.SIGKILL)
    while deployment.status().instances[-1].restarts == victim.restarts:
        await asyncio.sleep(0.005)
    await until_ready(deployment)
    return time.monotonic() - began


async def measure(model: str, rounds: int) -> None:
    print(f"{model}, one prefill and one decode instance, on {cpu_name()}; medians (quartiles)")
    # With no prefix cache, the instance that takes over recomputes the whole context.
    async with deployed(model, mode="split", enable_prefix_caching=False) as deployment:
        async with asyncio.timeout(_DEADLINE_S * rounds):
            replacements = [await replacement_s(deployment) for _ in range(rounds)]
        print(f"a killed rank is ready again after {Spread.of(replacements):.2f} s")
        for name, fault in (("kill", signal.SIGKILL), ("freeze", signal.SIGSTOP)):
            pauses, recomputes = [], []
            for _ in range(rounds):
                async with asyncio.timeout(_DEADLINE_S):
                    await until_ready(deployment)
                    alone = await run(deployment, PROMPT_TOKENS + FAULT_AT_TOKEN, 1)
                    recomputes.append(between(alone.submitted, alone.ended))
                    pauses.append(await longest_gap_s(deployment, fault))
            beyond = [
                pause - recompute for pause, recompute in zip(pauses, recomputes, strict=True)
            ]
            print(
                f"{name}: paused {Spread.of(pauses):.2f} s, which is {Spread.of(beyond):.2f} s "
                f"more than computing its {PROMPT_TOKENS + FAULT_AT_TOKEN} tokens"
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    asyncio.run(measure(args.model, args.rounds))


if __name__ == "__main__":
    main()
