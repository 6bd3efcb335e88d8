"""What is timed on bare ranks. Each turn times everything once, so drift falls on all alike."""

import asyncio
import itertools
import random
import statistics
from collections import defaultdict

from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.models.footprint import kv_token_bytes, weight_bytes
from splitserve.planning.costs.base import LinkSpeed
from splitserve.planning.costs.curves import Collectives, Curve, Curves, FitError
from splitserve.planning.costs.fitting import Sample, fit_and_check, fit_line
from splitserve.planning.profiler.harness import Harness, Remote
from splitserve.planning.profiler.step_cases import Bounds, Probe, probes_to_fit, probes_to_hold_out
from splitserve.protocol.launch import InstanceConfig

_MOST_STREAMS = {"cpu": 96, "cuda": 256}
_MOST_POSITIONS = {"cpu": 2048, "cuda": 8192}
_MOST_KV_TOKENS = {"cpu": 24 << 10, "cuda": 512 << 10}
_CPU_POOL_BYTES = 512 << 20
_FEWEST_TOKENS = 16  # that a slow model's largest probe is cut to
_PULL_TOKENS = (1, 128, 512)


def probed_kv_tokens(settings: InstanceConfig) -> int:
    most = _MOST_KV_TOKENS[settings.device]
    if settings.device == "cuda":
        return most
    affordable = _CPU_POOL_BYTES // kv_token_bytes(settings.model.spec, settings.dtype)
    return min(most, max(affordable, 2 * _MOST_POSITIONS["cpu"]))


def host_bytes(settings: InstanceConfig) -> int:
    spec, dtype = settings.model.spec, settings.dtype
    return weight_bytes(spec, dtype) + probed_kv_tokens(settings) * kv_token_bytes(spec, dtype)


