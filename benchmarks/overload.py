"""A server with --shed-late at ten times its capacity, and straight after; see docs/soak.md."""

import argparse
import asyncio
import resource
import secrets
import statistics
import time
from dataclasses import dataclass

import psutil
import uvloop

from benchmarks.deployed import plain_server
from benchmarks.probe import cpu_name
from benchmarks.targets import TargetCheck, conclude
from splitserve.bench.goodput import search_goodput
from splitserve.bench.load.http import Endpoint
from splitserve.bench.load.run import LoadRun
from splitserve.bench.load.target import Target, find_target
from splitserve.bench.report import TARGET_ATTAINMENT, RequestResult, score
from splitserve.bench.workloads.requests import Workload
from splitserve.bench.workloads.synthetic import synthetic
from splitserve.config.engine import EngineConfig
from splitserve.config.slo import SLOConfig
from splitserve.errors import PeerError
from testkit.checkpoints import SMOLLM
from testkit.server import Server

OVERLOAD = 10
KEPT_GOODPUT = 0.8
HEALTH_S = 1.0
RECOVERY_LOAD = 0.5  # of the capacity
OBJECTIVES = SLOConfig(EngineConfig.ttft_slo, EngineConfig.tpot_slo)

_REFUSED = "HTTP 429"
_HEALTH_EVERY_S = 0.1
_SEARCH_RUNS = 4


@dataclass(frozen=True)
class OverloadResult:
    """The results of an overload, and of the same light load before it and straight after."""

    seconds: float
    before: list[RequestResult]
    during: list[RequestResult]
    after: list[RequestResult]
    health_s: list[float]  # infinite for a probe that failed


def checks(result: OverloadResult, capacity: float) -> list[TargetCheck]:
    # Those that end after the overload are left out, or the queue would pass for throughput.
    on_time = [
        each
        for each in result.during
        if each.scale_needed(OBJECTIVES) <= 1
        and each.request.arrival_s + each.latency_s <= result.seconds
    ]
    goodput = len(on_time) / result.seconds
    errors = [each.error for each in result.during + result.after if each.error]
    others = [error for error in errors if not error.startswith(_REFUSED)]
    sizes = [
        statistics.fmean([each.request.prompt_tokens for each in part] or [0])
        for part in (on_time, result.during)
    ]
    # The first request arrives as the overload ends, so it is still a part of that.
    usual, recovered = (
        score(part[1:], OBJECTIVES, None).attainment for part in (result.before, result.after)
    )
    slowest_s = max(result.health_s)
    misses = "".join(
        f"; one of {each.request.prompt_tokens} tokens, {each.request.arrival_s:.1f} s after, "
        f"was {'refused' if each.error else 'late'}"
        for each in result.after
        if each.scale_needed(OBJECTIVES) > 1
    )
    return [
        TargetCheck(
            "refusals",
            f"{len(errors) - len(others):,} of {len(result.during + result.after):,} got 429, and "
            f"{len(others)} another error{f' ({others[0]})' if others else ''}",
            "429 alone",
            bool(errors) and not others,
        ),
        TargetCheck(
            "goodput",
            f"{goodput:.2f} requests/s on time, {goodput / capacity:.0%} of the capacity; their "
            f"prompts average {sizes[0]:.0f} tokens, of {sizes[1]:.0f} offered",
            f"{KEPT_GOODPUT:.0%}",
            goodput >= KEPT_GOODPUT * capacity,
        ),
        TargetCheck(
            "/health",
            f"the slowest of {len(result.health_s)} took {slowest_s:.3f} s",
            f"{HEALTH_S:g} s",
            slowest_s < HEALTH_S,
        ),
        TargetCheck(
            "recovery",
            f"{recovered:.0%} of the next {len(result.after) - 1} requests were on time{misses}",
            f"{TARGET_ATTAINMENT:.0%}, or the {usual:.0%} that they had before the overload",
            recovered >= min(TARGET_ATTAINMENT, usual),
        ),
    ]


