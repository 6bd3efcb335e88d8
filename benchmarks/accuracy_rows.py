"""What `benchmarks.accuracy` saves of its live runs, and the simulator's side of each row."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from splitserve.bench.goodput import Goodput, GoodputTrial, estimate_goodput, search_goodput
from splitserve.bench.report import BenchReport
from splitserve.bench.workloads.synthetic import synthetic
from splitserve.config.engine import EngineConfig
from splitserve.errors import ConfigError
from splitserve.models.loader.source import find_configured_model
from splitserve.planning.costs.base import Costs
from splitserve.planning.costs.loading import read_profile
from splitserve.planning.profiler.step_logs import ParsedStepLog, fit_to_logs, read_logs
from splitserve.planning.simulator.cluster import SimulatedCluster
from splitserve.planning.simulator.placement import SimulationEnv, build_cluster
from splitserve.planning.simulator.run import simulate

FORMAT_VERSION = 1
TARGET, PLAN_TARGET = 0.15, 0.10
HEADING = (
    f"{'scenario':<20}{'figure':<38}{'live':>9}{'simulated':>11}{'error':>8}{'':<6}{'steps':>7}"
    f"{'refitted':>10}"
)

Kind = Literal["30%", "60%", "saturation", "goodput", "plan"]


class Scenario(msgspec.Struct, frozen=True):
    """One deployment under one workload. Files are named within the results' folder."""

    name: str
    model: str
    options: dict[str, Any]
    preset: str
    profile: str
    steps: str


class LiveRun(msgspec.Struct, frozen=True):
    rate: float
    report: BenchReport
    began: float  # on the step logs' clock
    ended: float
    outcomes: list[tuple[int, float | None, float | None]]  # index, TTFT and latency; None: failed


class RunRecord(msgspec.Struct, frozen=True):
    """A line of `runs.jsonl`: the first `requests` of a preset, at one rate or several."""

    scenario: Scenario = msgspec.field(name="cell")  # its key in format 1
    kind: Kind
    requests: int
    runs: list[LiveRun]
    format_version: int = FORMAT_VERSION

    @property
    def goodput(self) -> Goodput:
        return estimate_goodput([GoodputTrial(run.rate, run.report) for run in self.runs])


class SimulatedScenario:
    """A scenario in the simulator."""

    def __init__(self, folder: Path, scenario: Scenario) -> None:
        self._folder, self._scenario = folder, scenario
        self.config = EngineConfig(scenario.model, **scenario.options)
        self._model = find_configured_model(self.config)
        self._profile = read_profile(str(folder / scenario.profile), self.config, self._model)
        self._cluster = self._cluster_with(self._profile.costs(self._model))

    def report(
        self, requests: int, rate: float, cluster: SimulatedCluster | None = None
    ) -> BenchReport:
        workload = synthetic(self._scenario.preset, requests).at_rate(rate)
        return simulate(cluster or self._cluster, workload).report()

    def capacity(self) -> float:
        """Requests a second with a full queue. Utilisation is a share of this."""
        return self.report(100, math.inf).throughput.requests

    def goodput(self, requests: int, cluster: SimulatedCluster | None = None) -> Goodput:
        return search_goodput(
            lambda rate: self.report(requests, rate, cluster), self.capacity() / 2, tolerance=0.02
        )

    def rows(self, record: RunRecord) -> Iterator[str]:
        name, [first, *_] = record.scenario.name, record.runs
        slowdown = self._slowdown(record.runs)
        try:
            fitted = fit_to_logs(self._logs(record.runs), self._profile)
        except ConfigError as error:
            yield f"{name:<20}{record.kind}: {error}"
            return
        refitted = self._cluster_with(fitted.costs(self._model))
        clusters = refitted if record.kind == "saturation" else self._cluster, refitted
        if record.kind in ("goodput", "plan"):
            live = record.goodput
            simulated = [self.goodput(record.requests, each).rate for each in clusters]
            unsure = f" ({live.bound} bound)" if live.bound else ""
            figure = f"goodput of {record.requests}{unsure}"
            yield _row(name, figure, live.rate, *simulated, slowdown, is_sure=not unsure)
            return
        reports = first.report, *(self.report(record.requests, first.rate, c) for c in clusters)
        for label in ("TTFT", "TPOT"):
            milliseconds = [1e3 * (getattr(each, label.lower()).p50 or 0.0) for each in reports]
            figure = f"{label} ms, {record.kind}, {record.requests} at {first.rate:.2f}/s"
            yield _row(name, figure, *milliseconds, slowdown, is_sure=not first.report.failures)

    def _cluster_with(self, costs: Costs) -> SimulatedCluster:
        return build_cluster(SimulationEnv(self._model, costs), self.config)

    def _logs(self, runs: Sequence[LiveRun]) -> list[ParsedStepLog]:
        return [
            ParsedStepLog(
                header, [s for s in steps if any(r.began <= s.began <= r.ended for r in runs)]
            )
            for header, steps in read_logs(self._folder / self._scenario.steps)
        ]

    def _slowdown(self, runs: Sequence[LiveRun]) -> float:
        """The live steps' time over the profile's prediction. Contention and drift raise it."""
        costs, live_s, expected_s = self._cluster.costs, 0.0, 0.0
        for header, steps in self._logs(runs):
            first_stage = {n: costs.stages(header.layout, n)[0] for n in {s.threads for s in steps}}
            live_s += sum(step.seconds for step in steps)
            expected_s += sum(first_stage[step.threads](step.shape) for step in steps)
        return live_s / expected_s if expected_s else math.nan


def plan_row(records: Sequence[RunRecord]) -> str:
    """`records[0]` is the run of the plan's first choice."""
    first, best = records[0], max(records, key=lambda each: each.goodput.rate)
    share = first.goodput.rate / best.goodput.rate if best.goodput.rate else math.nan
    is_sure = len(records) > 1 and not any(each.goodput.bound == "lower" for each in records[1:])
    verdict = "ok" if share >= 1 - PLAN_TARGET and is_sure else "MISS" if is_sure else "unsure"
    return (
        f"the plan's first choice reaches {share:.0%} of the best of {len(records)} run live, "
        f"which is {best.scenario.name}: {verdict}"
    )


def _row(
    name: str,
    figure: str,
    live: float,
    simulated: float,
    refitted: float,
    slowdown: float,
    *,
    is_sure: bool,
) -> str:
    error, own_error = (each / live - 1 if live else math.nan for each in (simulated, refitted))
    verdict = "ok" if abs(error) <= TARGET and is_sure else "MISS"
    figures = f"{live:>9.4g}{simulated:>11.4g}{error:>+8.1%}"
    return f"{name:<20}{figure:<38}{figures} {verdict:<5}{slowdown:>7.2f}{own_error:>+10.1%}"
