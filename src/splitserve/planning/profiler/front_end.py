"""What serving adds to bare steps, from a real `serve` under the real load generator.

Each round sends isolated requests, one stream, and then many. Core time gives the front end's and
the client's costs, and the step log gives the gaps between steps. The same steps, run on ranks with
no server straight afterwards, show how much all that work took from them.
"""

import secrets
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from splitserve.bench.load.run import LoadRun
from splitserve.bench.load.target import Target
from splitserve.bench.workloads.prompts import prompt_text
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.config.engine import EngineConfig
from splitserve.config.slo import SLOConfig
from splitserve.errors import WorkerError
from splitserve.planning.costs.base import HostCosts
from splitserve.planning.costs.roofline import ASSUMED_HOST
from splitserve.planning.profiler.harness import Harness, host_bytes
from splitserve.planning.profiler.live_server import LiveServer
from splitserve.planning.profiler.step_cases import ChunkSpec
from splitserve.planning.profiler.step_logs import ParsedStepLog, read_logs, with_gaps_of
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.step_log import LoggedStep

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


class _Round(NamedTuple):
    request_s: float  # of the front end's core time, for a request of one token
    prompt_token_s: float
    token_s: float
    client_request_s: float
    client_token_s: float
    beyond_step_s: float  # of a lone request's time to its first token
    single_host_s: float  # the front end's and the client's, for each step of one stream
    single_lost_s: float  # by such a step
    long_lost_s: float  # by a step of many streams


