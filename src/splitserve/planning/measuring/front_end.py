"""What serving adds to bare steps, from a real `serve` under the real load generator.

Each turn sends lone requests, one stream, and then many. Core time gives the front end's and the
client's costs, and the step log gives the gaps between steps. The same steps, run on bare ranks
straight afterwards, show how much all that work took from them.
"""

import secrets
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from splitserve.planning.costs import HostCosts
from splitserve.planning.load.run import Run
from splitserve.planning.load.target import Target
from splitserve.planning.load.words import prompt_text
from splitserve.planning.measuring.live_server import LiveServer
from splitserve.planning.measuring.probes import Span
from splitserve.planning.measuring.stations import StepStation, host_bytes
from splitserve.planning.measuring.step_logs import Log, read_logs, with_gaps_of
from splitserve.planning.roofline import ASSUMED_HOST
from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import WorkerError
from splitserve.spec.ranks import InstanceSettings
from splitserve.spec.steps import LoggedStep
from splitserve.workload.report import Objectives
from splitserve.workload.requests import Request, Workload

_PROMPT_TOKENS = 8
_LONE_REQUESTS = 6
_STREAMS = 12
_OUTPUT_TOKENS = range(4, 41)
_TOKENISED_WORDS = 1000
_REPLAYS = 8
_MOST_THEFT = 3.0
_HOPS_TO_A_TOKEN = 4


class _Burst(NamedTuple):
    front_end_s: float
    client_s: float
    ttft_s: float  # the median
    steps: list[LoggedStep]


class FrontEndStation:
    def __init__(self, config: EngineConfig, settings: InstanceSettings, threads: int) -> None:
        self.size_bytes = host_bytes(settings)
        self._settings, self._threads = settings, threads
        self._streams = min(_STREAMS, settings.max_running)
        self._folder = tempfile.TemporaryDirectory(prefix="splitserve-")
        self._server = LiveServer(config, Path(self._folder.name))
        self._bare: StepStation | None = None
        self._target: Target
        self._logs: list[Log] = []
        self._lone_s = 0.0
        self._prompt_tokens = self._output_tokens = 1
        self._lone: list[_Burst] = []
        self._batched: list[_Burst] = []
        self._prompt_token_s: list[float] = []
        self._lost_s: list[float] = []  # by a step, for each of its streams

    def compare_with(self, bare: StepStation) -> None:
        self._bare = bare

    async def start(self) -> None:
        self._target = await self._server.start()

    async def close(self) -> None:
        await self._server.close()
        self._folder.cleanup()

    async def prepare(self, turn_s: float) -> None:
        limit = self._target.max_length or self._settings.max_model_len
        self._prompt_tokens = min(_PROMPT_TOKENS, limit // 2)
        self._lone_s = (await self._burst(1, 1)).ttft_s
        affordable = int(turn_s / self._lone_s / 4)
        most = min(_OUTPUT_TOKENS[-1], max(_OUTPUT_TOKENS[0], affordable))
        self._output_tokens = min(most, limit - self._prompt_tokens)

    async def turn(self) -> None:
        self._lone.append(await self._burst(_LONE_REQUESTS, 1, gap_s=2 * self._lone_s))
        await self._burst(1, self._output_tokens)  # for the gaps between small steps
        self._batched.append(burst := await self._burst(self._streams, self._output_tokens))
        await self._replay(burst)
        await self._tokenise()

    def costs(self, cores: int) -> tuple[HostCosts, float]:
        """With `Sharing.theft`. Where that could not be measured, all their time is taken."""
        request_s, token_s = self._split([b.front_end_s for b in self._lone + self._batched])
        client_s, client_token_s = self._split([b.client_s for b in self._lone + self._batched])
        gaps = with_gaps_of(self._logs, ASSUMED_HOST)
        beyond_steps_s = statistics.median(
            burst.ttft_s - statistics.median(step.seconds for step in burst.steps)
            for burst in self._lone
        )
        hops_s = beyond_steps_s - request_s - token_s - gaps.between_steps_s(1)
        host = msgspec.structs.replace(
            gaps,
            request_s=request_s,
            prompt_token_s=statistics.median(self._prompt_token_s),
            output_token_s=token_s,
            client_request_s=client_s,
            client_token_s=client_token_s,
            # Some of a request's core time is spent after its first token, so this may be nothing.
            hop_s=max(gaps.step_s / 2, hops_s / _HOPS_TO_A_TOKEN),
        )
        if not self._lost_s or not token_s:
            return host, 1.0
        theft = statistics.median(self._lost_s) * cores / (token_s + client_token_s)
        return host, min(_MOST_THEFT, max(0.0, theft))

    def _split(self, spent_s: list[float]) -> tuple[float, float]:
        """The lone bursts' core time and then the batched ones', as a request's and a token's."""
        turns, extra_tokens = len(self._lone), max(1, self._output_tokens - 1)
        short_s = statistics.median(spent_s[:turns]) / _LONE_REQUESTS
        long_s = statistics.median(spent_s[turns:]) / self._streams
        token_s = min(short_s, max(0.0, long_s - short_s) / extra_tokens)
        return short_s - token_s, token_s

    async def _burst(self, count: int, output_tokens: int, gap_s: float = 0.0) -> _Burst:
        requests = (Request(n, n * gap_s, self._prompt_tokens, output_tokens) for n in range(count))
        workload = Workload("probe", tuple(requests), None)
        run = Run(self._target, workload, Objectives(0.0, 0.0), secrets.randbits(32))
        began, front_end_s = time.monotonic(), self._server.front_end_s()
        client_s = time.thread_time()
        await run.send_all()
        client_s = time.thread_time() - client_s
        front_end_s = self._server.front_end_s() - front_end_s
        if error := next((each.error for each in run.outcomes if each.error), None):
            raise WorkerError(f"a request to `serve` failed while it was being measured: {error}")
        self._logs = read_logs(self._folder.name)
        steps = [step for log in self._logs for step in log.steps if step.began >= began]
        ttft_s = statistics.median(each.ttft_s for each in run.outcomes)
        return _Burst(front_end_s, client_s, ttft_s, steps)

    async def _replay(self, burst: _Burst) -> None:
        live = [step for step in burst.steps if step.shape.streams == self._streams]
        if self._bare is None or not live:
            return
        context = live[len(live) // 2].shape.stream_context // self._streams
        probe = (Span(context - 1, 1),) * self._streams
        replays = min(_REPLAYS, len(live))
        bare = [(await self._bare.time(probe, self._threads)).seconds for _ in range(replays)]
        # The profile's own figures are medians, so what the mean adds to them is counted here.
        lost_s = statistics.fmean(step.seconds for step in live) - statistics.median(bare)
        self._lost_s.append(lost_s / self._streams)

    async def _tokenise(self) -> None:
        endpoint = self._target.endpoint
        text = prompt_text(Request(0, 0.0, _TOKENISED_WORDS, 1), secrets.randbits(32))
        spent_s, counts = [], []
        for prompt in (text[:8], text):
            connection = await endpoint.connect(self._target.timeout_s)
            before_s = self._server.front_end_s()
            body = await connection.send(endpoint.request("/tokenize", {"prompt": prompt}))
            spent_s.append(self._server.front_end_s() - before_s)
            counts.append(msgspec.json.decode(body)["count"])
        self._prompt_token_s.append(max(0.0, spent_s[1] - spent_s[0]) / max(1, counts[1]))
