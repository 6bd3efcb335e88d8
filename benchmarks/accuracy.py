"""The simulator and the planner against live runs. Keep the machine quiet.

Each mode is profiled, and then serves each workload: near saturation, at 30% and 60% of its
capacity, and in a search for goodput. The simulator gets the same requests at the same times.
The last two columns tell drift from the simulator's own error: the live steps' time over the
profile's, and the error with costs fitted to those very steps.
"""

import argparse
import asyncio
import contextlib
import json
import math
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec
import uvloop

from benchmarks.accuracy_rows import (
    HEADING,
    Kind,
    LiveRun,
    RunRecord,
    Scenario,
    SimulatedScenario,
    plan_row,
)
from benchmarks.probe import cpu_name
from splitserve.bench.goodput import GoodputTrial, estimate_goodput
from splitserve.bench.load.run import LoadRun
from splitserve.bench.load.target import Target
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.synthetic import synthetic
from splitserve.config.engine import EngineConfig
from splitserve.config.slo import SLOConfig
from splitserve.planning.profiler.live_server import LiveServer

OBJECTIVES = {"summary": (2.0, 0.05), "code": (2.0, 0.05), "chat": (1.0, 0.05)}
MODES = ("colocated", "split")
LOADS: dict[Kind, float] = {"saturation": 0.9, "30%": 0.3, "60%": 0.6}
# A profile assumes that the pool's pages are committed, which is quick for a small pool.
POOL_TOKENS = 16384
FEWEST_REQUESTS = {"saturation": 20, "30%": 11, "60%": 21, "goodput": 20, "plan": 20}
# A search starts half a step under the prediction, and goes on until two runs bracket the answer.
STEP, MOST_RUNS = 1.2, 4


class LiveLoad:
    """Sends workloads to a running server."""

    def __init__(self, runner: asyncio.Runner, target: Target) -> None:
        self._runner, self._target = runner, target
        self._prompt_tokens = 0

    def run(self, workload: Workload, objectives: SLOConfig) -> LiveRun:
        # New contents each time, or the prefix cache would know them.
        run = LoadRun(self._target, workload, objectives, secrets.randbits(32))
        began = time.monotonic()
        self._runner.run(run.send_all())
        self._prompt_tokens += sum(each.prompt_tokens for each in workload.requests)
        outcomes = [(each.request.index, each.ttft_s, each.latency_s) for each in run.results]
        report = run.report()
        for trouble in (*report.failures, *report.warnings):
            print(f"  warning: {trouble}", flush=True)
        return LiveRun(workload.rate or 0.0, report, began, time.monotonic(), sorted(outcomes))

    def touch_whole_pool(self) -> None:
        if (count := math.ceil((POOL_TOKENS - self._prompt_tokens) / 256)) > 0:
            requests = tuple(WorkloadRequest(index, 0.0, 256, 2) for index in range(count))
            self.run(Workload("warm-up", requests, None), SLOConfig(math.inf, math.inf))


