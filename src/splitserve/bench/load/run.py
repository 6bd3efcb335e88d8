"""One open-loop run: each request leaves at its time, however the earlier ones are doing.

Latency counts from when a request was due, so a late client can only make the server look worse,
and the report says when that happened. With `max_concurrency` the loop is closed instead: that many
clients each send the next request as soon as their last has ended.

A session's turn is due no earlier than the end of the turn before. Sessions that begin part-way
have their histories sent before the clock starts.
"""

import asyncio
import contextlib
import errno
import os
import re
import time
from array import array
from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from splitserve.bench.load.http import ServerTimeoutError
from splitserve.bench.load.stream import CompletionStream
from splitserve.bench.load.target import Target
from splitserve.bench.load.usage_check import UsageCheck
from splitserve.bench.report import TOO_LONG, BenchReport, RequestResult, latency_stats, score
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.sessions import Histories
from splitserve.config.slo import SLOConfig
from splitserve.errors import PeerError
from splitserve.protocol.request import Phases

# The prompt is made and the connection opened this much early, which keeps both out of TTFT.
_LEAD_S = 0.25
_WATCH_INTERVAL_S = 0.05
_BURST = 256  # requests that may start before tokens are read again
_MAX_CAUSES = 64
_OUT_OF_SOCKETS = tuple(map(os.strerror, (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)))


