"""The simulations of a search. Each gets a fixed amount of work, so a plan is repeatable."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from splitserve.bench.goodput import Goodput, search_goodput
from splitserve.bench.report import TARGET_ATTAINMENT, BenchReport, score
from splitserve.bench.workloads.requests import Workload
from splitserve.planning.search.problem import Choice, Phase, Problem
from splitserve.planning.search.verdict import Verdict, explain_ceiling, explain_miss
from splitserve.planning.simulator.bounds import Ceiling, cluster_ceiling
from splitserve.planning.simulator.cluster import Placed, SimulatedCluster
from splitserve.planning.simulator.run import Simulation, simulate
from splitserve.planning.simulator.traffic import MOST_SHARERS, Mix, excerpt, mix_of
from splitserve.planning.simulator.usage import Usage

# Roughly the seconds that one core takes to simulate each of these.
_REQUEST_S, _PROMPT_TOKEN_S, _OUTPUT_TOKEN_S, _STEP_S = 300e-6, 0.15e-6, 6e-6, 40e-6
# A run should last this many times as long as a request may.
_STEADY_LIFETIMES = 12
_SHORT_LIFETIMES = 4
# No queue is stable at exactly its ceiling.
_SUSTAINABLE = 0.98


class _Allowance(NamedTuple):
    run_s: float  # of one core, by the figures above
    fewest: int  # requests, whatever they cost
    enough: int  # unless a steady state needs more
    runs: int
    tolerance: float


_PHASE = _Allowance(run_s=0.4, fewest=50, enough=400, runs=5, tolerance=0.15)
_WHOLE = _Allowance(run_s=2.5, fewest=150, enough=1500, runs=5, tolerance=0.08)


class _Bench:
    """One cluster, and an excerpt to run on it at any rate."""

    def __init__(
        self, cluster: SimulatedCluster, workload: Workload, mix: Mix, allowance: _Allowance
    ) -> None:
        self.cluster, self.workload, self.mix, self._allowance = cluster, workload, mix, allowance
        self.usages: dict[float, Usage] = {}
        self._reports: dict[float, BenchReport] = {}

    def run(self, rate: float) -> BenchReport:
        if rate not in self._reports:
            run = simulate(self.cluster, self.workload.at_rate(rate))
            self._reports[rate], self.usages[rate] = _steady_report(run), run.usage
        return self._reports[rate]

    def search(self, start_rate: float, runs: int) -> Goodput:
        most = _SUSTAINABLE * cluster_ceiling(self.cluster, self.mix).rate
        return search_goodput(
            self.run,
            most if start_rate > 0.85 * most and self._allowance is _PHASE else start_rate,
            tolerance=self._allowance.tolerance,
            max_runs=runs,
            max_rate=most,
        )

    def bracket(self, start_rate: float) -> Goodput:
        """A search that goes on for longer if it began far from the goodput."""
        found = self.search(start_rate, self._allowance.runs)
        return self.search(start_rate, self._allowance.runs + 3) if found.bound else found

    def is_short(self, report: BenchReport) -> bool:
        assert report.rate is not None
        span_s = len(self.workload.requests) / report.rate
        return span_s < _SHORT_LIFETIMES * (report.latency.mean or 0.0)

    def ceiling(self, report: BenchReport) -> Ceiling:
        """With the cache hits of that run. If it was short, its TPOT is not believed either."""
        assert report.rate is not None
        mix = self.mix.with_cached(self.usages[report.rate].cached)
        tpot_s = report.objectives.tpot_s if self.is_short(report) else math.inf
        found = cluster_ceiling(self.cluster, mix, tpot_s)
        return found._replace(rate=_SUSTAINABLE * found.rate)


def _count(
    problem: Problem, cluster: SimulatedCluster, mix: Mix, rate: float, allowance: _Allowance
) -> int:
    """The requests for a run near this rate."""
    steady = cluster_ceiling(cluster, mix, problem.objectives.tpot_s)
    load = min(1.0, rate / steady.rate) if steady.rate else 0.0
    each_s = _REQUEST_S + _PROMPT_TOKEN_S * mix.prompt
    each_s += mix.decode_steps * (_OUTPUT_TOKEN_S + _STEP_S / max(1, steady.streams * load**2))
    needed = _STEADY_LIFETIMES * rate * (steady.decoding_s + problem.objectives.ttft_s)
    enough = len(problem.workload.requests) if problem.is_irregular else 0
    count = min(max(allowance.enough, enough, needed), allowance.run_s / each_s)
    return max(20, round(max(allowance.fewest, count) * problem.effort))


def common_count(problem: Problem, estimates: Sequence[tuple[Choice, float]]) -> int:
    """Deployments compare best on the very same requests."""
    return statistics.median_low(
        _count(problem, problem.cluster(choice), problem.mix, rate / choice.copies, _WHOLE)
        for choice, rate in estimates
    )


def _whole(problem: Problem, choice: Choice, count: int) -> _Bench:
    """One copy, with its share of the traffic."""
    sharers = min(choice.copies, MOST_SHARERS) if problem.is_irregular else 1
    workload = excerpt(problem.workload, count, sharers)
    return _Bench(problem.cluster(choice), workload, problem.mix, _WHOLE)


def _steady_report(run: Simulation) -> BenchReport:
    """Leaves out the first requests, which find no queue, and the last, which no others follow."""
    latencies = [each.latency_s for each in run.outcomes if each.error is None]
    span_s = run.outcomes[-1].request.arrival_s
    edge_s = min(statistics.fmean(latencies or [0.0]), span_s / 5)
    middle = [each for each in run.outcomes if edge_s <= each.request.arrival_s <= span_s - edge_s]
    kept = middle if 2 * len(middle) >= len(run.outcomes) else run.outcomes
    return score(kept, run.objectives, run.rate)


def measure_phase(
    problem: Problem, phase: Phase, sharers: int, estimate: float, count: int | None
) -> tuple[float, int | None]:
    """The goodput of one replica of `sharers`, if the other phase and the front end were free.

    Also the count of requests, with which another budget can be tried on the same ones.
    """
    placed, mix, costs = problem.alone(phase), problem.mix, problem.site.costs
    if phase.role == "decode" and not mix.decode_steps:
        return estimate, count
    host = msgspec.structs.replace(
        costs.host, request_s=0.0, prompt_token_s=0.0, output_token_s=0.0
    )
    instances = (placed, _instant_prefill(placed)) if phase.role == "decode" else (placed,)
    config = dataclasses.replace(
        problem.config,
        mode="colocated" if phase.role == "both" else "split",
        instances=None,
        routing="round-robin",
    )
    cluster = SimulatedCluster(config, dataclasses.replace(costs, host=host), instances, math.inf)
    if phase.role == "prefill":
        mix = dataclasses.replace(mix, decode_steps=0.0, decode_context=0.0)
    count = count or _count(problem, cluster, mix, estimate, _PHASE)
    workload = excerpt(problem.workload, count, sharers)
    workload = _prompts_only(workload) if phase.role == "prefill" else workload
    bench = _Bench(cluster, workload, mix_of(workload, config.enable_prefix_caching), _PHASE)
    # The excerpt's requests are by chance lighter or heavier than the workload's.
    usual, here = (cluster_ceiling(cluster, each).rate for each in (mix, bench.mix))
    found = bench.search(estimate, _PHASE.runs)
    rate = min(found.rate, bench.ceiling(found.report).rate) or (found.missed_at or estimate) / 2
    return rate * (usual / here if math.isfinite(here) else 1.0), count


def _instant_prefill(beside: Placed) -> Placed:
    settings = msgspec.structs.replace(
        beside.settings,
        id="instant",
        role="prefill",
        max_num_batched_tokens=1 << 24,
        max_context_tokens=None,
        prefix_caching=False,
    )
    return Placed(settings, 1 << 30, beside.seats, is_instant=True)


def _prompts_only(workload: Workload) -> Workload:
    requests = tuple(
        each if workload.is_too_long(each) else msgspec.structs.replace(each, output_tokens=1)
        for each in workload.requests
    )
    return dataclasses.replace(workload, requests=requests)


def confirm(problem: Problem, choice: Choice, estimate: float, count: int) -> Verdict:
    """Simulates one whole copy. `estimate` is of all the copies' goodput."""
    bench = _whole(problem, choice, count)
    return _verdict(bench, choice, bench.bracket(estimate / choice.copies))


