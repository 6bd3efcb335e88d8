"""Whole steps, sampling included, as shares of the limits measured on the same GPU."""

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.harness import Case, Harness
from benchmarks.gpu.results import Figure
from benchmarks.gpu.timing import Limits, measure_limits

_BANDWIDTH_TARGET, _MATRIX_TARGET = 80, 70  # percent, for unquantised weights


def run(bench: Bench) -> None:
    if cases := step_cases(bench):
        limits = measure_limits(bench)
        record_steps(bench, Harness(bench.source, bench.device, cases), cases, limits)


def step_cases(bench: Bench, label: str = "") -> list[Case]:
    batch, context, prompt = map(bench.scaled, (64, 1024, 4096))
    cases = [
        *(Case(f"{label}decode {count}x{context}", [context] * count) for count in (1, batch)),
        Case(f"{label}prefill {prompt}", prompts=[(0, prompt)]),
    ]
    return [case for case in cases if bench.wants(case.name)]


def record_steps(
    bench: Bench,
    harness: Harness,
    cases: list[Case],
    limits: Limits,
    matrix_target: int = _MATRIX_TARGET,
) -> None:
    for case in cases:
        step = harness.time(case)
        least_seconds, unit, target = (
            (limits.matrix_seconds, "% of matrix peak", matrix_target)
            if case.prompts
            else (limits.memory_seconds, "% of bandwidth", _BANDWIDTH_TARGET)
        )
        share = 100 * least_seconds(harness.model, step.chunks) / step.seconds
        is_quantised = harness.model.any_quantization or harness.model.kv_quantization
        at_least = None if is_quantised else target
        bench.record(Figure(case.name, share, unit, at_least, note=f"{1e3 * step.seconds:.2f} ms"))