class FrontEndBenchmark:
    def __init__(self, config: EngineConfig, instance: InstanceConfig, threads: int) -> None:
        self.size_bytes = host_bytes(instance)
        self._config, self._threads = instance, threads
        self._streams = min(_STREAMS, instance.scheduler.max_num_seqs)
        self._folder = tempfile.TemporaryDirectory(prefix="splitserve-")
        self._server = LiveServer(config, Path(self._folder.name))
        self.baseline: Harness | None = None  # ranks with no server, to replay steps on
        self._target: Target
        self._logs: list[ParsedStepLog] = []
        self._lone_s = 0.0
        self._prompt_tokens = self._output_tokens = 1
        self._rounds: list[_Round] = []

    async def start(self) -> None:
        self._target = await self._server.start()

    async def close(self) -> None:
        await self._server.close()
        self._folder.cleanup()

    async def prepare(self, round_s: float) -> None:
        limit = self._target.max_length or self._config.max_model_len
        self._prompt_tokens = min(_PROMPT_TOKENS, limit // 2)
        self._lone_s = (await self._burst(1, 1)).ttft_s
        affordable = int(round_s / self._lone_s / 4)
        most = min(_OUTPUT_TOKENS[-1], max(_OUTPUT_TOKENS[0], affordable))
        self._output_tokens = min(most, limit - self._prompt_tokens)

    async def run_round(self) -> None:
        streams, length = self._streams, self._output_tokens
        lone = await self._burst(_LONE_REQUESTS, 1, gap_s=2 * self._lone_s)
        single = await self._burst(1, length)
        single_lost_s = await self._lost_s(single, 1)
        # Requests that come together cost less each, so the two that are compared both do.
        short, long = await self._burst(streams, 1), await self._burst(streams, length)
        long_lost_s = await self._lost_s(long, streams)
        tokens = streams * max(1, length - 1)
        self._rounds.append(
            _Round(
                request_s=lone.front_end_s / _LONE_REQUESTS,
                prompt_token_s=await self._tokenising_s(),
                token_s=(long.front_end_s - short.front_end_s) / tokens,
                client_request_s=lone.client_s / _LONE_REQUESTS,
                client_token_s=(long.client_s - short.client_s) / tokens,
                beyond_step_s=lone.ttft_s - statistics.median(s.seconds for s in lone.steps),
                single_host_s=(single.front_end_s + single.client_s) / length,
                single_lost_s=single_lost_s,
                long_lost_s=long_lost_s,
            )
        )

    def costs(self, cores: int) -> tuple[HostCosts, float]:
        """The host's costs, and `Contention.theft`, which is 1 if it could not be measured."""
        usual = _Round(*(max(0.0, statistics.median(x)) for x in zip(*self._rounds, strict=True)))
        gaps = with_gaps_of(self._logs, ASSUMED_HOST)
        hops_s = usual.beyond_step_s - usual.request_s - gaps.between_steps_s(1)
        # Each step wakes the control loop, the front end and the client, however few its tokens.
        stream_s = max(0.0, usual.long_lost_s - usual.single_lost_s) / max(1, self._streams - 1)
        waking_s = min(max(0.0, usual.single_lost_s - stream_s), usual.single_host_s)
        host = HostCosts(
            request_s=max(0.0, usual.request_s - usual.token_s),
            prompt_token_s=usual.prompt_token_s,
            output_token_s=usual.token_s,
            client_request_s=max(0.0, usual.client_request_s - usual.client_token_s),
            client_token_s=usual.client_token_s,
            # A request's core time is partly spent after its first token, and can hide the hops.
            hop_s=max(gaps.step_s / 2, hops_s / _HOPS_TO_A_TOKEN),
            step_s=gaps.step_s + waking_s,
            chunk_s=gaps.chunk_s,
        )
        if self.baseline is None or not usual.token_s:
            return host, 1.0
        lost_s = max(0.0, usual.long_lost_s - waking_s) / self._streams
        return host, min(_MOST_THEFT, lost_s * cores / (usual.token_s + usual.client_token_s))

    async def _burst(self, count: int, output_tokens: int, gap_s: float = 0.0) -> _Burst:
        requests = (
            WorkloadRequest(n, n * gap_s, self._prompt_tokens, output_tokens) for n in range(count)
        )
        workload = Workload("probe", tuple(requests), None)
        run = LoadRun(self._target, workload, SLOConfig(0.0, 0.0), secrets.randbits(32))
        began, front_end_s = time.monotonic(), self._server.front_end_s()
        client_s = time.thread_time()
        await run.send_all()
        client_s = time.thread_time() - client_s
        front_end_s = self._server.front_end_s() - front_end_s
        if error := next((each.error for each in run.results if each.error), None):
            raise WorkerError(f"a request to `serve` failed while it was being measured: {error}")
        self._logs = read_logs(self._folder.name)
        steps = [step for log in self._logs for step in log.steps if step.began >= began]
        ttft_s = statistics.median(each.ttft_s for each in run.results)
        return _Burst(front_end_s, client_s, ttft_s, steps)

    async def _lost_s(self, burst: _Burst, streams: int) -> float:
        """What each of its full steps took beyond the same step on ranks with no server."""
        live = [step for step in burst.steps if step.shape.streams == streams]
        if self.baseline is None or not live:
            return 0.0
        case = (ChunkSpec(live[len(live) // 2].shape.stream_context // streams - 1, 1),) * streams
        bare, replays = self.baseline.instances[0], min(_REPLAYS, len(live))
        bare_s = [(await bare.time(case, self._threads)).seconds for _ in range(replays)]
        # The profile's own figures are medians, so what the mean adds to them is counted here.
        return statistics.fmean(step.seconds for step in live) - statistics.median(bare_s)

    async def _tokenising_s(self) -> float:
        endpoint = self._target.endpoint
        text = prompt_text(WorkloadRequest(0, 0.0, _TOKENISED_WORDS, 1), secrets.randbits(32))
        spent_s, counts = [], []
        for prompt in (text[:8], text):
            connection = await endpoint.connect(self._target.timeout_s)
            before_s = self._server.front_end_s()
            body = await connection.send(endpoint.request("/tokenize", {"prompt": prompt}))
            spent_s.append(self._server.front_end_s() - before_s)
            counts.append(msgspec.json.decode(body)["count"])
        return (spent_s[1] - spent_s[0]) / max(1, int(counts[1]))
