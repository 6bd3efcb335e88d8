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
from splitserve.planning.search.problem import DeploymentPlan, Problem
from splitserve.planning.search.replicas import ReplicaEstimate
from splitserve.planning.search.results import PlanResult, explain_bound, explain_miss
from splitserve.planning.simulator.bounds import RateBound, cluster_bound
from splitserve.planning.simulator.cluster import InstancePlacement, SimulatedCluster
from splitserve.planning.simulator.run import SimulationResult, simulate
from splitserve.planning.simulator.traffic import MAX_REPLICAS, MeanRequest, excerpt, mean_request
from splitserve.planning.simulator.usage import ClusterUsage

# Roughly the seconds that one core takes to simulate each of these.
_REQUEST_S, _PROMPT_TOKEN_S, _OUTPUT_TOKEN_S, _STEP_S = 300e-6, 0.15e-6, 6e-6, 40e-6
# A run should last this many times as long as a request may.
_STEADY_LIFETIMES = 12
_SHORT_LIFETIMES = 4
# No queue is stable at exactly its rate bound.
_SUSTAINABLE = 0.98
_MAX_RUNS = 5  # in a search for one goodput


class _Effort(NamedTuple):
    run_s: float  # of one core, by the figures above
    fewest: int  # requests, whatever they cost
    enough: int  # unless a steady state needs more
    tolerance: float


_REPLICA = _Effort(run_s=0.4, fewest=50, enough=400, tolerance=0.15)
_DEPLOYMENT = _Effort(run_s=2.5, fewest=150, enough=1500, tolerance=0.08)


class _ClusterRuns:
    """One cluster, and an excerpt to run on it at any rate."""

    def __init__(
        self, cluster: SimulatedCluster, workload: Workload, mean: MeanRequest, effort: _Effort
    ) -> None:
        self.cluster, self.workload, self.mean, self._effort = cluster, workload, mean, effort
        self.max_rate = _SUSTAINABLE * cluster_bound(cluster, mean).rate
        self.usages: dict[float, ClusterUsage] = {}
        self._reports: dict[float, BenchReport] = {}

    def run(self, rate: float) -> BenchReport:
        if rate not in self._reports:
            run = simulate(self.cluster, self.workload.at_rate(rate))
            self._reports[rate], self.usages[rate] = _steady_report(run), run.usage
        return self._reports[rate]

    def search(self, start_rate: float, max_runs: int = _MAX_RUNS) -> Goodput:
        tolerance = self._effort.tolerance
        return search_goodput(
            self.run, start_rate, tolerance=tolerance, max_runs=max_runs, max_rate=self.max_rate
        )

    def is_short(self, report: BenchReport) -> bool:
        assert report.rate is not None
        span_s = len(self.workload.requests) / report.rate
        return span_s < _SHORT_LIFETIMES * (report.latency.mean or 0.0)

    def rate_bound(self, report: BenchReport) -> RateBound:
        """The bound, given that run's cache hits. After a short run it enforces TPOT too."""
        assert report.rate is not None
        mean = self.mean.with_cached(self.usages[report.rate].cached)
        tpot_s = report.objectives.tpot_s if self.is_short(report) else math.inf
        found = cluster_bound(self.cluster, mean, tpot_s)
        return found._replace(rate=_SUSTAINABLE * found.rate)


class _DeploymentRuns(_ClusterRuns):
    """One copy of a deployment, with its share of the traffic."""

    def __init__(self, problem: Problem, plan: DeploymentPlan, count: int) -> None:
        num_replicas = min(plan.copies, MAX_REPLICAS) if problem.is_irregular else 1
        workload = excerpt(problem.workload, count, num_replicas)
        super().__init__(problem.cluster(plan), workload, problem.mean, _DEPLOYMENT)
        self.plan = plan

    def serves(self, rate: float) -> bool:
        if rate > self.max_rate:
            return False
        report = self.run(rate)
        return report.attainment >= TARGET_ATTAINMENT and rate <= self.rate_bound(report).rate

    def bracket(self, start_rate: float) -> PlanResult:
        """A search that goes on for longer if it began far from the goodput."""
        found = self.search(start_rate)
        return self.result(self.search(start_rate, _MAX_RUNS + 3) if found.bound else found)

    def result(self, found: Goodput) -> PlanResult:
        bound, missed_at = self.rate_bound(found.report), found.missed_at
        if missed_at is None or bound.rate < found.rate:
            limit = explain_bound(bound, found.rate)
        else:
            limit = explain_miss(self.run(missed_at), self.usages[missed_at], self.cluster)
        return PlanResult(
            plan=self.plan,
            goodput=min(found.rate, bound.rate) * self.plan.copies,
            limit=limit,
            report=found.report,
            requests=len(self.workload.requests),
            is_short=found.rate > 0 and self.is_short(found.report),
        )


def _count(
    problem: Problem, cluster: SimulatedCluster, mean: MeanRequest, rate: float, effort: _Effort
) -> int:
    """How many requests to simulate in a run near this rate."""
    steady = cluster_bound(cluster, mean, problem.objectives.tpot_s)
    load = min(1.0, rate / steady.rate) if steady.rate else 0.0
    each_s = _REQUEST_S + _PROMPT_TOKEN_S * mean.prompt
    each_s += mean.decode_steps * (_OUTPUT_TOKEN_S + _STEP_S / max(1, steady.streams * load**2))
    needed = _STEADY_LIFETIMES * rate * (steady.decoding_s + problem.objectives.ttft_s)
    enough = len(problem.workload.requests) if problem.is_irregular else 0
    count = min(max(effort.enough, enough, needed), effort.run_s / each_s)
    return max(20, round(max(effort.fewest, count) * problem.effort))


