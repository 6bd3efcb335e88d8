"""The runs of `bench serve`: a single run or a goodput search, with progress and Ctrl-C."""

import argparse
import asyncio
import logging

import msgspec

import splitserve
from splitserve.bench.goodput import Goodput, GoodputTrial, estimate_goodput, search_goodput
from splitserve.bench.load.run import LoadRun
from splitserve.bench.load.target import Target
from splitserve.bench.report import BenchReport, RequestResult
from splitserve.bench.workloads.requests import Workload
from splitserve.cli.output.reports import print_report
from splitserve.config.slo import SLOConfig
from splitserve.frontend.progress import progress_bar

logger = logging.getLogger("splitserve")

# Each run at a lower rate takes longer, so the search goes only this far below its start.
_LOWEST_SHARE_OF_START = 1 / 16


class _SearchEndedError(Exception):
    def __init__(self, report: BenchReport) -> None:
        self.report = report


class BenchRunner:
    """Each run has fresh prompts, so that a prefix cache can't speed up the later ones."""

    def __init__(
        self,
        runner: asyncio.Runner,
        target: Target,
        workload: Workload,
        objectives: SLOConfig,
        seed: int,
    ) -> None:
        self.target = target
        self.workload = workload
        self.seed = seed
        self.signal_number: int | None = None
        self._runner = runner
        self._objectives = objectives
        self._runs = 0
        self._task: asyncio.Task[None] | None = None

    def interrupt(self, signal_number: int) -> None:
        self.signal_number = signal_number
        if self._task is not None:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def run(self, rate: float | None = None) -> BenchReport:
        workload = self.workload if rate is None else self.workload.at_rate(rate)
        count, span_s = len(workload.requests), workload.requests[-1].arrival_s
        logger.info("%s", f"requests to send: {count:,}, over {span_s:,.1f} s")
        missed = 0

        def count_result(result: RequestResult) -> None:
            nonlocal missed
            missed += result.scale_needed(self._objectives) > 1
            advance(note=f"{missed} missed, {run.in_flight} in flight")

        # Far apart, so that a search with the next seed shares no prompt with this one.
        seed = self.seed + (self._runs << 64)
        run = LoadRun(self.target, workload, self._objectives, seed, count_result)
        self._runs += 1
        with progress_bar("requests", count) as advance:
            loop = self._runner.get_loop()
            self._task = loop.create_task(run.send_all())
            if self.signal_number is not None:
                self._task.cancel()
            loop.run_until_complete(asyncio.wait([self._task]))
        task, self._task = self._task, None
        if not task.cancelled():
            task.result()
        return run.report()

    def search(self, arguments: argparse.Namespace) -> tuple[BenchReport, Goodput | None]:
        trials: list[GoodputTrial] = []

        def trial(rate: float) -> BenchReport:
            report = self.run(rate)
            # With the server gone, ever slower runs would only use up the user's time.
            if self.signal_number is not None or not report.completed:
                raise _SearchEndedError(report)
            logger.info("%s", f"{report.attainment:.1%} attainment at {rate:.3g} requests/s")
            trials.append(GoodputTrial(rate, report))
            return report

        start = arguments.rate or self.workload.rate or 1.0
        warnings = []
        try:
            goodput = search_goodput(
                trial,
                start,
                tolerance=arguments.tolerance,
                repeats=arguments.repeats,
                max_runs=arguments.max_runs,
                min_rate=start * _LOWEST_SHARE_OF_START,
            )
            if not goodput.settled:
                warnings.append("the search is unfinished, since it reached --max-runs")
        except _SearchEndedError as ended:
            cause = next(iter(ended.report.failures), "")
            why = "it was interrupted" if self.signal_number else f"a whole run failed: {cause}"
            warnings.append(f"the search is unfinished, since {why}")
            if not trials:
                warnings += ended.report.warnings
                return msgspec.structs.replace(ended.report, warnings=tuple(warnings)), None
            goodput = estimate_goodput(trials)
        return _with_bracket_warnings(goodput, warnings), goodput

    def print_report(self, report: BenchReport, goodput: Goodput | None, *, as_json: bool) -> None:
        about = {
            "splitserve_version": splitserve.__version__,
            "url": self.target.endpoint.url,
            "model": self.target.model,
            "prompt_format": self.target.prompt_format,
            "workload": self.workload.name,
            "seed": self.seed,
            "interrupted": self.signal_number is not None,
        }
        print_report(report, as_json=as_json, goodput=goodput, extra=about)
        if as_json:
            for warning in report.warnings:
                logger.warning("warning: %s", warning)


def _with_bracket_warnings(goodput: Goodput, warnings: list[str]) -> BenchReport:
    """The report at the goodput, plus the warnings of the run that missed just above it."""
    report = goodput.report
    above = [each for each in goodput.trials if each.rate == goodput.missed_at]
    for trial in above[-1:]:
        new = [each for each in trial.report.warnings if each not in report.warnings]
        warnings = [*(f"at {trial.rate:.3g} requests/s, {each}" for each in new), *warnings]
    return msgspec.structs.replace(report, warnings=(*report.warnings, *warnings))