class LoadRun:
    """`await run.send_all()`, and then `run.report()`, even if that was cancelled."""

    def __init__(
        self,
        target: Target,
        workload: Workload,
        objectives: SLOConfig,
        seed: int,
        on_result: Callable[[RequestResult], object] = lambda result: None,
        max_concurrency: int | None = None,
        histories: Histories | None = None,  # to go on with an earlier run's sessions and seed
    ) -> None:
        # In order of ending. Lengths are the server's counts.
        self.results: list[RequestResult] = []
        self.in_flight = 0
        self._target = target
        self._workload = workload
        self._objectives = objectives
        self._seed = seed
        self._on_result = on_result
        self._max_concurrency = max_concurrency
        self._lead_s = 0.0 if max_concurrency else _LEAD_S
        self._start = 0.0
        self._histories = histories or Histories()
        self._last_turns: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._unsent_histories = self._made_up_answers = 0
        self._causes: dict[str, str] = {}
        self._usage_check = UsageCheck()
        self._lateness_s = array("f")
        self._stalls_s = array("f")
        self._cpu_share = 0.0

    async def send_all(self) -> None:
        await self._send_histories()
        self._start = time.perf_counter() + self._lead_s
        cpu_start_s, watcher = time.thread_time(), asyncio.create_task(self._watch_loop())
        clients = asyncio.Semaphore(self._max_concurrency or len(self._workload.requests))
        try:
            async with asyncio.TaskGroup() as tasks:
                for count, request in enumerate(self._workload.requests):
                    if count % _BURST == 0:
                        await asyncio.sleep(0)
                    if not self._max_concurrency:
                        await _sleep_until(self._start + request.arrival_s - _LEAD_S)
                    if self._workload.is_too_long(request):
                        self._record(RequestResult(request, error=TOO_LONG))
                    else:
                        await clients.acquire()
                        sending = tasks.create_task(self._send_in_turn(request))
                        sending.add_done_callback(lambda _: clients.release())
        finally:
            watcher.cancel()
            wall_s = time.perf_counter() - self._start + self._lead_s
            self._cpu_share = (time.thread_time() - cpu_start_s) / wall_s

    def report(self) -> BenchReport:
        rate = None if self._max_concurrency else self._workload.rate
        report = score(self.results, self._objectives, rate)
        warnings = [*self._client_warnings(report), *self._usage_check.warnings()]
        if self._unsent_histories:
            warnings.append(f"{self._unsent_histories:,} sessions' histories failed before the run")
        if self._made_up_answers:
            warnings.append(
                f"{self._made_up_answers:,} answers came without token ids, so later turns have "
                "made-up ones; use --prompt-format text"
            )
        if left := len(self._workload.requests) - len(self.results):
            warnings.append(f"interrupted: {left:,} requests, unsent or unfinished, are left out")
        return msgspec.structs.replace(
            report, max_concurrency=self._max_concurrency, warnings=tuple(warnings)
        )

    async def _send_histories(self) -> None:
        """One at a time, so that none waits long enough to time out."""
        fitting = [each for each in self._workload.requests if not self._workload.is_too_long(each)]
        for request in self._histories.earlier_turns(fitting):
            stream = CompletionStream(request.output_tokens)
            try:
                connection = await self._target.endpoint.connect(self._target.timeout_s)
                await connection.send(self._target.message(request, self._seed), stream.feed)
            except ServerTimeoutError:
                self._unsent_histories += 1
                return
            except PeerError:
                self._unsent_histories += 1
            self._histories.add(request, stream.token_ids, "".join(stream.texts))

    async def _send_in_turn(self, request: WorkloadRequest) -> None:
        if (key := request.session_key) and (task := asyncio.current_task()):
            before, self._last_turns[key] = self._last_turns.get(key), task
            if before and not before.done():
                await asyncio.wait([before])
                now_s = time.perf_counter() - self._start
                request = request.arriving_at(max(request.arrival_s, now_s))
        await self._send(request)

    async def _send(self, request: WorkloadRequest) -> None:
        message = self._target.message(request, self._seed, self._histories.of(request))
        if self._max_concurrency:
            request = request.arriving_at(time.perf_counter() - self._start)
        due, stream = self._start + request.arrival_s, CompletionStream(request.output_tokens)
        self.in_flight += 1
        try:
            began = time.perf_counter()
            connection = await self._target.endpoint.connect(self._target.timeout_s)
            with contextlib.closing(connection):
                # A server that is slow to accept is no fault of the client's.
                ready = max(due, time.perf_counter() - max(0.0, began - due))
                await _sleep_until(due)
                self._lateness_s.append(time.perf_counter() - ready)
                await connection.send(message, stream.feed)
            result = self._completed(request, stream, due)
        except PeerError as error:
            result = RequestResult(request, error=self._cause(str(error)))
        except asyncio.CancelledError:
            # Leaving out a request that has already missed would overstate attainment.
            first = stream.times[0] if stream.times else time.perf_counter()
            if first - due > self._objectives.ttft_s:
                self._record(RequestResult(request, error="interrupted after missing its TTFT"))
            raise
        finally:
            self.in_flight -= 1
        self._record(result)

    def _completed(
        self, request: WorkloadRequest, stream: CompletionStream, due: float
    ) -> RequestResult:
        count, times = stream.tokens()
        prompt_tokens = stream.usage.prompt_tokens or request.prompt_tokens
        served = msgspec.structs.replace(request, prompt_tokens=prompt_tokens, output_tokens=count)
        self._usage_check.add(request, served, stream, len(times))
        seconds, phases = stream.usage.phase_seconds, None
        if seconds and seconds.keys() >= set(Phases._fields):
            phases = Phases(*(seconds[name] for name in Phases._fields))
        gaps_s = array("f", np.diff(times).astype(np.float32).tobytes())
        if request.session_key:
            self._histories.add(request, stream.token_ids, "".join(stream.texts))
            self._made_up_answers += self._target.prompt_format == "ids" and not stream.token_ids
        ttft_s, latency_s, cached = times[0] - due, times[-1] - due, stream.usage.cached_tokens
        return RequestResult(served, ttft_s, latency_s, gaps_s, phases, cached_tokens=cached)

    def _record(self, result: RequestResult) -> None:
        self.results.append(result)
        self._on_result(result)

    def _cause(self, message: str) -> str:
        """Groups error messages that differ only in numbers and ids under the first one seen."""
        kind = message[:8] + re.sub(r"[\w-]*\d[\w-]*", "", message[8:])
        if kind not in self._causes and len(self._causes) == _MAX_CAUSES:
            return "other causes"
        return self._causes.setdefault(kind, message)

    async def _watch_loop(self) -> None:
        """Measures event loop lag, since tokens that come during a stall are timed late."""
        while True:
            due = time.perf_counter() + _WATCH_INTERVAL_S
            await asyncio.sleep(_WATCH_INTERVAL_S)
            self._stalls_s.append(time.perf_counter() - due)

    def _client_warnings(self, report: BenchReport) -> Iterator[str]:
        late, stalls, signs = latency_stats(self._lateness_s), latency_stats(self._stalls_s), []
        if (late.p90 or 0) > max(0.005, 0.1 * (report.ttft.p50 or 0)):
            signs.append(f"a tenth of the requests left over {1e3 * (late.p90 or 0):,.0f} ms late")
        if (stalls.max or 0) > max(0.1, 0.25 * self._objectives.ttft_s):
            signs.append(f"it stalled for {1e3 * (stalls.max or 0):,.0f} ms")
        elif (stalls.p90 or 0) > max(0.005, 0.5 * (report.tpot.p50 or 0)):
            signs.append(f"it often read tokens {1e3 * (stalls.p90 or 0):,.0f} ms late")
        if self._cpu_share > 0.8:
            signs.append(f"it used {self._cpu_share:.0%} of a core")
        if any(cause.endswith(_OUT_OF_SOCKETS) for cause in report.failures):
            signs.append("it ran out of sockets")
        if signs:
            yield (
                f"the client was a bottleneck: {', and '.join(signs)}. The server may be better "
                "than these figures; give the client a core or a machine of its own"
            )


async def _sleep_until(when: float) -> None:
    """Never wakes early, as a loop with a coarse clock may."""
    while (left_s := when - time.perf_counter()) > 0:
        await asyncio.sleep(left_s)
