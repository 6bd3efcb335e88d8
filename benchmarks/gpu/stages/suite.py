"""The tests that need a GPU: in parallel, and then one at a time those that need all of it."""

import os
from collections import Counter

import pytest

from benchmarks.gpu.bench import Bench, SkippedError
from benchmarks.gpu.results import Figure
from splitserve.backends.cpu.isa import available_isas

_PATHS = ("tests/backends", "tests/transport", "--ignore=tests/backends/cpu")
# These import the C++ extension, or compare with the back end that is built on it.
_NATIVE_PATHS = (
    "tests/models/test_experts.py",
    "tests/models/test_families.py",
    "tests/models/test_quantization.py",
    "tests/frontend/test_deployment_invariance.py",
)
_MOST_PROCESSES = 12  # each has a CUDA context, and some start workers


def run(bench: Bench) -> None:
    if not bench.on_gpu:
        raise SkippedError("`make test-heavy` runs these tests under the interpreter")
    tally, cores = _Tally(bench), len(os.sched_getaffinity(0))
    picks = ["-k", " or ".join(bench.settings.picks)] if bench.settings.picks else []
    paths = (*_PATHS, *(_NATIVE_PATHS if available_isas() else ()))
    # The second also has a process of its own, so that this one never holds any of the GPU.
    for marks, processes in (("not whole_gpu", min(cores, _MOST_PROCESSES)), ("whole_gpu", 1)):
        flags = ["-m", f"gpu and {marks}", "-n", str(processes), "--dist", "worksteal", *picks]
        output = ["-q", "--tb=short", "--show-capture=log", "-p", "no:cacheprovider"]
        status = pytest.main([*flags, *output, "--durations=5", *paths], plugins=[tally])
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            tally.counts["failed"] = max(tally.counts["failed"], 1)
    tally.record()


class _Tally:
    """A pytest plugin. It records each test as it ends, since the time may run out."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self.counts = bench, Counter[str]()
        self._failures: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._count(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._count(report)

    def record(self) -> None:
        passed, failed, skipped = (self.counts[each] for each in ("passed", "failed", "skipped"))
        for figure in (
            Figure("passed", passed, "tests", at_least=1, is_check=True, note=f"{skipped} skipped"),
            Figure(
                "failed", failed, "tests", at_most=0, is_check=True, note=self._first_failures()
            ),
        ):
            self._bench.record(figure, quiet=True)

    def _count(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        self.counts[report.outcome] += 1
        if report.failed:
            self._failures.append(report.nodeid.rpartition("/")[2])
            self._bench.log(f"FAILED {report.nodeid}\n{report.longreprtext[-1500:]}")
        self.record()

    def _first_failures(self) -> str:
        return " ".join(self._failures[:3])
