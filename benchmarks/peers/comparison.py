"""The whole comparison: start every system, then measure each row on one system at a time."""

import asyncio
import math
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks.cases import StepCase, weight_bytes
from benchmarks.peers import rows
from benchmarks.peers.commands import CommandBuilder
from benchmarks.peers.goodput_search import first_rate, grid_rate_under, next_run, run_at
from benchmarks.peers.model_files import ModelFiles
from benchmarks.peers.oracle import expected_of
from benchmarks.peers.results import Results
from benchmarks.peers.servers import Servers
from benchmarks.peers.sessions import Sessions, agent_workload
from benchmarks.peers.systems import GOODPUT_ROWS, SYSTEMS, HostCpu, System
from benchmarks.peers.table import AGENT_TARGET
from benchmarks.probe import HardwareLimits, HardwareProbe
from splitserve.bench.goodput import GoodputTrial, estimate_goodput
from splitserve.bench.report import BenchReport
from splitserve.bench.workloads.requests import Workload
from splitserve.bench.workloads.synthetic import AGENT, synthetic
from splitserve.models.loader.source import find_model
from splitserve.models.spec import ModelSource

_LONG_PROMPT_INTERVAL_S = 3.0
_BACKGROUND_CONTEXT = 4096
_WARM_UP_TOKENS = 16
_DEFAULT_WORKLOAD = "summary"  # rows with no objectives use its, which are our defaults
_SHARE_OF_ROUNDS = {"one-stream": 1.0, "prefill": 1.0, "streams": 0.6, "interference": 0.2}
# Of the time that is left. Its lower rates make `summary` the slower search.
_SHARE_OF_TIME = {"summary": 0.55, "chat": 1.0}
_TURNS_ALONE = 12
_AGENT_OBJECTIVES = 6  # how long its arrivals last, in TTFT objectives

Work = Callable[[str, str], Awaitable[None]]  # takes a system's name and its address


