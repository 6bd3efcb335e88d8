"""Analytic bounds on a deployment: its unloaded latencies and its highest rate.

The rates treat traffic as a fluid, so that every step holds the same mix of prompts and streams.
They are steady states, which a short simulation may never reach.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from splitserve.bench.report import TARGET_ATTAINMENT
from splitserve.bench.workloads.requests import Workload
from splitserve.config.parallel import Role
from splitserve.config.slo import SLOConfig
from splitserve.models.block_demand import room_taken
from splitserve.planning.costs.base import Costs
from splitserve.planning.simulator.cluster import InstancePlacement, SimulatedCluster
from splitserve.planning.simulator.traffic import MeanRequest, shared_tokens
from splitserve.protocol.step_shape import StepShape, decode_shape, prefill_shape, spread

BoundCause = Literal["compute", "KV memory", "--max-num-seqs", "TPOT", "front end"]


class RateBound(NamedTuple):
    rate: float
    cause: BoundCause
    role: Role | None = None
    streams: float = 0.0  # in one step, at that rate
    decoding_s: float = 0.0  # of the mean request, likewise


class ReplicaBounds:
    def __init__(self, placement: InstancePlacement, costs: Costs) -> None:
        config = placement.config
        self._limits, self._cache = config.scheduler, config.cache
        self._groups = config.layout.dp
        self._kv_tokens = placement.num_blocks * config.cache.block_size * self._groups
        self._stream_room = config.block_demand.stream_room
        self._max_model_len = placement.max_model_len
        self._costs = costs
        self._stages = costs.stages(config.layout, min(rank.threads for rank in placement.ranks))

    def step_s(self, shape: StepShape, prompts: float = 1) -> tuple[float, float]:
        """The least time between such steps, and the time that one takes from end to end.

        `prompts` share the prompt tokens. A rate's bound has enough for every data-parallel group.
        """
        busiest = spread(shape, self._groups, prompts)
        stage_s = [cost(busiest) for cost in self._stages]
        host_s = self._costs.host.between_steps_s(shape.logit_rows)
        whole_s = host_s + sum(stage_s) + (len(stage_s) - 1) * self._costs.stage_hop_s(shape.tokens)
        return max(*stage_s, host_s, whole_s / self._limits.max_steps_in_flight), whole_s

    def rate_bound(self, role: Role, mean: MeanRequest, tpot_s: float = math.inf) -> RateBound:
        """The highest rate that it can keep up, with its mean TPOT within `tpot_s`."""
        limits = self._limits
        prompts, streams = role != "decode", role != "prefill" and mean.decode_steps > 0
        if not (prompts or streams):
            return RateBound(math.inf, "compute", role)
        tokens = prompts * mean.computed + streams * mean.decode_steps
        # In requests' worth of work in one step.
        most: dict[BoundCause, float] = {"compute": limits.max_num_batched_tokens / tokens}
        held = mean.decode_steps if streams else 1.0
        most["--max-num-seqs"] = limits.max_running / limits.pipeline_stages / held
        if streams:
            # Shared blocks count once.
            context = mean.decode_context * (mean.computed / mean.prompt)
            room = room_taken(self._stream_room, mean.decode_steps, context)
            most["KV memory"] = self._kv_tokens / limits.pipeline_stages / room

        def interval_s(share: float) -> float:
            return self.step_s(_fluid_shape(mean, share * prompts, share * streams), math.inf)[0]

        if streams and interval_s(min(most.values())) * limits.pipeline_stages > tpot_s:
            most["TPOT"] = largest(
                lambda share: interval_s(share) * limits.pipeline_stages <= tpot_s,
                min(most.values()),
            )
        cause = min(most, key=most.__getitem__)
        share = most[cause]
        step_s = interval_s(share)
        steps = streams * mean.decode_steps
        return RateBound(
            share / step_s, cause, role, share * steps, step_s * limits.pipeline_stages * steps
        )

    def unloaded_scale(self, role: Role, workload: Workload, objectives: SLOConfig) -> float:
        """The multiple of the objectives that enough requests would meet, if each came alone."""
        scales = []
        for request, (ttft_s, _) in zip(workload.requests, self._prompts(workload), strict=True):
            prompt, output = request.prompt_tokens, request.output_tokens
            scale = ttft_s / max(objectives.ttft_s, 1e-9) if role != "decode" else 0.0
            if role != "prefill" and output > 1:
                interval_s, whole_s = self.step_s(decode_shape(1, prompt + output // 2))
                tpot_s = interval_s if self._limits.async_scheduling else whole_s
                scale = max(scale, tpot_s / max(objectives.tpot_s, 1e-9))
            scales.append(scale if prompt + output <= self._max_model_len else math.inf)
        return sorted(scales)[math.ceil(TARGET_ATTAINMENT * len(scales)) - 1]

    def queueing_bound(self, workload: Workload, ttft_s: float, most: float) -> float:
        """The highest rate within `ttft_s` for a queue of these prompts, batched for free."""
        assert workload.rate is not None
        times = [each.arrival_s * workload.rate for each in workload.requests]
        prompts = self._prompts(workload)

        def passes(rate: float) -> bool:
            free_at, met = 0.0, 0
            for time, (alone_s, service_s) in zip(times, prompts, strict=True):
                arrival_s = time / rate
                free_at = max(free_at, arrival_s)
                met += free_at - arrival_s + alone_s <= ttft_s
                free_at += service_s
            return met >= TARGET_ATTAINMENT * len(times)

        return largest(passes, most) if most else 0.0

    def _prompts(self, workload: Workload) -> list[tuple[float, float]]:
        """Each prompt's time when alone, and its share of the time of full steps."""
        budget, times = self._limits.max_num_batched_tokens, []
        starts = shared_tokens(workload.requests, self._cache.enable_prefix_caching)
        for request, start in zip(workload.requests, starts, strict=True):
            tokens = request.prompt_tokens - start
            chunks = -(-tokens // budget)
            size = -(-tokens // chunks)
            shape = prefill_shape(size, start + (tokens - size) // 2)
            interval_s, whole_s = self.step_s(shape)
            fill = budget / size
            full_s, _ = self.step_s(StepShape(*(round(fill * each) for each in shape)), math.inf)
            times.append((whole_s + (chunks - 1) * interval_s, full_s * tokens / budget))
        return times


def front_end_rate(costs: Costs, mean: MeanRequest) -> float:
    host = costs.host
    each_s = host.request_s + host.prompt_token_s * mean.prompt
    each_s += host.output_token_s * (1 + mean.decode_steps)
    return 1 / each_s if each_s else math.inf


def cluster_bound(
    cluster: SimulatedCluster, mean: MeanRequest, tpot_s: float = math.inf
) -> RateBound:
    """The rate past which its queues would grow for ever. Instances that share count in full."""
    by_role: dict[Role, RateBound] = {}
    by_layout = {(each.config.role, each.config.layout): each for each in cluster.instances}
    counts = Counter((each.config.role, each.config.layout) for each in cluster.instances)
    for (role, layout), placement in by_layout.items():
        if placement.is_instant:
            continue
        replica = ReplicaBounds(placement, cluster.costs)
        one = replica.rate_bound(role, mean, tpot_s)
        if cluster.config.mode == "auto":
            rates = [replica.rate_bound(each, mean, tpot_s).rate for each in ("prefill", "decode")]
            apart = 1 / sum(1 / rate for rate in rates) if all(rates) else 0.0
            one = one._replace(rate=max(one.rate, apart))
        earlier = by_role[role].rate if role in by_role else 0.0
        by_role[role] = one._replace(rate=earlier + one.rate * counts[role, layout])
    front_end = RateBound(front_end_rate(cluster.costs, mean), "front end")
    lowest = min(*by_role.values(), front_end, key=lambda each: each.rate)
    # The decode batch is reported too, whichever role is the bottleneck.
    decoding = by_role.get("decode") or by_role.get("both") or lowest
    load = lowest.rate / decoding.rate if decoding.rate else 0.0
    return lowest._replace(streams=decoding.streams * load**2, decoding_s=decoding.decoding_s)


def largest(holds: Callable[[float], bool], most: float) -> float:
    """The largest value up to `most` that holds, to about 1%; 0 if it is under a 10,000th of it."""
    low, high = most / 1e4, most
    if holds(high):
        return high
    if not holds(low):
        return 0.0
    for _ in range(10):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _fluid_shape(mean: MeanRequest, prompts: float, streams: float) -> StepShape:
    """A step with the prefill of `prompts` requests, and all the decoding of `streams`."""
    count = math.floor(streams * mean.decode_steps + 1e-9)
    return StepShape(
        streams=count,
        stream_context=round(streams * mean.decode_context),
        prompt_tokens=round(prompts * mean.computed),
        prompt_pairs=round(prompts * mean.pairs),
        logit_rows=count + round(prompts),
    )