def common_count(problem: Problem, estimates: Sequence[tuple[DeploymentPlan, float]]) -> int:
    """Deployments compare best on the very same requests."""
    return statistics.median_low(
        _count(problem, problem.cluster(plan), problem.mean, rate / plan.copies, _DEPLOYMENT)
        for plan, rate in estimates
    )


def _steady_report(run: SimulationResult) -> BenchReport:
    """Leaves out the first requests, which find no queue, and the last, which no others follow."""
    latencies = [each.latency_s for each in run.results if each.error is None]
    span_s = run.results[-1].request.arrival_s
    edge_s = min(statistics.fmean(latencies or [0.0]), span_s / 5)
    middle = [each for each in run.results if edge_s <= each.request.arrival_s <= span_s - edge_s]
    kept = middle if 2 * len(middle) >= len(run.results) else run.results
    return score(kept, run.objectives, run.rate)


def measure_replica(
    problem: Problem, replica: ReplicaEstimate, budget: int | None
) -> tuple[float, int | None]:
    """One replica's goodput at this token budget, if the other phase and the front end were free.

    Also the count of requests, with which another budget can be tried on the same ones.
    """
    spec, estimate, count = replica.spec._replace(budget=budget), replica.estimate, replica.requests
    placement, mean, costs = problem.alone(spec), problem.mean, problem.env.costs
    if spec.role == "decode" and not mean.decode_steps:
        return estimate, count
    host = msgspec.structs.replace(
        costs.host, request_s=0.0, prompt_token_s=0.0, output_token_s=0.0
    )
    instances = (placement, _instant_prefill(placement)) if spec.role == "decode" else (placement,)
    config = dataclasses.replace(
        problem.config,
        mode="colocated" if spec.role == "both" else "split",
        instances=None,
        routing="round-robin",
    )
    cluster = SimulatedCluster(config, dataclasses.replace(costs, host=host), instances, math.inf)
    if spec.role == "prefill":
        mean = dataclasses.replace(mean, decode_steps=0.0, decode_context=0.0)
    count = count or _count(problem, cluster, mean, estimate, _REPLICA)
    workload = excerpt(problem.workload, count, replica.num_replicas)
    workload = _prompts_only(workload) if spec.role == "prefill" else workload
    excerpt_mean = mean_request(workload, config.enable_prefix_caching)
    runs = _ClusterRuns(cluster, workload, excerpt_mean, _REPLICA)
    # The excerpt's requests are by chance lighter or heavier than the workload's.
    usual, here = (cluster_bound(cluster, each).rate for each in (mean, excerpt_mean))
    found = runs.search(runs.max_rate if estimate > 0.85 * runs.max_rate else estimate)
    rate = min(found.rate, runs.rate_bound(found.report).rate) or (found.missed_at or estimate) / 2
    return rate * (usual / here if math.isfinite(here) else 1.0), count


def _instant_prefill(beside: InstancePlacement) -> InstancePlacement:
    replace, config = msgspec.structs.replace, beside.config
    scheduler = replace(config.scheduler, max_num_batched_tokens=1 << 24, max_context_tokens=None)
    cache = replace(config.cache, enable_prefix_caching=False)
    config = replace(config, id="instant", role="prefill", scheduler=scheduler, cache=cache)
    return InstancePlacement(config, 1 << 30, beside.ranks, is_instant=True)


def _prompts_only(workload: Workload) -> Workload:
    requests = tuple(
        each if workload.is_too_long(each) else msgspec.structs.replace(each, output_tokens=1)
        for each in workload.requests
    )
    return dataclasses.replace(workload, requests=requests)


def confirm(problem: Problem, plan: DeploymentPlan, estimate: float, count: int) -> PlanResult:
    """Simulates one whole copy. `estimate` is of all the copies' goodput."""
    return _DeploymentRuns(problem, plan, count).bracket(estimate / plan.copies)


def confirm_idle(problem: Problem, plan: DeploymentPlan, rate: float, count: int) -> PlanResult:
    """For a plan that is expected to miss the objectives even at this low rate."""
    runs = _DeploymentRuns(problem, plan, min(count, _REPLICA.enough))
    found = runs.search(rate / plan.copies, max_runs=1)
    return confirm(problem, plan, rate, count) if found.rate else runs.result(found)


def confirm_fewest(
    problem: Problem, by_size: Sequence[DeploymentPlan], start: int, count: int
) -> PlanResult:
    """The first of these ever larger deployments that serves the problem's rate, or the last."""
    assert problem.rate is not None
    missed, passed, index, stride = -1, len(by_size), start, 1
    kept: _DeploymentRuns | None = None
    while passed - missed > 1:
        runs = _DeploymentRuns(problem, by_size[index], count)
        if runs.serves(problem.rate / runs.plan.copies):
            passed, kept = index, runs
        else:
            missed = index
        if passed == len(by_size):
            index = min(missed + stride, len(by_size) - 1)
        else:
            index = max(passed - stride, 0) if missed < 0 else (missed + passed) // 2
        stride *= 2
    if kept:
        return kept.result(kept.search(problem.rate / kept.plan.copies, 4))
    return runs.bracket(problem.rate / runs.plan.copies)


def sweep(
    problem: Problem, plan: DeploymentPlan, rates: Sequence[float], count: int
) -> list[BenchReport]:
    """Each report's rate is that of all the copies."""
    runs = _DeploymentRuns(problem, plan, count)
    return [msgspec.structs.replace(runs.run(r / plan.copies), rate=r) for r in rates]