class _OnRig:
    def __init__(self, config: EngineConfig, settings: list[InstanceConfig], threads: int) -> None:
        self.settings = settings[0]
        self.size_bytes = sum(map(host_bytes, settings))
        self._threads = threads
        self._rig = Harness(config, settings, threads)
        self._remotes: list[Remote] = []
        self._timings: dict[tuple[int, Probe], list[Sample]] = defaultdict(list)

    @property
    def backend(self) -> str:
        return self._remotes[0].info.backend

    async def close(self) -> None:
        await self._rig.close()

    async def time(self, probe: Probe, threads: int) -> Sample:
        # Only the native back end can change its threads, and only it is asked to.
        return await self._remotes[0].time(probe, threads * (self.settings.backend == "native"))

    async def _affordable(self, threads: int, allowance_s: float) -> Bounds:
        """The largest probes that can all be timed within the allowance."""
        settings, remote = self.settings, self._remotes[0]
        kv_tokens = remote.blocks * settings.cache.block_size
        positions = min(_MOST_POSITIONS[settings.device], remote.info.max_model_len, kv_tokens)
        # A sequence's last block is seldom full, and a mixed step has a prompt beside its streams.
        room = max(1, remote.blocks // 2)
        streams = min(_MOST_STREAMS[settings.device], settings.scheduler.max_num_seqs, room)
        spare = max(streams, kv_tokens - streams * settings.cache.block_size - positions)
        bounds = Bounds(settings.scheduler.max_num_batched_tokens, streams, positions, spare)
        least_s = await self._quickest(bounds.decode(1, 1), threads)
        [some] = probe = bounds.prefill(bounds.tokens // 16)
        token_s = await self._quickest(probe, threads) / some.length
        while bounds.tokens >= 2 * _FEWEST_TOKENS:
            probes = probes_to_fit(bounds) + probes_to_hold_out(bounds)
            sizes = (sum(span.length for span in probe) for probe in probes)
            if sum(max(least_s, token_s * size) for size in sizes) <= allowance_s:
                break
            bounds = bounds._replace(tokens=bounds.tokens // 2)
        return bounds

    async def _quickest(self, probe: Probe, threads: int) -> float:
        return min([(await self.time(probe, threads)).seconds for _ in range(2)])

    async def _time_all(self, work: list[tuple[int, Probe]]) -> None:
        for threads, probe in random.sample(work, len(work)):
            self._timings[threads, probe].append(await self.time(probe, threads))

    def _medians(self, threads: int, probes: list[Probe]) -> list[Sample]:
        runs = (self._timings[threads, probe] for probe in probes)
        return [Sample(run[0].shape, statistics.median(s.seconds for s in run)) for run in runs]


class StepStation(_OnRig):
    """One layout's steps at each thread count. A second instance is its neighbour and KV source."""

    def __init__(
        self, config: EngineConfig, settings: list[InstanceConfig], thread_counts: list[int]
    ) -> None:
        super().__init__(config, settings, max(thread_counts))
        self._counts = thread_counts
        self._bounds: dict[int, Bounds] = {}
        self._pulls: dict[int, list[float]] = defaultdict(list)  # seconds, by bytes
        self._slowdowns: list[float] = []

    async def start(self) -> None:
        self._remotes = await self._rig.start(probed_kv_tokens(self.settings))
        for source in self._remotes[1:]:
            await self._remotes[0].meet(source)
            await self._remotes[0].time_pull(source, min(source.blocks, self._remotes[0].blocks))

    async def prepare(self, turn_s: float) -> None:
        # Fewer threads are slower, and get more of the time.
        weights = {threads: threads**-0.5 for threads in self._counts}
        for threads, weight in weights.items():
            allowance_s = turn_s * weight / sum(weights.values())
            self._bounds[threads] = await self._affordable(threads, allowance_s)

    async def turn(self) -> None:
        await self._time_all(
            [
                (threads, probe)
                for threads, bounds in self._bounds.items()
                for probe in probes_to_fit(bounds) + probes_to_hold_out(bounds)
            ]
        )
        for neighbour in self._remotes[1:]:
            await self._time_pulls(neighbour)
            if len(self._counts) > 1:
                await self._time_crowded(neighbour, self._threads // 2)

    def fits(self) -> list[tuple[Curve, FitError]]:
        fits = []
        for threads, bounds in self._bounds.items():
            seen = probes_to_fit(bounds)
            unseen = [probe for probe in probes_to_hold_out(bounds) if probe not in seen]
            samples = self._medians(threads, seen), self._medians(threads, unseen)
            fits.append(fit_and_check(self.settings.layout.tp, threads, *samples))
        return fits

    def scatter(self) -> float:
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
        return statistics.fmean(remote.first_touch_s for remote in self._remotes)

    def crowding(self) -> float | None:
        return max(0.0, statistics.median(self._slowdowns) - 1) if self._slowdowns else None

    async def _time_pulls(self, source: Remote) -> None:
        reader = self._remotes[0]
        for tokens in _PULL_TOKENS * 3:
            blocks = min(-(-tokens // self.settings.cache.block_size), source.blocks, reader.blocks)
            size_bytes, seconds = await reader.time_pull(source, blocks)
            self._pulls[size_bytes].append(seconds)

    async def _time_crowded(self, neighbour: Remote, threads: int) -> None:
        """Decoding beside a prefill, and a prefill beside decoding, each on half of the cores."""
        bounds = self._bounds[threads]
        decoding, prefilling = bounds.decode(4, 512), bounds.prefill(bounds.tokens // 8)
        for probe, other in ((decoding, prefilling), (prefilling, decoding)) * 2:
            before_s = (await self.time(probe, threads)).seconds
            crowded = asyncio.create_task(self.time(probe, threads))
            try:
                while not crowded.done():
                    await neighbour.time(other, threads)
            finally:
                crowded.cancel()
            self._slowdowns.append(crowded.result().seconds / before_s)


class CollectiveStation(_OnRig):
    """Twice the ranks of a measured layout. What they lose against it is the collectives' cost."""

    _work: list[tuple[int, Probe]]

    async def start(self) -> None:
        self._remotes = await self._rig.start(probed_kv_tokens(self.settings))

    async def prepare(self, turn_s: float) -> None:
        # These few take about an eighth of the time of a whole set.
        bounds = await self._affordable(self._threads, 8 * turn_s)
        probes = [bounds.decode(streams, 256) for streams in (1, 4, 16)]
        probes += [bounds.prefill(bounds.tokens // part) for part in (8, 2)]
        self._work = list(itertools.product([self._threads], dict.fromkeys(probes)))

    async def turn(self) -> None:
        await self._time_all(self._work)

    def collectives(self, curves: list[Curve]) -> Collectives:
        spec = self.settings.model.spec
        free = Curves(spec, curves, Collectives(0.0, 0.0))
        [ideal] = free.stages(Layout(self.settings.layout.tp), self._threads)
        samples = self._medians(self._threads, [probe for _, probe in self._work])
        fixed_s, token_s = fit_line(
            [shape.tokens for shape, _ in samples],
            [seconds - ideal(shape) for shape, seconds in samples],
            [seconds for _, seconds in samples],
        )
        return Collectives(fixed_s / spec.num_layers, token_s / spec.num_layers)
