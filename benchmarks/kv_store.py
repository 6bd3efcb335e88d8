"""The disk tier against none: goodput and TTFT on `agent`, its cost on `chat`, and a restart.

Two servers take turns, so that both meet the same machine. Each keeps its sessions from trial to
trial, since computing their histories takes longer than a trial does.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import uvloop

from benchmarks.deployed import fresh_prompt, plain_server
from benchmarks.peers.rows import at_once
from benchmarks.peers.sessions import Sessions, agent_workload
from benchmarks.peers.table import tail_ttft
from benchmarks.probe import cpu_name
from benchmarks.targets import TargetCheck, conclude
from splitserve.bench.goodput import Goodput, GoodputTrial, estimate_goodput
from splitserve.bench.report import BenchReport
from splitserve.bench.workloads.synthetic import synthetic
from splitserve.config.engine import EngineConfig
from splitserve.config.slo import SLOConfig
from testkit.checkpoints import SMOLLM
from testkit.server import Server, wait_until

GOODPUT_GAIN = 5.0
TTFT_SHARE = RESTART_SHARE = 0.1
CHAT_COST = 0.03
CONVERSATION_TOKENS = 4000

_PARTS = ("agent", "chat", "restart")
_FEWEST_TURNS = 10
_STEP = 1.6
_CHAT_CLIENTS = 4
_IDLE_POLL_S = 0.01


@dataclass
class Side:
    """One server, and its sessions."""

    name: str
    server: Server
    sessions: Sessions
    trials: list[GoodputTrial] = field(default_factory=list)

    def one_client(self, turns: int) -> BenchReport:
        uvloop.run(self.sessions.send_histories(self.server.url))
        report = uvloop.run(self.sessions.one_client(self.server.url, turns))
        print(f"{self.name}: {_describe(report)} with one client", flush=True)
        return report

    def trial(self, rate: float, seconds: float) -> None:
        report = uvloop.run(self.sessions.at_rate(self.server.url, rate, seconds, _FEWEST_TURNS))
        self.trials.append(GoodputTrial(rate, report))
        print(f"{self.name}: {_describe(report)} at {rate:.2f} requests/s", flush=True)

    def busy_s(self, lengths: list[tuple[int, int]]) -> float:
        """Until it is idle again, so that writes which it put off count too."""
        results = uvloop.run(at_once(self.server.url, lengths))
        ended, before_s = time.perf_counter(), -math.inf
        while (used_s := self._cpu_s()) - before_s > _IDLE_POLL_S / 4:
            before_s = used_s
            time.sleep(_IDLE_POLL_S)
        after_s = time.perf_counter() - ended - _IDLE_POLL_S  # the last poll found it idle
        return max(each.latency_s for each in results) + after_s

    def _cpu_s(self) -> float:
        """Of its ranks. psutil's times are in ticks, which are too coarse."""
        return sum(int(path.read_text().split()[0]) for path in self._thread_stats) / 1e9

    @cached_property
    def _thread_stats(self) -> list[Path]:
        pids = (pid for each in self.server.status()["instances"] for pid in each["pids"])
        return [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]

    @property
    def goodput(self) -> Goodput:
        return estimate_goodput(self.trials)

    @property
    def next_rate(self) -> float:
        low, high = self.goodput.passed_at, self.goodput.missed_at
        if low and high:
            return math.sqrt(low * high)
        return low * _STEP if low else (high or 0.0) / _STEP


def agent(none: Side, disk: Side, args: argparse.Namespace) -> Iterator[TargetCheck]:
    # One client, on the same turns. That fills the caches too, and shows where to begin the search.
    alone = [side.one_client(args.turns) for side in (none, disk)]
    without, with_tier = (report.ttft.p50 or math.nan for report in alone)
    figure = f"{1e3 * with_tier:,.0f} ms against {1e3 * without:,.0f}: {with_tier / without:.1%}"
    yield TargetCheck("median TTFT", figure, f"{TTFT_SHARE:.0%}", with_tier <= TTFT_SHARE * without)
    for number in range(args.trials):
        for side, report in zip((none, disk), alone, strict=True):
            rate = side.next_rate if number else 0.5 / report.latency.mean
            side.trial(rate, args.seconds)
    # Each bound is taken at its least flattering.
    without = (none.goodput.missed_at if none.goodput.bound == "upper" else none.goodput.rate) or 0
    gain = disk.goodput.rate / without
    figure = f"{_rate(disk.goodput)} against {_rate(none.goodput)}: {gain:.1f} times"
    is_met = gain >= GOODPUT_GAIN and none.goodput.bound != "lower"
    yield TargetCheck("goodput", figure, f"{GOODPUT_GAIN:g} times", is_met)


