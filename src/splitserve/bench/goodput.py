"""The search for goodput: the highest rate at which 90% of requests meet both objectives.

It steps up or down until one rate passes and a higher one misses, then narrows the gap. Attainment
is flat on both sides of a cliff, so steps are aimed by `BenchReport.slo_scale`, which crosses 1 at
the same rate and changes smoothly. Noisy runs are averaged: those at one rate, and those at any
rates whose attainments came out in the wrong order.
"""

import collections
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from splitserve.bench.report import TARGET_ATTAINMENT, TOO_LONG, BenchReport

_MAX_STEP = 4.0
_MIN_STEP = 1.4
# With fewer requests than this in flight on average, they seldom overlap: a lower rate can't help.
_IDLE_CONCURRENCY = 0.05
# Arrivals that last under this many TTFT objectives end before a queue can show.
_SHORT_RUN = 5.0


class GoodputTrial(msgspec.Struct, frozen=True):
    rate: float
    report: BenchReport


class Goodput(msgspec.Struct, frozen=True):
    rate: float  # the estimate, between the next two; 0 if nothing passed
    passed_at: float | None
    missed_at: float | None
    # "lower": nothing missed, so goodput is at least `rate`. "upper": it is under `missed_at`.
    bound: Literal["lower", "upper"] | None
    trials: list[GoodputTrial]  # in the order run
    settled: bool = False  # whether the search converged before `max_runs`

    @property
    def report(self) -> BenchReport:
        """The last run's at the highest rate that passed, or else at the lowest tried."""
        rate = self.passed_at or self.missed_at
        return next(trial.report for trial in reversed(self.trials) if trial.rate == rate)

    @property
    def is_over_length_limit(self) -> bool:
        """Whether so many requests are over the length limit that no rate could pass."""
        fitting = self.report.requests - self.report.failures.get(TOO_LONG, 0)
        return fitting < TARGET_ATTAINMENT * self.report.requests - 1e-6

    @property
    def is_too_short(self) -> bool:
        """Whether the workload was too short to show that this rate can be kept up."""
        return self.rate > 0 and _arrivals_in_objectives(self.report, self.rate) < _SHORT_RUN


def search_goodput(
    run: Callable[[float], BenchReport],
    start_rate: float,
    *,
    tolerance: float = 0.05,
    repeats: int = 1,
    max_runs: int = 16,
    min_rate: float = 0.0,
    max_rate: float = math.inf,
) -> Goodput:
    """Ends once the rates that pass and miss are within `tolerance` of each other.

    Where runs are noisy, each of those two must also have been run `repeats` times.
    """
    trials: list[GoodputTrial] = []
    rate: float | None = min(max(start_rate, min_rate), max_rate)
    while rate is not None and len(trials) < max_runs:
        trials.append(GoodputTrial(rate, run(rate)))
        rate = _next_rate(estimate_goodput(trials), tolerance, repeats, min_rate, max_rate)
    return msgspec.structs.replace(estimate_goodput(trials), settled=rate is None)


def estimate_goodput(trials: Sequence[GoodputTrial]) -> Goodput:
    """Estimates goodput from one or more runs, at any rates."""
    passed_at, missed_at = _bracket(trials)
    if passed_at is None:
        return Goodput(0.0, None, missed_at, "upper", list(trials))
    if missed_at is None:
        return Goodput(passed_at, passed_at, None, "lower", list(trials))
    rate = passed_at * (missed_at / passed_at) ** (_crossing(trials, passed_at, missed_at) or 0.0)
    return Goodput(rate, passed_at, missed_at, None, list(trials))


def _next_rate(
    found: Goodput, tolerance: float, repeats: int, min_rate: float, max_rate: float
) -> float | None:
    low, high, report = found.passed_at, found.missed_at, found.report
    runs = collections.Counter(trial.rate for trial in found.trials)
    if low is not None and high is not None:
        # If the last two runs both moved one end, the other may be one unlucky run: repeat it.
        passes = {trial.rate <= low for trial in found.trials[-2:]}
        if len(passes) == 1 and runs[unmoved := high if passes.pop() else low] < repeats:
            return unmoved
        if high > low * (1 + tolerance) * (1 + 1e-9):
            return _between(found.trials, low, high, tolerance)
    elif low is not None:
        if low < max_rate and _arrivals_in_objectives(report, low) > 0.1:
            return min(max_rate, low * _step(1 / max(report.slo_scale or 1.0, 1e-9)))
    elif high is not None:
        is_idle = report.completed and high * (report.latency.mean or 0.0) < _IDLE_CONCURRENCY
        if high > min_rate and not (is_idle or found.is_over_length_limit):
            return max(min_rate, high / _step(report.slo_scale or math.inf))
    unsure = [rate for rate in (low, high) if rate is not None and runs[rate] < repeats]
    return min(unsure, key=runs.__getitem__, default=None)


def _step(slack: float) -> float:
    return min(_MAX_STEP, max(_MIN_STEP, slack))


def _between(trials: Sequence[GoodputTrial], low: float, high: float, tolerance: float) -> float:
    """Near the expected crossing, yet far enough from both ends to be worth a run."""
    crossing = _crossing(trials, low, high)
    margin = min(0.5, max(0.25, math.log1p(tolerance) / math.log(high / low)))
    share = 0.5 if crossing is None else min(1 - margin, max(margin, crossing))
    return low * math.pow(high / low, share)


def _crossing(trials: Sequence[GoodputTrial], low: float, high: float) -> float | None:
    """How far from `low` to `high`, on a log scale, the objectives stop being met."""
    below, above = (
        statistics.median(each.report.slo_scale or math.inf for each in trials if each.rate == rate)
        for rate in (low, high)
    )
    if not below <= 1 < above < math.inf:
        return None
    return math.log(below) / math.log(below / above)


def _bracket(trials: Sequence[GoodputTrial]) -> tuple[float | None, float | None]:
    """The highest rate that passes and the lowest that misses, after isotonic regression."""
    by_rate = collections.defaultdict(list)
    for trial in trials:
        by_rate[trial.rate].append(trial.report.attainment)
    pools: list[tuple[list[float], list[float]]] = []
    for rate in sorted(by_rate):
        rates, shares = [rate], by_rate[rate]
        while pools and statistics.fmean(pools[-1][1]) < statistics.fmean(shares):
            earlier_rates, earlier_shares = pools.pop()
            rates, shares = earlier_rates + rates, earlier_shares + shares
        pools.append((rates, shares))
    passed = [
        rate
        for rates, shares in pools
        if statistics.fmean(shares) >= TARGET_ATTAINMENT - 1e-9
        for rate in rates
    ]
    return max(passed, default=None), min(by_rate.keys() - passed, default=None)


def _arrivals_in_objectives(report: BenchReport, rate: float) -> float:
    return report.requests / rate / max(report.objectives.ttft_s, 1e-9)
