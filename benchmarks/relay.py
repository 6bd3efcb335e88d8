"""Tokens a second that one `splitserve router` streams over HTTP, pinned to one core.

Simulated instances and the clients share the other core.
"""

import argparse
import asyncio
import os
import secrets

import psutil
import uvloop

from benchmarks.client import time_streams
from benchmarks.probe import Spread, cpu_name
from benchmarks.simulated import SimulatedInstance
from splitserve.config.network import TOKEN_VARIABLE
from splitserve.models.loader.source import find_model
from splitserve.models.loader.version import weights_version
from splitserve.protocol.membership import Announcement, seal
from splitserve.runtime.discovery.base import JoinUrl
from splitserve.runtime.discovery.http import post_notice
from testkit.server import COMMAND, Program

INSTANCES, STREAMS, OUTPUT_TOKENS = 4, 512, 256
STEP_S = 0.01


async def measure(url: str, router: psutil.Process, model: str, token: str, rounds: int) -> None:
    source = find_model(model)
    digest, version = source.digest, weights_version(source)
    instances = [SimulatedInstance(token, digest, version, STEP_S) for _ in range(INSTANCES)]
    for instance in instances:
        notice = seal(token, Announcement(instance.info.id, instance.info))
        await post_notice(JoinUrl.parse(url), notice)
    await asyncio.sleep(1)
    rates, costs = [], []
    for _ in range(rounds):
        cpu_before_s = sum(router.cpu_times()[:2])
        rates.append(STREAMS * OUTPUT_TOKENS / await time_streams(url, STREAMS, 32, OUTPUT_TOKENS))
        costs.append(1e6 * (sum(router.cpu_times()[:2]) - cpu_before_s) / (STREAMS * OUTPUT_TOKENS))
    print(
        f"{STREAMS} streams on {cpu_name()}: {Spread.of(rates):,.0f} tokens/s, at "
        f"{Spread.of(costs):.1f} microseconds of the router's CPU each"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.relay", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    theirs, ours = sorted(os.sched_getaffinity(0))[:2]
    token = secrets.token_hex(16)
    os.sched_setaffinity(0, [theirs])
    command = (*COMMAND, "router", args.model, "--port", "0")
    with Program(*command, env={TOKEN_VARIABLE: token}) as router:
        os.sched_setaffinity(0, [ours])
        url = router.wait_for_log(r"ready in .* at (http://\S+)")[1]
        process = psutil.Process(router.process.pid)
        uvloop.run(measure(url, process, args.model, token, args.rounds))


if __name__ == "__main__":
    main()