def chat(none: Side, disk: Side, args: argparse.Namespace) -> TargetCheck:
    """The time for the same few requests, in many short rounds. Each has a pair in either order."""
    costs, end = [], time.monotonic() + args.chat_seconds
    while len(costs) < 2 or time.monotonic() < end:
        workload = synthetic("chat", _CHAT_CLIENTS, seed=len(costs)).scaled(args.scale, args.scale)
        lengths = [(each.prompt_tokens, each.output_tokens) for each in workload.requests]
        first, second, third, last = (side.busy_s(lengths) for side in (none, disk, disk, none))
        costs.append((second + third) / (first + last) - 1)
    low, median, high = median_interval(costs)
    figure = f"{median:.1%} (95% interval {low:.1%} to {high:.1%}) in {2 * len(costs)} pairs"
    return TargetCheck("cost on chat", figure, f"under {CHAT_COST:.0%}", median < CHAT_COST)


def median_interval(samples: list[float]) -> tuple[float, float, float]:
    """From order statistics, which one disturbed round can't widen."""
    ordered = sorted(samples)
    outside = max(0, math.floor((len(ordered) - 1 - 1.96 * math.sqrt(len(ordered))) / 2))
    return ordered[outside], statistics.median(ordered), ordered[-1 - outside]


def restart(flags: list[object], folder: str, args: argparse.Namespace) -> TargetCheck:
    prompts = [fresh_prompt(round(CONVERSATION_TOKENS * args.scale)) for _ in range(2)]
    with plain_server(args.model, *flags) as server:
        computed_s = [_first_token_s(server, prompt) for prompt in prompts]
        wait_until(lambda: _written_bytes(server) == _written_bytes(server), "the writes to end")
    loaded_s = []
    for prompt in prompts:
        _drop_cached_pages(folder)
        with plain_server(args.model, *flags) as server:
            loaded_s.append(_first_token_s(server, prompt))
    computed, loaded = min(computed_s), max(loaded_s)
    figure = f"{1e3 * loaded:,.0f} ms against {1e3 * computed:,.0f}: {loaded / computed:.1%}"
    is_met = loaded <= RESTART_SHARE * computed
    return TargetCheck("first token after a restart", figure, f"{RESTART_SHARE:.0%}", is_met)


def _first_token_s(server: Server, prompt: list[int]) -> float:
    server.status()  # connects
    began = time.monotonic()
    server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}).raise_for_status()
    return time.monotonic() - began


def _written_bytes(server: Server) -> int:
    server.wait_for_counters()
    return int(server.status()["kv_store"]["disk"]["written_bytes"])


def _drop_cached_pages(folder: str) -> None:
    """So that the reads come from the disk, as after a reboot."""
    os.sync()
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _describe(report: BenchReport) -> str:
    reused = (report.cached_tokens or 0) / report.prompt_tokens
    ttft_ms = 1e3 * (report.ttft.p50 or 0)
    return f"{report.attainment:.0%} on time, median TTFT {ttft_ms:,.0f} ms, {reused:.0%} reused"


def _rate(found: Goodput) -> str:
    if found.bound == "upper":
        return f"under {found.missed_at:.2f} requests/s"
    tail = f"p99 and worst TTFT {tail_ttft(found.trials)} s"
    return f"{'at least ' * (found.bound == 'lower')}{found.rate:.2f} requests/s ({tail})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kv_store", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--only", choices=_PARTS, nargs="+", default=_PARTS)
    parser.add_argument("--mode", choices=("auto", "split", "colocated"), default="colocated")
    parser.add_argument("--pool-tokens", type=int, default=8192, help="before --scale")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every length")
    parser.add_argument("--turns", type=int, default=60, help="for the median TTFT")
    parser.add_argument("--trials", type=int, default=6, help="of each server's goodput")
    parser.add_argument("--seconds", type=float, default=90, help="of a trial's arrivals")
    parser.add_argument("--chat-seconds", type=float, default=180, help="of pairs of runs on chat")
    parser.add_argument("--ttft-slo", type=float, default=EngineConfig.ttft_slo)
    parser.add_argument("--tpot-slo", type=float, default=EngineConfig.tpot_slo)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    args = parser.parse_args()
    turns, pool = agent_workload(args.pool_tokens, args.scale), args.pool_tokens * args.scale
    objectives, checks = SLOConfig(args.ttft_slo, args.tpot_slo), []
    flags: list[object] = ["--mode", args.mode, "--dtype", "bfloat16"]
    flags += ["--kv-cache-tokens", round(pool), "--ttft-slo", args.ttft_slo]
    flags += ["--tpot-slo", args.tpot_slo, "--served-model-name", "model"]
    print(f"{cpu_name()}: {args.model}, {args.mode}, a pool of {pool:,.0f} tokens", flush=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        tier = [*flags, "--kv-store-dir", folder]
        with plain_server(args.model, *flags) as plain, plain_server(args.model, *tier) as tiered:
            none = Side("no tier", plain, Sessions(turns, objectives))
            disk = Side("disk", tiered, Sessions(turns, objectives))
            if "agent" in args.only:
                checks += agent(none, disk, args)
            if "chat" in args.only:
                checks.append(chat(none, disk, args))
            print(f"disk: {tiered.status()['kv_store']['disk']}", flush=True)
        if "restart" in args.only:
            checks.append(restart(tier, folder, args))
    conclude(checks)


if __name__ == "__main__":
    main()