def confirm_idle(problem: Problem, choice: Choice, rate: float, count: int) -> Verdict:
    """For one that is expected to miss the objectives even at this low rate."""
    bench = _whole(problem, choice, min(count, _PHASE.enough))
    found = bench.search(rate / choice.copies, runs=1)
    return confirm(problem, choice, rate, count) if found.rate else _verdict(bench, choice, found)


def confirm_fewest(problem: Problem, ladder: Sequence[Choice], start: int, count: int) -> Verdict:
    """The first of these ever larger deployments that serves the problem's rate, or the last."""
    assert problem.rate is not None
    rate = problem.rate
    missed, passed, place, stride = -1, len(ladder), start, 1
    kept: _Bench | None = None
    while passed - missed > 1:
        each_rate = rate / ladder[place].copies
        bench = _whole(problem, ladder[place], count)
        if _serves(bench, each_rate):
            passed, kept = place, bench
        else:
            missed = place
        if passed == len(ladder):
            place = min(missed + stride, len(ladder) - 1)
        else:
            place = max(passed - stride, 0) if missed < 0 else (missed + passed) // 2
        stride *= 2
    choice = ladder[min(passed, len(ladder) - 1)]
    found = kept.search(rate / choice.copies, 4) if kept else bench.bracket(rate / choice.copies)
    return _verdict(kept or bench, choice, found)


def _serves(bench: _Bench, rate: float) -> bool:
    if rate > _SUSTAINABLE * cluster_ceiling(bench.cluster, bench.mix).rate:
        return False
    report = bench.run(rate)
    return report.attainment >= TARGET_ATTAINMENT and rate <= bench.ceiling(report).rate


def sweep(
    problem: Problem, choice: Choice, rates: Sequence[float], count: int
) -> list[BenchReport]:
    """Each report's rate is that of all the copies."""
    bench = _whole(problem, choice, count)
    return [msgspec.structs.replace(bench.run(r / choice.copies), rate=r) for r in rates]


def _verdict(bench: _Bench, choice: Choice, found: Goodput) -> Verdict:
    ceiling = bench.ceiling(found.report)
    if found.missed_at is None or ceiling.rate < found.rate:
        limit = explain_ceiling(ceiling, found.rate)
    else:
        limit = explain_miss(
            bench.run(found.missed_at), bench.usages[found.missed_at], bench.cluster
        )
    return Verdict(
        choice=choice,
        goodput=min(found.rate, ceiling.rate) * choice.copies,
        limit=limit,
        report=found.report,
        requests=len(bench.workload.requests),
        is_short=found.rate > 0 and bench.is_short(found.report),
    )
