"""Load any OpenAI-compatible server, and report its latency, throughput and attainment."""

import argparse
import asyncio
import gc
import logging
import math
import os
import resource
import secrets
from typing import TYPE_CHECKING

import splitserve
from splitserve.cli import flags, plots, signals, workload_flags
from splitserve.cli.progress import progress_bar
from splitserve.cli.workload_flags import positive_number, whole_number
from splitserve.spec.errors import ConfigError
from splitserve.workload.requests import MAX_TOKENS, Workload

if TYPE_CHECKING:
    from splitserve.planning.load.target import Target
    from splitserve.workload.goodput import Goodput, Trial
    from splitserve.workload.report import Objectives, Outcome, Report

logger = logging.getLogger("splitserve")

# Each run at a lower rate takes longer, so the search goes only this far below its start.
_LOWEST_SHARE_OF_START = 1 / 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --url URL [flags]"
    server = parser.add_argument_group("server")
    server.add_argument("--url", required=True, metavar="URL", help="the server's root")
    server.add_argument(
        "--model", metavar="NAME", help="the model to ask for; by default the first of /v1/models"
    )
    server.add_argument(
        "--api-key", metavar="KEY", help="bearer token; by default SPLITSERVE_API_KEY, or none"
    )
    server.add_argument(
        "--max-model-len",
        type=whole_number(2, 2 * MAX_TOKENS),
        metavar="N",
        help="the length limit; by default that of /v1/models, or none",
    )
    server.add_argument(
        "--prompt-format",
        choices=("ids", "text", "chat"),
        metavar="NAME",
        help="ids, text or chat; by default the first that the server accepts",
    )
    server.add_argument(
        "--timeout",
        type=positive_number,
        default=120.0,
        metavar="X",
        help="a request fails after this many seconds without a token (default: 120)",
    )
    workload_flags.add_workload_arguments(parser, preset_requests=100)
    prompts = parser.add_argument_group("prompts")
    prompts.add_argument(
        "--seed",
        type=whole_number(0, 2**63),
        metavar="N",
        help="picks the prompts' contents; by default new ones, which no cache holds",
    )
    prompts.add_argument(
        "--tokenizer", metavar="NAME", help="counts the tokens of a ShareGPT trace's texts"
    )
    flags.add_options(parser, ("ttft_slo", "tpot_slo"))
    search = parser.add_argument_group("goodput")
    search.add_argument(
        "--goodput",
        action="store_true",
        help="search, starting from --rate, for the highest rate with 90%% attainment",
    )
    search.add_argument(
        "--tolerance",
        type=positive_number,
        default=0.1,
        metavar="X",
        help="how close the rates that pass and miss must come (default: %(default)s)",
    )
    search.add_argument(
        "--repeats",
        type=whole_number(1, 100),
        default=2,
        metavar="N",
        help="runs at each of those two rates (default: %(default)s)",
    )
    search.add_argument(
        "--max-runs",
        type=whole_number(1, 1000),
        default=12,
        metavar="N",
        help="most runs in a search (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from splitserve.planning.load.http import Endpoint, printable
    from splitserve.planning.load.target import find_target

    if arguments.goodput and arguments.rate == math.inf:
        raise ConfigError("--goodput starts from a finite --rate")
    key = os.environ.get("SPLITSERVE_API_KEY") or None
    key = key if arguments.api_key is None else arguments.api_key
    endpoint = Endpoint.parse(arguments.url, key and key.strip())
    objectives = workload_flags.objectives(arguments)
    workload = workload_flags.load_workload(arguments)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # a socket a request

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        with progress_bar("trying the server", None):
            target = runner.run(
                find_target(
                    endpoint,
                    model=arguments.model,
                    prompt_format=arguments.prompt_format,
                    timeout_s=arguments.timeout,
                )
            )
        workload = workload_flags.fit_workload(
            workload,
            arguments,
            arguments.max_model_len or target.max_length,
            apply_rate=not arguments.goodput,
        )
        model = printable(target.model)
        logger.info(
            "loading %s at %s with prompts as %s", model, endpoint.url, target.prompt_format
        )
        gc.freeze()  # a full collection over a long trace would stall the client
        seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
        bench = _Bench(runner, target, workload, objectives, seed)
        signals.on_first_signal(bench.interrupt)
        report, goodput = bench.search(arguments) if arguments.goodput else (bench.run(), None)
    _show(arguments, bench, report, goodput)
    if arguments.plot is not None:
        reports = [trial.report for trial in goodput.trials] if goodput else [report]
        runs = {endpoint.url: reports}
        title = f"{model} on {workload.name}"
        plots.plot_attainment(arguments.plot, runs, at_scale={endpoint.url: report}, title=title)
    if bench.signal_number is not None:
        signals.interrupt(bench.signal_number)


class _SearchEndedError(Exception):
    def __init__(self, report: "Report") -> None:
        self.report = report


class _Bench:
    def __init__(
        self,
        runner: asyncio.Runner,
        target: "Target",
        workload: Workload,
        objectives: "Objectives",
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

    def run(self, rate: float | None = None) -> "Report":
        from splitserve.planning.load.run import Run

        workload = self.workload if rate is None else self.workload.at_rate(rate)
        count, span_s = len(workload.requests), workload.requests[-1].arrival_s
        logger.info("%s", f"sending {count:,} requests over {span_s:,.1f} s")
        missed = 0

        def count_outcome(outcome: "Outcome") -> None:
            nonlocal missed
            missed += outcome.scale_needed(self._objectives) > 1
            advance(note=f"{missed} missed, {run.in_flight} in flight")

        # Far apart, so that a search with the next seed shares no prompt with this one.
        seed = self.seed + (self._runs << 64)
        run = Run(self.target, workload, self._objectives, seed, count_outcome)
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

    def search(self, arguments: argparse.Namespace) -> tuple["Report", "Goodput | None"]:
        import msgspec

        from splitserve.workload.goodput import Trial, estimate_goodput, search_goodput

        trials: list[Trial] = []

        def trial(rate: float) -> "Report":
            report = self.run(rate)
            # With the server gone, ever slower runs would only use up the user's time.
            if self.signal_number is not None or not report.completed:
                raise _SearchEndedError(report)
            logger.info("%s", f"{report.attainment:.1%} attainment at {rate:.3g} requests/s")
            trials.append(Trial(rate, report))
            return report

        start = arguments.rate or self.workload.rate or 1.0
        warnings = []
        try:
            search_goodput(
                trial,
                start,
                tolerance=arguments.tolerance,
                repeats=arguments.repeats,
                max_runs=arguments.max_runs,
                min_rate=start * _LOWEST_SHARE_OF_START,
            )
        except _SearchEndedError as ended:
            cause = next(iter(ended.report.failures), "")
            why = "it was interrupted" if self.signal_number else f"a whole run failed: {cause}"
            warnings.append(f"the search is unfinished, since {why}")
            if not trials:
                warnings += ended.report.warnings
                return msgspec.structs.replace(ended.report, warnings=tuple(warnings)), None
        goodput = estimate_goodput(trials)
        return _with_bracket_warnings(goodput, warnings), goodput


def _with_bracket_warnings(goodput: "Goodput", warnings: list[str]) -> "Report":
    """The report at the goodput, with what casts doubt on the run that missed just above it."""
    import msgspec

    report = goodput.report
    above: list[Trial] = [each for each in goodput.trials if each.rate == goodput.missed_at]
    for trial in above[-1:]:
        new = [each for each in trial.report.warnings if each not in report.warnings]
        warnings = [*(f"at {trial.rate:.3g} requests/s, {each}" for each in new), *warnings]
    return msgspec.structs.replace(report, warnings=(*report.warnings, *warnings))


def _show(
    arguments: argparse.Namespace, bench: _Bench, report: "Report", goodput: "Goodput | None"
) -> None:
    from splitserve.cli.reports import print_report

    about = {
        "splitserve_version": splitserve.__version__,
        "url": bench.target.endpoint.url,
        "model": bench.target.model,
        "prompt_format": bench.target.prompt_format,
        "workload": bench.workload.name,
        "seed": bench.seed,
        "interrupted": bench.signal_number is not None,
    }
    print_report(report, as_json=arguments.json, goodput=goodput, extra=about)
    if arguments.json:
        for warning in report.warnings:
            logger.warning("warning: %s", warning)