class AccuracyRun:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._folder = args, Path(args.output)
        self._folder.mkdir(parents=True)
        self._profiles: list[str] = []

    def check_mode(self, mode: str, kinds: list[Kind]) -> None:
        profile, options = self._take_profile(), {"mode": mode, "kv_cache_tokens": POOL_TOKENS}
        with self._serving(options, f"steps-{mode}") as live:
            for preset in self._args.workloads:
                with_objectives = options | self._objectives(preset)
                name = f"{mode} {preset}"
                scenario = Scenario(
                    name, self._args.model, with_objectives, preset, profile, f"steps-{mode}"
                )
                for kind in kinds:
                    # Costs that are fitted to a run's own steps include its page faults.
                    if kind != "saturation":
                        live.touch_whole_pool()
                    self._check(live, scenario, kind)

    def check_plan(self) -> None:
        args, preset = self._args, self._args.plan_workload
        profile = self._profiles[-1] if self._profiles else self._take_profile()
        objectives = [f"--{name}={value}" for name, value in self._objectives(preset).items()]
        flags = f"--profile={self._folder / profile}", f"--effort={args.plan_effort}", *objectives
        text = _splitserve("plan", args.model, f"--workload={preset}", *flags, "--json")
        (self._folder / "plan.json").write_text(text)
        plan = json.loads(text)
        leaders = [plan["best"], *plan["best_by_mode"].values(), *plan["candidates"]]
        choices = list({each["command"]: each["options"] for each in leaders}.items())
        records = []
        for number, (command, options) in enumerate(choices[: args.candidates], 1):
            print(f"choice {number}: {command}", flush=True)
            steps = f"steps-choice-{number}"
            options |= {"kv_cache_tokens": POOL_TOKENS}
            with self._serving(options, steps) as live:
                live.touch_whole_pool()
                scenario = Scenario(
                    f"choice {number} {preset}", args.model, options, preset, profile, steps
                )
                size = records[0].requests if records else None
                records.append(self._check(live, scenario, "plan", size))
        print(plan_row(records), flush=True)

    def _check(
        self, live: LiveLoad, scenario: Scenario, kind: Kind, requests: int | None = None
    ) -> RunRecord:
        simulated, runs = SimulatedScenario(self._folder, scenario), []
        objectives = SLOConfig(simulated.config.ttft_slo, simulated.config.tpot_slo)
        rate = LOADS[kind] * simulated.capacity() if kind in LOADS else simulated.goodput(40).rate
        requests = requests or max(FEWEST_REQUESTS[kind], round(rate * self._args.seconds))

        def run_at(rate: float) -> None:
            runs.append(live.run(synthetic(scenario.preset, requests).at_rate(rate), objectives))

        if kind in LOADS:
            run_at(rate)
        else:
            run_at((simulated.goodput(requests).rate or simulated.capacity() / 2) / STEP**0.5)
            while len(runs) < MOST_RUNS:
                found = estimate_goodput([GoodputTrial(run.rate, run.report) for run in runs])
                if not found.bound:
                    break
                run_at(found.passed_at * STEP if found.passed_at else found.missed_at / STEP)
        record = RunRecord(scenario, kind, requests, runs)
        with (self._folder / "runs.jsonl").open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")
        print(*simulated.rows(record), sep="\n", flush=True)
        return record

    def _take_profile(self) -> str:
        path = self._folder / f"profile-{len(self._profiles) + 1}.json"
        if self._args.profile:
            path.write_bytes(Path(self._args.profile).read_bytes())
        else:
            duration = f"--duration={self._args.profile_seconds}"
            print(_splitserve("profile", self._args.model, f"--output={path}", duration))
        print(HEADING, flush=True)
        self._profiles.append(path.name)
        return path.name

    def _objectives(self, preset: str) -> dict[str, float]:
        ttft_s, tpot_s = (self._args.slo_scale * each for each in OBJECTIVES[preset])
        return {"ttft_slo": ttft_s, "tpot_slo": tpot_s}

    @contextlib.contextmanager
    def _serving(self, options: dict[str, Any], steps: str) -> Iterator[LiveLoad]:
        server = LiveServer(EngineConfig(self._args.model, **options), self._folder / steps)
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            try:
                yield LiveLoad(runner, runner.run(server.start()))
            finally:
                runner.run(server.close())


def replay(folder: Path, profile: str | None) -> None:
    lines = (folder / "runs.jsonl").read_bytes().splitlines()
    records = [msgspec.json.decode(line, type=RunRecord) for line in lines]
    print(HEADING)
    for record in records:
        other = {"profile": str(Path(profile).absolute())} if profile else {}
        simulated = SimulatedScenario(folder, msgspec.structs.replace(record.scenario, **other))
        print(*simulated.rows(record), sep="\n", flush=True)
    if choices := [record for record in records if record.kind == "plan"]:
        print(plan_row(choices))


def _splitserve(*words: str) -> str:
    done = subprocess.run([sys.executable, "-m", "splitserve", *words], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"`splitserve {words[0]}` failed")
    return done.stdout.decode()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add, checks = parser.add_argument, sorted(get_args(Kind), key=lambda k: k != "saturation")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--output", default=f"build/accuracy-{time.strftime('%Y%m%d-%H%M%S')}", help="a new folder")
    add("--replay", metavar="FOLDER", help="run nothing live, and simulate a saved folder again")
    add("--profile", metavar="FILE", help="use this profile, and take none")
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--workloads", nargs="+", choices=OBJECTIVES, default=list(OBJECTIVES))
    add("--checks", nargs="+", choices=checks, default=checks)
    add("--plan-workload", choices=OBJECTIVES, default="chat")
    add("--plan-effort", type=float, default=1.0)
    add("--candidates", type=int, default=4, help="of the plan's, to run live")
    add("--seconds", type=float, default=10.0, help="of arrivals in each live run")
    add("--profile-seconds", type=float, default=35.0)
    add("--slo-scale", type=float, default=1.0, help="2 suits a CPU with no BF16 instructions")
    args = parser.parse_args()
    if args.replay:
        replay(Path(args.replay), args.profile)
        return
    if Path(args.output).exists():
        parser.error(f"{args.output} exists; name a new folder")
    print(f"{args.model} on {cpu_name()}; raw data in {args.output}", flush=True)
    accuracy, began = AccuracyRun(args), time.monotonic()
    if kinds := [kind for kind in checks if kind in args.checks and kind != "plan"]:
        for mode in args.modes:
            accuracy.check_mode(mode, kinds)
    if "plan" in args.checks:
        accuracy.check_plan()
    print(f"took {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