class Comparison:
    def __init__(
        self,
        results: Results,
        model: ModelSource,
        folder: Path,
        output: Path,
        log_progress: Callable[[str], None],
    ) -> None:
        self._results, self._plan, self._output = results, results.plan, output
        self._log_progress = log_progress
        self._model, files = model.spec, ModelFiles(folder, model)
        if self._plan.gguf:
            self._model = find_model(files.gguf(self._plan.gguf)).spec
        workloads = (self._workload(row) for row in GOODPUT_ROWS if row in self._plan.rows)
        drawn = (r.prompt_tokens + r.output_tokens for each in workloads for r in each.requests)
        expected = expected_of(model, folder)
        longest = max(self._plan.longest, len(expected.prompt) + expected.tokens, *drawn)
        self._disk = tempfile.TemporaryDirectory(dir=folder)
        commands = CommandBuilder(files, HostCpu.here(), self._plan, longest, Path(self._disk.name))
        self._servers = Servers(commands, expected, results, log_progress)
        self._probe = HardwareProbe(
            results.cores, "bfloat16", weight_bytes(self._model, "bfloat16")
        )

    def run(self) -> None:
        try:
            for name in self._plan.systems:
                if name not in self._results.failures:
                    self._start(SYSTEMS[name], _DEFAULT_WORKLOAD)
            self._run_rounds()
            if self._plan.has_sessions:
                self._search_agent_goodputs()
            else:
                self._search_goodputs()
            self._results.is_complete = True
        finally:
            self._servers.close()
            self._disk.cleanup()

    def _start(self, system: System, objectives_of: str) -> None:
        self._log_progress(f"starting {system.name}")
        self._servers.start(system, objectives_of)
        if not self._plan.has_sessions:  # whose histories warm it up
            self._run_alone(system.name, self._warm_up)

    def _run_alone(self, name: str, work: Work) -> None:
        self._servers.run_alone(name, lambda url: asyncio.run(work(name, url)))
        self._results.save(self._output)

    def _systems_in(self, row: str) -> list[str]:
        running = (name for name in self._plan.systems if name in self._servers)
        return [name for name in running if row in SYSTEMS[name].rows and row in self._plan.rows]

    def _run_rounds(self) -> None:
        works: dict[str, Work] = {
            "one-stream": self._one_stream,
            "prefill": self._prefill,
            "streams": self._streams,
            "interference": self._interference,
        }
        # The probed peak is that of floats.
        probed = ("one-stream",) if self._plan.gguf else ("one-stream", "prefill")
        for row, work in works.items():
            for number in range(math.ceil(self._plan.rounds * _SHARE_OF_ROUNDS[row] - 1e-9)):
                # Back and forth, so that a steady drift of the machine favours nobody.
                for name in self._systems_in(row)[:: -1 if number % 2 else 1]:
                    if name == "auto" and row in probed:
                        self._run_with_probes(name, row, work)
                    else:
                        self._run_alone(name, work)

    def _run_with_probes(self, name: str, row: str, work: Work) -> None:
        before = self._probe.measure()
        self._run_alone(name, work)
        after = self._probe.measure()
        if name not in self._servers:
            return
        # The higher of the two, since a limit that is too low would flatter us.
        limits = HardwareLimits(
            max(before.bytes_per_s, after.bytes_per_s), max(before.flops_per_s, after.flops_per_s)
        )
        if row == "prefill":
            tokens = self._plan.prefill
            key, limit = "peak", limits.flops_per_s
            per_token = StepCase(row, 1, tokens, tokens).flops(self._model) / tokens
        else:
            prompt, output = self._plan.one_stream
            key, limit = "read bandwidth", limits.bytes_per_s
            per_token = StepCase(row, 1, 1, prompt + output // 2).size_bytes(
                self._model, "bfloat16"
            )
        tokens_per_s = self._results.samples[row][name][-1]
        self._results.add(key, name, limit)
        self._results.add(f"share of {key}", name, tokens_per_s * per_token / limit)

    def _record(self, figure: str, name: str, *values: float) -> None:
        self._results.add(figure, name, *values)
        self._log_progress(f"{figure}, {name}: {', '.join(f'{value:.0f}' for value in values)}")

    async def _warm_up(self, name: str, url: str) -> None:
        plan = self._plan
        if plan.gguf:  # these models are slow, and nothing that runs them compiles at length
            count = plan.streams[0] if name in self._systems_in("streams") else 1
            await rows.at_once(url, [(4, 3)] * count)
            return
        await rows.at_once(url, [(plan.prefill, 1)])
        await rows.at_once(url, [(plan.one_stream[0], _WARM_UP_TOKENS)])
        if any(name in self._systems_in(row) for row in ("streams", "interference", *GOODPUT_ROWS)):
            # Streams that end one by one, for the engines that compile for each size of batch.
            count, prompt, _ = plan.streams
            await rows.at_once(url, [(1 + prompt * n // count, 2 * n + 2) for n in range(count)])

    async def _one_stream(self, name: str, url: str) -> None:
        (outcome,) = await rows.at_once(url, [self._plan.one_stream])
        self._record("one-stream", name, 1 / outcome.tpot_s)

    async def _prefill(self, name: str, url: str) -> None:
        self._record("prefill", name, await self._prefill_rate(url))

    async def _streams(self, name: str, url: str) -> None:
        self._record("streams", name, await self._streams_rate(url))

    async def _prefill_rate(self, url: str) -> float:
        (outcome,) = await rows.at_once(url, [(self._plan.prefill, 1)])
        return self._plan.prefill / outcome.ttft_s

    async def _streams_rate(self, url: str) -> float:
        count, prompt, output = self._plan.streams
        outcomes = await rows.at_once(url, [(prompt, output)] * count)
        return count * output / max(outcome.latency_s for outcome in outcomes)

    async def _interference(self, name: str, url: str) -> None:
        interval_s = _LONG_PROMPT_INTERVAL_S * self._plan.time_scale
        room = min(_BACKGROUND_CONTEXT, self._model.max_positions) - rows.BACKGROUND_PROMPT
        found = await rows.interference(url, self._plan.long_prompt, interval_s, room)
        self._record("stall", name, *(1e3 * stall_s for stall_s, _ in found))
        self._record("long-ttft", name, *(1e3 * ttft_s for _, ttft_s in found))

    def _search_goodputs(self) -> None:
        speeds: dict[str, tuple[float, float]] = {}

        async def find_speeds(name: str, url: str) -> None:
            """From its own rows, or else from one try at each."""
            prefill, streams = (
                self._results.samples.get(row, {}).get(name) for row in ("prefill", "streams")
            )
            speeds[name] = (
                statistics.median(prefill) if prefill else await self._prefill_rate(url),
                statistics.median(streams) if streams else await self._streams_rate(url),
            )

        workloads = [row for row in _SHARE_OF_TIME if row in self._plan.rows]
        for name in dict.fromkeys(name for row in workloads for name in self._systems_in(row)):
            self._run_alone(name, find_speeds)
        end = time.monotonic() + 60 * self._plan.goodput_minutes
        for row in workloads:
            for name in self._systems_in(row):
                if row != _DEFAULT_WORKLOAD and SYSTEMS[name].engine == "splitserve":
                    self._start(SYSTEMS[name], row)  # restarted, since objectives are flags
            share = 1.0 if row == workloads[-1] else _SHARE_OF_TIME[row]
            deadline = time.monotonic() + share * (end - time.monotonic())
            workload, streams = self._workload(row), self._plan.streams
            guesses = {name: first_rate(workload, *each, streams) for name, each in speeds.items()}
            for name, rate in self._runs(row, guesses, deadline):
                self._run_alone(name, partial(self._try_rate, row, rate))

    def _search_agent_goodputs(self) -> None:
        workload, objectives = self._workload(AGENT), self._plan.objectives(AGENT)
        sessions = {name: Sessions(workload, objectives) for name in self._systems_in(AGENT)}
        guesses: dict[str, float] = {}

        async def begin(name: str, url: str) -> None:
            await sessions[name].send_histories(url)
            report = await sessions[name].one_client(url, _TURNS_ALONE)
            self._record("lone-ttft", name, 1e3 * report.ttft.p50)
            if report.cached_tokens is not None:
                self._record("reused", name, 100 * report.cached_tokens / report.prompt_tokens)
            guesses[name] = 1 / report.latency.mean

        async def try_rate(rate: float, name: str, url: str) -> None:
            seconds = _AGENT_OBJECTIVES * objectives.ttft_s
            report = await sessions[name].at_rate(url, rate, seconds, self._plan.requests)
            self._record_trial(AGENT, name, rate, report)

        for name in sessions:
            self._run_alone(name, begin)
        deadline = time.monotonic() + 60 * self._plan.goodput_minutes
        # Ours first, until it has a bracket. One short miss of each peer then shows the target.
        for name, rate in self._runs(AGENT, {"auto": guesses.get("auto")}, deadline):
            self._run_alone(name, partial(try_rate, rate))
            trials = self._results.trials[AGENT].get(name)
            if trials and (ours := estimate_goodput(trials)).passed_at:
                guesses |= dict.fromkeys(guesses, grid_rate_under(ours.passed_at / AGENT_TARGET))
                if ours.missed_at:
                    break
        for name, rate in self._runs(AGENT, guesses, deadline):
            self._run_alone(name, partial(try_rate, rate))

    def _runs(
        self, row: str, guesses: Mapping[str, float | None], deadline: float
    ) -> Iterator[tuple[str, float]]:
        """The next system and rate to run, from each side in rotation."""
        trials = self._results.trials.setdefault(row, {})
        is_settled = False
        while not is_settled:
            is_settled = True
            for side in ("peer", "auto", "fixed"):
                first_rates = {
                    name: guess
                    for name in self._systems_in(row)
                    if SYSTEMS[name].side == side and (guess := guesses.get(name))
                }
                if time.monotonic() > deadline:  # every system still gets one run
                    if next_run(trials, first_rates) and row not in self._results.out_of_time:
                        self._results.out_of_time.append(row)
                    first_rates = {n: rate for n, rate in first_rates.items() if n not in trials}
                if run := next_run(trials, first_rates):
                    is_settled = False
                    yield run

    def _workload(self, row: str) -> Workload:
        plan = self._plan
        if row == AGENT:
            return agent_workload(plan.pool_tokens, plan.length_scale, plan.seed)
        workload = synthetic(row, plan.requests, seed=plan.seed)
        return workload.scaled(plan.length_scale, plan.length_scale)

    async def _try_rate(self, row: str, rate: float, name: str, url: str) -> None:
        objectives = self._plan.objectives(row)
        workload = run_at(self._workload(row), rate, objectives)
        self._record_trial(row, name, rate, await rows.open_loop(url, workload, objectives))

    def _record_trial(self, row: str, name: str, rate: float, report: BenchReport) -> None:
        self._results.trials[row].setdefault(name, []).append(GoodputTrial(rate, report))
        met = round(report.attainment * report.requests)
        missed = report.requests - met
        self._log_progress(f"{row}, {name} at {rate:.2f}/s: {met} met, {missed} missed")
