"""The work of each row, sent by the client of `splitserve bench serve` to every system alike."""

import asyncio
import collections
import contextlib
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from benchmarks.peers.install import Unavailable
from splitserve.bench.load.http import Endpoint
from splitserve.bench.load.stream import CompletionStream
from splitserve.bench.load.target import Target
from splitserve.bench.report import TARGET_ATTAINMENT, BenchReport, RequestResult, score
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.sessions import Histories
from splitserve.config.slo import SLOConfig

_SILENCE_S = 300.0
_POLL_S = 0.05
_FIELDS = {
    "ignore_eos": True,
    "skip_special_tokens": False,  # so that every token has text, and is sent at once
    "stream_options": {"include_usage": True},
}
# llama-server gives an answer's token ids only among its debugging fields.
_ANSWER_FIELDS = {"return_token_ids": True, "verbose": True}
_LLAMA_TOKEN = re.compile(rb'"tokens":\[(\d+)\]')
BACKGROUND_STREAMS, BACKGROUND_PROMPT, LONG_PROMPTS = 8, 128, 4


@dataclass
class SessionState:
    seed: int  # of the prompts
    histories: Histories
    sent: int = 0  # turns
    last_turns: dict[object, asyncio.Task[None]] = field(default_factory=dict)  # by session


class TimedRequest:
    """One request, with a fresh prompt unless it is a session's turn.

    Its times count from `due`, even if it must wait for the turn before. Otherwise an overloaded
    server would slow its own arrivals, and could pass at any rate.
    """

    def __init__(
        self, target: Target, request: WorkloadRequest, due: float, sessions: SessionState | None
    ) -> None:
        self.request, self.due = request, due
        self._stream, self._received = CompletionStream(request.output_tokens), bytearray()
        self.times = self._stream.times
        if sessions is None:
            message = target.message(request, secrets.randbits(64))
            self.task = asyncio.create_task(self._send(target, message))
        else:
            before = sessions.last_turns.get(request.session)
            self.task = asyncio.create_task(self._send_turn(target, sessions, before))
            sessions.last_turns[request.session] = self.task
            sessions.sent += 1

    @property
    def outcome(self) -> RequestResult:
        ttft_s, latency_s = self.times[0] - self.due, self.times[-1] - self.due
        cached = self._stream.usage.cached_tokens
        return RequestResult(self.request, ttft_s, latency_s, cached_tokens=cached)

    def has_missed(self, objectives: SLOConfig, now: float) -> bool:
        """Whether it has, or is by now sure to."""
        if self.task.done():
            return self.outcome.scale_needed(objectives) > 1
        first = self.times[0] if self.times else now
        is_complete = len(self.times) >= self.request.output_tokens
        allowed_s = objectives.tpot_s * (self.request.output_tokens - 1)
        return first - self.due > objectives.ttft_s or (not is_complete and now - first > allowed_s)

    async def _send_turn(
        self, target: Target, sessions: SessionState, before: asyncio.Task[None] | None
    ) -> None:
        if before and not before.done():
            await asyncio.wait([before])
        answers = sessions.histories.of(self.request)
        await self._send(target, target.message(self.request, sessions.seed, answers))
        token_ids = self._stream.token_ids or list(map(int, _LLAMA_TOKEN.findall(self._received)))
        if not token_ids and len(self.times) > 1:
            raise Unavailable("its answers come without token ids")
        sessions.histories.add(self.request, token_ids)

    def _feed(self, received: bytes, now: float) -> bool | None:
        self._received += received
        return self._stream.feed(received, now)

    async def _send(self, target: Target, message: bytes) -> None:
        await asyncio.sleep(self.due - time.perf_counter())
        connection = await target.endpoint.connect(target.timeout_s)
        await connection.send(message, self._feed)
        _, self.times = self._stream.tokens()
        usage, request = self._stream.usage, self.request
        counts = (usage.prompt_tokens, usage.completion_tokens)
        if counts != (wanted := (request.prompt_tokens, request.output_tokens)):
            raise Unavailable(f"its usage counts {counts} tokens in and out, not {wanted}")


