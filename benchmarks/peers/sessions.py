"""One server's agent sessions. They go on from run to run, since histories are slow to compute."""

import math
import secrets
import time

from benchmarks.peers.rows import SessionState, TimedRequests, open_loop, sending
from splitserve.bench.report import BenchReport, RequestResult, score
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.sessions import Histories
from splitserve.bench.workloads.synthetic import AGENT, synthetic
from splitserve.config.slo import SLOConfig

POOLS_IN_WORKING_SET = 5
_TURNS = 20_000


def agent_workload(pool_tokens: int, scale: float, seed: int = 0) -> Workload:
    working_set = POOLS_IN_WORKING_SET * pool_tokens
    return synthetic(AGENT, _TURNS, seed=seed, working_set_tokens=working_set).scaled(scale, scale)


class Sessions:
    def __init__(self, workload: Workload, objectives: SLOConfig) -> None:
        self._workload, self._objectives = workload, objectives
        self._state = SessionState(secrets.randbits(32), Histories())

    async def send_histories(self, url: str) -> None:
        """Of the sessions that are open at the start."""
        async with sending(url, self._state) as sent:
            for request in self._state.histories.earlier_turns(self._workload.requests):
                await _complete(sent, request)
        self._state.sent = 0

    async def one_client(self, url: str, turns: int) -> BenchReport:
        async with sending(url, self._state) as sent:
            results = [await _complete(sent, each) for each in self._next(turns).requests]
        return score(results, self._objectives, None)

    async def at_rate(self, url: str, rate: float, seconds: float, fewest: int) -> BenchReport:
        turns = self._next(max(fewest, math.ceil(rate * seconds))).at_rate(rate)
        return await open_loop(url, turns, self._objectives, self._state)

    def _next(self, count: int) -> Workload:
        """A run that ended early leaves its unsent turns to the next."""
        turns = self._workload.requests[self._state.sent :][:count]
        return self._workload.with_requests(list(turns))


async def _complete(sent: TimedRequests, request: WorkloadRequest) -> RequestResult:
    timed = sent.send(request, time.perf_counter())
    await timed.task
    return timed.outcome
