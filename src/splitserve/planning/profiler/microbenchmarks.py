"""Microbenchmarks on ranks. Each round times every case once, so drift affects all alike."""

import asyncio
import random
import statistics
from collections import defaultdict
from functools import partial

from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.planning.costs.base import LinkSpeed
from splitserve.planning.costs.curves import Collectives, Curve, Curves, FitError
from splitserve.planning.costs.fitting import TimedStep, fit_and_check, fit_line
from splitserve.planning.costs.work import stage_work
from splitserve.planning.profiler.harness import Harness, ProfiledInstance
from splitserve.planning.profiler.pool import MOST_POSITIONS, MOST_STREAMS
from splitserve.planning.profiler.step_cases import StepCase, StepLimits
from splitserve.protocol.launch import InstanceConfig

_FEWEST_TOKENS = 16  # that a slow model's largest case is cut to
_PULL_TOKENS = (1, 128, 512)


class _RankBenchmark(Harness):
    """Times steps on its first instance."""

    def __init__(self, config: EngineConfig, instances: list[InstanceConfig], threads: int) -> None:
        super().__init__(config, instances, threads)
        self.config, self._threads = instances[0], threads
        self._work: list[tuple[int, StepCase]] = []  # a round's threads and cases, from `prepare`
        self._timings: dict[tuple[int, StepCase], list[TimedStep]] = defaultdict(list)

    async def run_round(self) -> None:
        for threads, case in random.sample(self._work, len(self._work)):
            self._timings[threads, case].append(await self.instances[0].time(case, threads))

    async def _limits_within(self, threads: int, budget_s: float) -> StepLimits:
        """The largest limits whose cases can all be timed within `budget_s`."""
        config, instance = self.config, self.instances[0]
        kv_tokens = instance.pool.blocks * config.cache.block_size
        positions = min(MOST_POSITIONS[config.device], instance.info.max_model_len, kv_tokens)
        # A sequence's last block is seldom full, and a mixed step has a prompt beside its streams.
        room = min(max(1, instance.pool.blocks // 2), instance.pool.most_chunks)
        streams = min(MOST_STREAMS[config.device], config.scheduler.max_num_seqs, room)
        spare = max(streams, kv_tokens - streams * config.cache.block_size - positions)
        limits = StepLimits(config.scheduler.max_num_batched_tokens, streams, positions, spare)
        least_s = await self._quickest(limits.decode(1, 1), threads)
        [some] = case = limits.prefill(limits.tokens // 16)
        token_s = await self._quickest(case, threads) / some.length
        # The curve's last slope must come after every expert has been read.
        share = config.model.spec.expert_share
        while limits.tokens >= 2 * (2 * _FEWEST_TOKENS / share if share else _FEWEST_TOKENS):
            sizes = (sum(chunk.length for chunk in case) for case in limits.all_cases())
            if sum(max(least_s, token_s * size) for size in sizes) <= budget_s:
                break
            limits = limits._replace(tokens=limits.tokens // 2)
        return limits

    async def _quickest(self, case: StepCase, threads: int) -> float:
        return min([(await self.instances[0].time(case, threads)).seconds for _ in range(2)])

    def _medians(self, threads: int, cases: list[StepCase]) -> list[TimedStep]:
        runs = (self._timings[threads, case] for case in cases)
        return [TimedStep(run[0].shape, statistics.median(s.seconds for s in run)) for run in runs]


class StepBenchmark(_RankBenchmark):
    """One layout's steps at each thread count. A second instance is its neighbour and KV source."""

    def __init__(
        self, config: EngineConfig, instances: list[InstanceConfig], thread_counts: list[int]
    ) -> None:
        super().__init__(config, instances, max(thread_counts))
        self._counts = thread_counts
        self._limits: dict[int, StepLimits] = {}
        self._pulls: dict[int, list[float]] = defaultdict(list)  # seconds, by bytes
        self._slowdowns: list[float] = []

    async def start(self) -> None:
        await super().start()
        reader, *sources = self.instances
        for source in sources:
            await reader.handshake(source)
            await reader.time_pull(source, max(map(len, reader.pool.tables)))

    async def prepare(self, round_s: float) -> None:
        # Fewer threads are slower, and get more of the time.
        weights = {threads: threads**-0.5 for threads in self._counts}
        for threads, weight in weights.items():
            budget_s = round_s * weight / sum(weights.values())
            self._limits[threads] = limits = await self._limits_within(threads, budget_s)
            self._work += [(threads, case) for case in limits.all_cases()]

    async def run_round(self) -> None:
        await super().run_round()
        for neighbour in self.instances[1:]:
            await self._time_pulls(neighbour)
            if len(self._counts) > 1:
                await self._time_crowded(neighbour, self._threads // 2)

    def fits(self) -> list[tuple[Curve, FitError]]:
        fits, model, tp = [], self.config.model.spec, self.config.layout.tp
        [whole], has_experts = stage_work(model, Layout(tp)), model.experts is not None
        fit = partial(fit_and_check, tp, has_experts=has_experts, windows=whole.windows)
        for threads, limits in self._limits.items():
            seen = limits.cases_to_fit()
            unseen = [case for case in limits.cases_to_hold_out() if case not in seen]
            samples = self._medians(threads, seen), self._medians(threads, unseen)
            fits.append(fit(threads, *samples))
        return fits

    def variation(self) -> float:
        """How much one step's time usually varied between rounds, as a share of it."""
        runs = ([sample.seconds for sample in run] for run in self._timings.values())
        return statistics.median(statistics.pstdev(run) / statistics.median(run) for run in runs)

    def link(self) -> LinkSpeed | None:
        if not self._pulls:
            return None
        seconds = [statistics.median(each) for each in self._pulls.values()]
        latency_s, byte_s = fit_line(list(self._pulls), seconds, seconds)
        return LinkSpeed(latency_s, 1 / max(byte_s, 1e-13))

    def first_touch_s(self) -> float:
        """What a token costs more, while it lands in a part of the pool that was never written."""
        return statistics.fmean(instance.first_touch_s for instance in self.instances)

    def crowding(self) -> float:
        return max(0.0, statistics.median(self._slowdowns) - 1) if self._slowdowns else 0.0

    async def _time_pulls(self, source: ProfiledInstance) -> None:
        reader = self.instances[0]
        for tokens in _PULL_TOKENS * 3:
            blocks = self.config.cache.blocks_for(tokens)
            size_bytes, seconds = await reader.time_pull(source, blocks)
            self._pulls[size_bytes].append(seconds)

    async def _time_crowded(self, neighbour: ProfiledInstance, threads: int) -> None:
        """Decoding beside a prefill, and a prefill beside decoding, each on half of the cores."""
        reader, limits = self.instances[0], self._limits[threads]
        decoding, prefilling = limits.decode(4, 512), limits.prefill(limits.tokens // 8)
        for case, other in ((decoding, prefilling), (prefilling, decoding)) * 2:
            before_s = (await reader.time(case, threads)).seconds
            crowded = asyncio.create_task(reader.time(case, threads))
            try:
                while not crowded.done():
                    await neighbour.time(other, threads)
            finally:
                crowded.cancel()
            self._slowdowns.append(crowded.result().seconds / before_s)


class CollectiveBenchmark(_RankBenchmark):
    """Twice the ranks of a measured layout. What they lose against it is the collectives' cost."""

    async def prepare(self, round_s: float) -> None:
        # These few take about an eighth of the time of a whole set.
        limits = await self._limits_within(self._threads, 8 * round_s)
        cases = [limits.decode(streams, 256) for streams in (1, 4, 16)]
        cases += [limits.prefill(limits.tokens // part) for part in (8, 2)]
        self._work = [(self._threads, case) for case in dict.fromkeys(cases)]

    def collectives(self, curves: list[Curve]) -> Collectives:
        spec = self.config.model.spec
        free = Curves(spec, curves, Collectives(0.0, 0.0))
        [ideal] = free.stages(Layout(self.config.layout.tp), self._threads)
        samples = self._medians(self._threads, [case for _, case in self._work])
        fixed_s, token_s = fit_line(
            [shape.tokens for shape, _ in samples],
            [seconds - ideal(shape) for shape, seconds in samples],
            [seconds for _, seconds in samples],
        )
        return Collectives(fixed_s / spec.num_layers, token_s / spec.num_layers)
