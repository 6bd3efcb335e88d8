"""The simulations of a search. Each gets a fixed amount of work, so a plan is repeatable."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from splitserve.planning.bounds import Ceiling, cluster_ceiling
from splitserve.planning.cluster import Cluster, Placed
from splitserve.planning.search.problem import Choice, Phase, Problem
from splitserve.planning.search.verdict import Verdict, explain_ceiling, explain_miss
from splitserve.planning.simulator import Run, simulate
from splitserve.planning.traffic import Mix, excerpt, mix_of
from splitserve.planning.usage import Usage
from splitserve.workload.goodput import Goodput, search_goodput
from splitserve.workload.report import TARGET_ATTAINMENT, Report, score
from splitserve.workload.requests import Workload

# Roughly the seconds that one core takes to simulate each of these.
_REQUEST_S, _PROMPT_TOKEN_S, _OUTPUT_TOKEN_S, _STEP_S = 250e-6, 0.1e-6, 6e-6, 40e-6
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


_PHASE = _Allowance(run_s=0.4, fewest=50, enough=400, runs=6, tolerance=0.12)
_WHOLE = _Allowance(run_s=3.0, fewest=150, enough=1500, runs=6, tolerance=0.08)


class _Bench:
    """One cluster, and an excerpt to run on it at any rate."""

    def __init__(
        self,
        problem: Problem,
        cluster: Cluster,
        rate: float,
        allowance: _Allowance,
        sharers: int = 1,
        mix: Mix | None = None,
    ) -> None:
        self.cluster, self._problem, self._allowance = cluster, problem, allowance
        self.mix = mix or problem.mix
        self.usages: dict[float, Usage] = {}
        self._reports: dict[float, Report] = {}
        self.workload = excerpt(problem.workload, self._count(rate), sharers)

    def run(self, rate: float) -> Report:
        if rate not in self._reports:
            run = simulate(self.cluster, self.workload.at_rate(rate))
            self._reports[rate], self.usages[rate] = _steady_report(run), run.usage
        return self._reports[rate]

    def search(self, start_rate: float, runs: int | None = None) -> Goodput:
        allowance = self._allowance
        return search_goodput(
            self.run,
            start_rate,
            tolerance=allowance.tolerance,
            max_runs=runs or allowance.runs,
            max_rate=_SUSTAINABLE * cluster_ceiling(self.cluster, self.mix).rate,
        )

    def is_short(self, report: Report) -> bool:
        assert report.rate is not None
        span_s = len(self.workload.requests) / report.rate
        return span_s < _SHORT_LIFETIMES * (report.latency.mean or 0.0)

    def ceiling(self, report: Report) -> Ceiling:
        """With the cache hits of that run. If it was short, its TPOT is not believed either."""
        assert report.rate is not None
        mix = self.mix.with_cached(self.usages[report.rate].cached)
        tpot_s = report.objectives.tpot if self.is_short(report) else math.inf
        found = cluster_ceiling(self.cluster, mix, tpot_s)
        return found._replace(rate=_SUSTAINABLE * found.rate)

    def _count(self, rate: float) -> int:
        allowance, mix, objectives = self._allowance, self.mix, self._problem.objectives
        steady = cluster_ceiling(self.cluster, mix, objectives.tpot)
        load = min(1.0, rate / steady.rate) if steady.rate else 0.0
        each_s = _REQUEST_S + _PROMPT_TOKEN_S * mix.prompt
        each_s += mix.decode_steps * (_OUTPUT_TOKEN_S + _STEP_S / max(1, steady.streams * load**2))
        needed = _STEADY_LIFETIMES * rate * (steady.decoding_s + objectives.ttft)
        count = min(max(allowance.enough, needed), allowance.run_s / each_s)
        return max(20, round(max(allowance.fewest, count) * self._problem.effort))


def _steady_report(run: Run) -> Report:
    """Leaves out the first requests, which find no queue, and the last, which no others follow."""
    latencies = [each.latency_s for each in run.outcomes if each.error is None]
    span_s = run.outcomes[-1].request.arrival_s
    edge_s = min(statistics.fmean(latencies or [0.0]), span_s / 5)
    middle = [each for each in run.outcomes if edge_s <= each.request.arrival_s <= span_s - edge_s]
    kept = middle if 2 * len(middle) >= len(run.outcomes) else run.outcomes
    return score(kept, run.objectives, run.rate)


def measure_phase(problem: Problem, phase: Phase, sharers: int, estimate: float) -> float:
    """The goodput of one replica of `sharers`, if the other phase and the front end were free."""
    placed, mix = problem.alone(phase), problem.mix
    host = msgspec.structs.replace(
        problem.site.costs.host, request_s=0.0, prompt_token_s=0.0, output_token_s=0.0
    )
    instances = (placed, _instant_prefill(placed)) if phase.role == "decode" else (placed,)
    config = dataclasses.replace(
        problem.config,
        mode="colocated" if phase.role == "both" else "split",
        instances=None,
        routing="round-robin",
    )
    cluster = Cluster(
        config, dataclasses.replace(problem.site.costs, host=host), instances, math.inf
    )
    if phase.role == "prefill":
        mix = dataclasses.replace(mix, decode_steps=0.0, decode_context=0.0)
    elif phase.role == "decode" and not mix.decode_steps:
        return estimate
    bench = _Bench(problem, cluster, estimate, _PHASE, sharers, mix)
    if phase.role == "prefill":
        bench.workload = _prompts_only(bench.workload)
    # The excerpt's requests are by chance lighter or heavier than the workload's.
    bench.mix = mix_of(bench.workload, problem.config.enable_prefix_caching)
    bias = cluster_ceiling(cluster, mix).rate / cluster_ceiling(cluster, bench.mix).rate
    found = bench.search(estimate)
    return bias * min(found.rate, bench.ceiling(found.report).rate)


def _instant_prefill(beside: Placed) -> Placed:
    settings = msgspec.structs.replace(
        beside.settings,
        id="instant",
        role="prefill",
        max_step_tokens=1 << 24,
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


def confirm(problem: Problem, choice: Choice, estimate: float) -> Verdict:
    """Simulates one whole copy. `estimate` is of all the copies' goodput."""
    rate = estimate / choice.copies
    bench = _Bench(problem, problem.cluster(choice), rate, _WHOLE)
    return _verdict(bench, choice, bench.search(rate))