class TimedRequests(list[TimedRequest]):
    def __init__(self, url: str, sessions: SessionState | None) -> None:
        super().__init__()
        fields = _FIELDS | (_ANSWER_FIELDS if sessions else {})
        self._target = Target(Endpoint.parse(url), "model", None, _SILENCE_S, fields)
        self._sessions = sessions

    def send(self, request: WorkloadRequest, due: float) -> TimedRequest:
        self.append(TimedRequest(self._target, request, due, self._sessions))
        return self[-1]

    def send_fresh(self, prompt_tokens: int, output_tokens: int, due: float) -> TimedRequest:
        return self.send(WorkloadRequest(0, 0.0, prompt_tokens, output_tokens), due)

    def unfinished(self) -> list[TimedRequest]:
        """Raises the error of any that failed."""
        for each in self:
            if each.task.done():
                each.task.result()
        return [each for each in self if not each.task.done()]

    async def until(self, condition: Callable[[], bool]) -> None:
        while self.unfinished() and not condition():
            await asyncio.sleep(_POLL_S)


@contextlib.asynccontextmanager
async def sending(url: str, sessions: SessionState | None = None) -> AsyncIterator[TimedRequests]:
    """Whatever is unfinished at the end is given up."""
    sent = TimedRequests(url, sessions)
    try:
        yield sent
    finally:
        for each in sent:
            each.task.cancel()
        await asyncio.gather(*(each.task for each in sent), return_exceptions=True)


async def at_once(url: str, lengths: Iterable[tuple[int, int]]) -> list[RequestResult]:
    async with sending(url) as sent:
        due = time.perf_counter() + _POLL_S  # time to make the prompts
        await asyncio.gather(*(sent.send_fresh(*each, due).task for each in lengths))
        return [each.outcome for each in sent]


async def interference(
    url: str, prompt_tokens: int, interval_s: float, background_tokens: int
) -> list[tuple[float, float]]:
    """For each long prompt, the streams' longest stall and its own TTFT."""
    async with sending(url) as sent:
        now = time.perf_counter()
        streams = [
            sent.send_fresh(BACKGROUND_PROMPT, background_tokens, now)
            for _ in range(BACKGROUND_STREAMS)
        ]
        await sent.until(lambda: all(len(stream.times) >= 4 for stream in streams))
        now = time.perf_counter() + _POLL_S
        # With a second token, a prompt's hand-off is part of what may stall the streams.
        prompts = [
            sent.send_fresh(prompt_tokens, 2, now + n * interval_s) for n in range(LONG_PROMPTS)
        ]
        await asyncio.gather(*(prompt.task for prompt in prompts))
        end = time.perf_counter()
        await sent.until(lambda: all(stream.times[-1] > end for stream in streams))
        if any(stream.times[-1] <= end for stream in streams):
            raise Unavailable(
                "a stream ended before the last long prompt; the context is too short"
            )
        times = [stream.times for stream in streams]
        return [(longest_gap(times, p.due, p.times[-1]), p.outcome.ttft_s) for p in prompts]


def longest_gap(streams: Iterable[Sequence[float]], start: float, end: float) -> float:
    """A gap counts whole if any of it lies between `start` and `end`."""
    gaps = (gap for times in streams for gap in pairwise(times))
    return max(later - earlier for earlier, later in gaps if later > start and earlier < end)


async def open_loop(
    url: str, workload: Workload, objectives: SLOConfig, sessions: SessionState | None = None
) -> BenchReport:
    """Ends as soon as too many requests have missed, and scores those that are decided.

    While nothing is in flight the clock jumps to the next arrival, which changes no latency.
    """
    may_miss = math.floor(len(workload.requests) * (1 - TARGET_ATTAINMENT) + 1e-9)
    waiting, start = collections.deque(workload.requests), time.perf_counter() + _POLL_S
    async with sending(url, sessions) as sent:
        while (unfinished := sent.unfinished()) or waiting:
            now = time.perf_counter()
            missed = [each for each in sent if each.has_missed(objectives, now)]
            if len(missed) > may_miss:
                break
            if not unfinished:
                start = min(start, now + _POLL_S - waiting[0].arrival_s)
            while waiting and (due := start + waiting[0].arrival_s) < now + 2 * _POLL_S:
                sent.send(waiting.popleft(), due)
            await asyncio.sleep(_POLL_S)
        outcomes = [each.outcome for each in sent if each not in unfinished]
        outcomes += [RequestResult(c.request, error="given up") for c in unfinished if c in missed]
    return score(outcomes, objectives, workload.rate)
