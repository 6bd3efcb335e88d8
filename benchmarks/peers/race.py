"""Which run comes next, when many systems' goodputs are sought and time is short.

A ratio needs only each side's best, so rivals race: nobody is run below a rate that a rival has
passed, and one that misses that rate twice is out. The highest rate goes first, since runs are
shorter there and a miss ends early.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from splitserve.bench.goodput import GoodputTrial, estimate_goodput
from splitserve.bench.report import TARGET_ATTAINMENT
from splitserve.bench.workloads.requests import Workload
from splitserve.config.slo import SLOConfig

# Rates lie on one grid, so that systems meet at the same rates and runs repeat exactly.
_GRID = 2 ** (1 / 8)
_STRIDE = 4  # grid steps, until one rate has passed and one has missed
_MOST_STRIDES_DOWN = 5
_REPEATS = 2
_MOST_RUNS = 14
_FIRST_LOAD = 0.7  # of the rate that would keep the system always busy
# Arrivals last this many TTFT objectives, so that a backlog has time to show.
_LEAST_OBJECTIVES = 12


def first_rate(
    workload: Workload, prefill_rate: float, streams_rate: float, streams: tuple[int, int, int]
) -> float:
    """A guess, from a system's tokens a second in two other rows."""
    _, prompt, output = streams
    output_token_s = max(0.0, 1 / streams_rate - prompt / output / prefill_rate)
    return _FIRST_LOAD / statistics.fmean(
        request.prompt_tokens / prefill_rate + request.output_tokens * output_token_s
        for request in workload.requests
    )


def run_at(workload: Workload, rate: float, objectives: SLOConfig) -> Workload:
    """Whole laps, so that every system meets the same mix of lengths and bursts at any rate."""
    size = len(workload.requests)
    laps = math.ceil(rate * objectives.ttft_s * _LEAST_OBJECTIVES / size)
    return workload.at_rate(rate).resized(size * laps)


def next_run(
    trials: Mapping[str, Sequence[GoodputTrial]], first_rates: Mapping[str, float]
) -> tuple[str, float] | None:
    """Among the rivals in `first_rates`, who runs and at what rate. None once all is settled."""
    passed = {name: estimate_goodput(each).passed_at for name, each in trials.items() if each}
    wanted = {}
    for name, first_rate in first_rates.items():
        bar = max((passed.get(rival) or 0.0 for rival in first_rates if rival != name), default=0.0)
        if rate := _next_rate(trials.get(name, ()), first_rate, bar):
            wanted[name] = rate
    return max(wanted.items(), key=lambda item: item[1], default=None)


def _next_rate(trials: Sequence[GoodputTrial], first_rate: float, bar: float) -> float | None:
    if not trials:
        return max(_rate(_place(first_rate)), bar)
    if len(trials) >= _MOST_RUNS:
        return None
    found = estimate_goodput(trials)
    low, high = found.passed_at, found.missed_at
    if high is None:
        return max(_rate(_place(found.rate) + _STRIDE), bar)
    if high <= bar:
        misses = [each for each in trials if each.report.attainment < TARGET_ATTAINMENT]
        return bar if sum(each.rate <= bar for each in misses) < _REPEATS else None
    if low is None:
        lower = _place(high) - _STRIDE
        is_hopeless = lower < _place(first_rate) - _STRIDE * _MOST_STRIDES_DOWN
        return None if is_hopeless else max(_rate(lower), bar)
    if _place(high) - _place(low) > 1:
        return max(_rate((_place(low) + _place(high)) // 2), bar)
    runs = {rate: sum(each.rate == rate for each in trials) for rate in (high, low)}
    return next((rate for rate, count in runs.items() if count < _REPEATS), None)


def _place(rate: float) -> int:
    return round(math.log(rate, _GRID))


def _rate(place: int) -> float:
    return _GRID**place