def confirm_idle(problem: Problem, choice: Choice, rate: float) -> Verdict:
    """For one that is expected to miss the objectives even at this low rate."""
    bench = _Bench(problem, problem.cluster(choice), rate / choice.copies, _PHASE)
    found = bench.search(rate / choice.copies, runs=1)
    return confirm(problem, choice, rate) if found.rate else _verdict(bench, choice, found)


def confirm_fewest(problem: Problem, ladder: Sequence[Choice], start: int) -> Verdict:
    """The first of these ever larger deployments that serves the problem's rate, or the last."""
    assert problem.rate is not None
    rate = problem.rate
    missed, passed, place, stride = -1, len(ladder), start, 1
    kept: _Bench | None = None
    while passed - missed > 1:
        each_rate = rate / ladder[place].copies
        bench = _Bench(problem, problem.cluster(ladder[place]), each_rate, _WHOLE)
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
    found = (kept or bench).search(rate / choice.copies, runs=3 if kept else None)
    return _verdict(kept or bench, choice, found)


def _serves(bench: _Bench, rate: float) -> bool:
    if rate > _SUSTAINABLE * cluster_ceiling(bench.cluster, bench.mix).rate:
        return False
    report = bench.run(rate)
    return report.attainment >= TARGET_ATTAINMENT and rate <= bench.ceiling(report).rate


def sweep(problem: Problem, choice: Choice, rates: Sequence[float]) -> list[Report]:
    """Each report's rate is that of all the copies."""
    bench = _Bench(problem, problem.cluster(choice), max(rates) / choice.copies, _WHOLE)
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
