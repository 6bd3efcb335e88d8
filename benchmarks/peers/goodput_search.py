"""Chooses the next run when several systems' goodputs are searched for in limited time.

A ratio needs only the best system of each side. So no system is run below a rate that a competitor
has passed, and one that misses that rate twice is dropped. The highest rate goes first, since runs
are shorter there and a miss ends early.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from splitserve.bench.goodput import GoodputTrial, estimate_goodput
from splitserve.bench.report import TARGET_ATTAINMENT
from splitserve.bench.workloads.requests import Workload
from splitserve.config.slo import SLOConfig

# Rates lie on one grid, so that systems are run at the same rates and runs repeat exactly.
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
    """Repeats it whole, so that every rate has the same mix of lengths and bursts."""
    size = len(workload.requests)
    repeats = math.ceil(rate * objectives.ttft_s * _LEAST_OBJECTIVES / size)
    return workload.at_rate(rate).resized(size * repeats)


def grid_rate_under(rate: float) -> float:
    return _rate(math.floor(math.log(rate, _GRID)))


def next_run(
    trials: Mapping[str, Sequence[GoodputTrial]], first_rates: Mapping[str, float]
) -> tuple[str, float] | None:
    """Among the competitors in `first_rates`, the next to run and its rate. None when done."""
    passed = {name: estimate_goodput(each).passed_at for name, each in trials.items() if each}
    wanted = {}
    for name, first_rate in first_rates.items():
        to_beat = max(
            (passed.get(competitor) or 0.0 for competitor in first_rates if competitor != name),
            default=0.0,
        )
        if rate := _next_rate(trials.get(name, ()), first_rate, to_beat):
            wanted[name] = rate
    return max(wanted.items(), key=lambda item: item[1], default=None)


def _next_rate(trials: Sequence[GoodputTrial], first_rate: float, to_beat: float) -> float | None:
    if not trials:
        return max(_rate(_grid_index(first_rate)), to_beat)
    if len(trials) >= _MOST_RUNS:
        return None
    found = estimate_goodput(trials)
    low, high = found.passed_at, found.missed_at
    if high is None:
        return max(_rate(_grid_index(found.rate) + _STRIDE), to_beat)
    if high <= to_beat:
        misses = [each for each in trials if each.report.attainment < TARGET_ATTAINMENT]
        return to_beat if sum(each.rate <= to_beat for each in misses) < _REPEATS else None
    if low is None:
        lower = _grid_index(high) - _STRIDE
        is_far_too_slow = lower < _grid_index(first_rate) - _STRIDE * _MOST_STRIDES_DOWN
        return None if is_far_too_slow else max(_rate(lower), to_beat)
    if _grid_index(high) - _grid_index(low) > 1:
        return max(_rate((_grid_index(low) + _grid_index(high)) // 2), to_beat)
    runs = {rate: sum(each.rate == rate for each in trials) for rate in (high, low)}
    return next((rate for rate, count in runs.items() if count < _REPEATS), None)


def _grid_index(rate: float) -> int:
    return round(math.log(rate, _GRID))


def _rate(index: int) -> float:
    return _GRID**index
