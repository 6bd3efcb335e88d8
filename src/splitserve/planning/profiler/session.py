"""One run of the profiler: what to start on this machine, the rounds, and the profile from them."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError
from splitserve.models.footprint import weight_bytes
from splitserve.models.spec import ModelSource
from splitserve.planning.costs.profile_file import Profile, timestamp
from splitserve.planning.profiler.front_end import FrontEndBenchmark
from splitserve.planning.profiler.machine import this_machine
from splitserve.planning.profiler.microbenchmarks import CollectiveBenchmark, StepBenchmark
from splitserve.planning.profiler.pool import profiled_blocks
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.step_log import ProfiledModel
from splitserve.runtime.resolve_config import fitted_to_model, resolve_config
from splitserve.runtime.resources.cgroups import find_memory

logger = logging.getLogger("splitserve")

# Told the share of the whole that is done, and what is going on.
OnProgress = Callable[[float, str], None]
# Each is started, chooses work for about a round's time while nothing else runs (`prepare`), runs
# rounds and is closed. Any of those raises `WorkerError` if a process dies or passes its timeout.
Microbenchmark = StepBenchmark | CollectiveBenchmark | FrontEndBenchmark

_FEWEST_ROUNDS = 3
_THREAD_COUNTS = 4
_MEMORY_SHARE = 0.7
_SHAKY_ERROR = 0.1
_NOTABLE_SHARE = 0.02
_CANCEL_TIMEOUT_S = 5.0
_CLOSE_TIMEOUT_S = 30.0  # past the deadlines of the benchmarks' own waits


async def measure(
    config: EngineConfig, model: ModelSource, duration_s: float, on_progress: OnProgress
) -> Profile:
    if config.launcher != "local":
        raise ConfigError("a profile is of one machine; run this on a node, without --launcher ray")
    session = _Session(fitted_to_model(config, model), model)
    await session.run(duration_s, on_progress)
    return session.profile()


class _Session:
    def __init__(self, config: EngineConfig, model: ModelSource) -> None:
        self._config, self._model = config, model
        self._requested = resolve_config(config, model, config.instance_roles())
        self._hardware = hardware = this_machine(self._requested[0].device)
        self._is_cpu = hardware.device == "cpu"
        # A CPU needs no pipeline to hold a model, and a stage costs its share of the layers.
        # Other ways to share the experts follow from tensor parallelism on as many ranks.
        layouts = {
            tp: Layout(tp, 1 if self._is_cpu else each.layout.pp)
            for each in self._requested
            for tp in [min(each.layout.stage_size, model.spec.num_heads)]
        }
        first, *others = (layouts[tp] for tp in sorted(layouts))
        reader = self._resolve("reader", first)
        pair = [reader, self._resolve("source", first)] if self._fits_twice(reader) else [reader]
        thread_counts = self._thread_counts(first)
        self._steps = [StepBenchmark(config, pair, thread_counts)]
        for layout in others:
            instance = self._resolve(f"tp-{layout.tp}", layout)
            self._steps.append(StepBenchmark(config, [instance], self._thread_counts(layout)))
        widest = [first, *others][-1]
        wide = Layout(2 * widest.tp, widest.pp)
        self._collective = None
        if wide.size <= hardware.devices_per_node and wide.tp <= model.spec.num_heads:
            threads = min(self._thread_counts(wide)[0], hardware.devices_per_node // wide.size)
            self._collective = CollectiveBenchmark(config, [self._resolve("wide", wide)], threads)
        self._front_end = FrontEndBenchmark(self._alone(first), reader, thread_counts[0])

    async def run(self, duration_s: float, on_progress: OnProgress) -> None:
        weights: dict[Microbenchmark, float] = dict.fromkeys(self._steps, 6.0)
        weights |= {self._collective: 1.0} if self._collective else {}
        weights[self._front_end] = 2.0
        shares = {each: weight / sum(weights.values()) for each, weight in weights.items()}
        needed_bytes = sum(benchmark.size_bytes for benchmark in shares)
        together = self._is_cpu and needed_bytes < _MEMORY_SHARE * find_memory().free_bytes
        if together:
            self._front_end.baseline = self._steps[0]
        done = 0.0
        for group in [shares] if together else [{each: share} for each, share in shares.items()]:
            await _run_group(group, duration_s, done, on_progress)
            done += sum(group.values())

    def profile(self) -> Profile:
        curves, errors = zip(*(fit for each in self._steps for fit in each.fits()), strict=True)
        hardware, notes = self._hardware, []
        if link := self._steps[0].link():
            hardware = replace(hardware, within_node=link)
        else:
            notes.append("two instances did not fit here, so the speed of a hand-off is assumed")
        touch_s, token_s = self._steps[0].first_touch_s(), curves[0].tokens.slopes_s[-1]
        if self._is_cpu and touch_s > _NOTABLE_SHARE * token_s:
            notes.append(
                "these are the costs of a server that has been running: until it has been once "
                f"through its KV pool, page faults add about {touch_s * 1e6:,.0f} us to each token"
            )
        if (variation := max(each.variation() for each in self._steps)) > _SHAKY_ERROR:
            notes.append(
                f"a step's time varied by {variation:.0%} between rounds; if the machine was busy, "
                "measure again when it is idle"
            )
        if (error := max(each.median for each in errors)) > _SHAKY_ERROR:
            notes.append(f"the fit is off by {error:.0%} on steps that it had not seen")
        host, theft = self._front_end.costs(hardware.devices_per_node)
        return Profile(
            method="probes",
            created=timestamp(),
            subject=ProfiledModel.of(self._model, self._requested[0].dtype),
            backend=self._steps[0].instances[0].info.backend,
            hardware=hardware,
            host=host,
            sharing=hardware.sharing(self._steps[0].crowding(), theft),
            curves=list(curves),
            collectives=self._collective.collectives(list(curves)) if self._collective else None,
            errors=list(errors),
            notes=notes,
        )

    def _alone(self, layout: Layout, **changes: Any) -> EngineConfig:
        """The user's options, for one instance of this layout."""
        roles = ("prefill", "decode")
        cleared: dict[str, Any] = {
            name: None for name in vars(self._config) if name.startswith(roles)
        }
        ours: dict[str, Any] = {
            "mode": "colocated",
            "instances": None,
            "tensor_parallel_size": layout.tp,
            "pipeline_parallel_size": layout.pp,
            "data_parallel_size": 1,
            "enable_expert_parallel": False,
            "max_num_seqs": max(each.scheduler.max_num_seqs for each in self._requested),
            "shed_late": False,
            "restart": False,
        }
        return dataclasses.replace(self._config, **(cleared | ours | changes))

    def _resolve(self, name: str, layout: Layout) -> InstanceConfig:
        config = self._alone(layout, mode="split", swap_space=0.0)
        # With the budget of a prefill instance, which is the largest.
        [instance] = resolve_config(config, self._model, {name: "prefill"})
        cache = instance.cache
        if self._is_cpu:
            cache = replace(cache, num_blocks=profiled_blocks(instance))
        budgets = [each.scheduler.max_num_batched_tokens for each in (instance, *self._requested)]
        return replace(
            instance,
            role="prefill" if name == "source" else "decode",
            cache=cache,
            scheduler=replace(instance.scheduler, max_num_batched_tokens=max(16, *budgets)),
        )

    def _fits_twice(self, instance: InstanceConfig) -> bool:
        hardware, size = self._hardware, instance.layout.size
        size_bytes = 2 * weight_bytes(self._model.spec, instance.dtype)
        if self._is_cpu:
            return size_bytes < _MEMORY_SHARE * find_memory().free_bytes
        has_gpus = 2 * size <= hardware.devices_per_node
        return has_gpus or size_bytes / size < _MEMORY_SHARE * hardware.memory_bytes

    def _thread_counts(self, layout: Layout) -> list[int]:
        """The most that a rank would have, then half as many, and so on."""
        if not self._is_cpu:
            return [1]
        most = self._config.threads or max(1, self._hardware.devices_per_node // layout.size)
        halvings = _THREAD_COUNTS if self._requested[0].backend == "native" else 1
        return [most >> shift for shift in range(halvings) if most >> shift]


async def _run_group(
    shares: dict[Microbenchmark, float], duration_s: float, done: float, on_progress: OnProgress
) -> None:
    """Runs benchmarks that are loaded at once, in turns. Each has its share of `duration_s`."""
    whole = sum(shares.values())
    on_progress(done, "loading the model")
    starts = [asyncio.create_task(benchmark.start()) for benchmark in shares]
    try:
        await asyncio.gather(*starts)
        began = time.monotonic()
        for benchmark, share in shares.items():
            await benchmark.prepare(duration_s * share / _FEWEST_ROUNDS)
        rounds, spent = 0, 0.0
        # Another round is begun only if most of it fits.
        while rounds < _FEWEST_ROUNDS or spent * (1 + 0.5 / rounds) < whole:
            rounds += 1
            for benchmark in shares:
                await benchmark.run_round()
                spent = (time.monotonic() - began) / duration_s
                progress = min(spent, whole * rounds / _FEWEST_ROUNDS, whole)
                on_progress(done + progress, f"round {rounds}")
    finally:
        await _shut_down(list(shares), starts)


async def _shut_down(benchmarks: list[Microbenchmark], starts: list[asyncio.Task[None]]) -> None:
    """Closes every benchmark, even if a start ignores its cancellation or a close fails."""
    for start in starts:
        start.cancel()
    await asyncio.wait(starts, timeout=_CANCEL_TIMEOUT_S)
    closes = [asyncio.create_task(benchmark.close()) for benchmark in benchmarks]
    closed, late = await asyncio.wait(closes, timeout=_CLOSE_TIMEOUT_S)
    if late:  # the ranks notice when this process has gone, so the profile is still good
        logger.error("the profiler's workers have not ended in %g s", _CLOSE_TIMEOUT_S)
    for close in closed:
        close.result()