def find_capacity(server: Server, start_rate: float, seconds: float) -> float:
    target = uvloop.run(find_target(Endpoint.parse(server.url)))

    def trial(rate: float):
        run = LoadRun(target, _chat(rate, seconds), OBJECTIVES, secrets.randbits(32))
        uvloop.run(run.send_all())
        report = run.report()
        print(f"{report.attainment:.0%} on time at {rate:.2f} requests/s", flush=True)
        return report

    found = search_goodput(trial, start_rate, tolerance=0.1, max_runs=_SEARCH_RUNS)
    if found.bound:
        raise SystemExit("the search did not close in; give a nearer --start-rate, or --capacity")
    return found.rate


async def run_overload(target: Target, capacity: float, seconds: float) -> OverloadResult:
    seed = secrets.randbits(32)
    during = LoadRun(target, _chat(OVERLOAD * capacity, seconds), OBJECTIVES, seed)
    light = _chat(RECOVERY_LOAD * capacity, seconds / 3)
    before, after = (LoadRun(target, light, OBJECTIVES, seed + n) for n in (1, 2))
    await before.send_all()
    health_s: list[float] = []
    prober = asyncio.create_task(_probe_health(target.endpoint, health_s))
    async with asyncio.TaskGroup() as group:
        group.create_task(during.send_all())
        await asyncio.sleep(seconds)
        await after.send_all()
    prober.cancel()
    for warning in during.report().warnings:
        print(f"warning: {warning}")
    return OverloadResult(seconds, before.results, during.results, after.results, health_s)


async def _probe_health(endpoint: Endpoint, seconds: list[float]) -> None:
    while True:
        began = time.monotonic()
        seconds.append(float("inf"))  # until it has been answered
        try:
            connection = await endpoint.connect(10 * HEALTH_S)
            await connection.send(endpoint.request("/health"))
            seconds[-1] = time.monotonic() - began
        except PeerError:
            pass
        except asyncio.CancelledError:
            seconds[-1] = time.monotonic() - began
            raise
        await asyncio.sleep(_HEALTH_EVERY_S)


def _chat(rate: float, seconds: float) -> Workload:
    return synthetic("chat", max(2, round(rate * seconds) + 1)).at_rate(rate)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--mode", choices=("auto", "split", "colocated"), default="auto")
    parser.add_argument("--capacity", type=float, help="requests/s; by default it is searched for")
    parser.add_argument("--start-rate", type=float, default=7, help="of that search")
    parser.add_argument("--seconds", type=float, default=40, help="of overload; a trial has half")
    parser.add_argument("--prompt-format", choices=("ids", "text", "chat"), default="chat")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    flags = ("--mode", args.mode, "--dtype", "bfloat16")
    print(f"{cpu_name()}: {args.model}, {args.mode}, the chat workload", flush=True)
    if (capacity := args.capacity) is None:
        with plain_server(args.model, *flags) as server:
            capacity = find_capacity(server, args.start_rate, args.seconds / 2)
    print(f"capacity: {capacity:.2f} requests/s; offering {OVERLOAD * capacity:.1f}", flush=True)
    with plain_server(args.model, *flags, "--shed-late") as server:
        endpoint, front_end = Endpoint.parse(server.url), psutil.Process(server.process.pid)
        target = uvloop.run(find_target(endpoint, prompt_format=args.prompt_format))
        before_s = sum(front_end.cpu_times()[:2])
        result = uvloop.run(run_overload(target, capacity, args.seconds))
        spent_s = sum(front_end.cpu_times()[:2]) - before_s
    each_ms = 1e3 * spent_s / len(result.before + result.during + result.after)
    print(f"the front end's processor time, streaming included: {each_ms:.2f} ms a request")
    conclude(checks(result, capacity))


if __name__ == "__main__":
    main()
