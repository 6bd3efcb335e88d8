"""Costs estimated for a GPU that is not at hand, from its data sheet and the model's shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from splitserve.config.model import DTYPE_BYTES, DType
from splitserve.config.parallel import Layout
from splitserve.models.footprint import head_bytes, layers_bytes, routed_bytes
from splitserve.models.layers.delta_rule import STATE_FLOPS
from splitserve.models.sharding import can_split
from splitserve.models.spec import ModelSpec
from splitserve.planning.costs.base import (
    Contention,
    Costs,
    Hardware,
    HostCosts,
    LinkSpeed,
    StageCost,
)
from splitserve.planning.costs.work import (
    ROUTING_SKEW,
    ExpertWork,
    StageWork,
    stage_work,
)
from splitserve.protocol.step_shape import StepShape

# Assumed shares of the data sheet's figures.
MATMUL_EFFICIENCY = 0.7
ATTENTION_EFFICIENCY = 0.45
MEMORY_EFFICIENCY = 0.8
LINK_EFFICIENCY = 0.75
# Assumed too: a layer's dozen kernels each take a moment to fill and drain the GPU.
LAYER_S = 40e-6
EXPERT_LAYER_S = 20e-6  # more, to route the tokens, group them and add up their results
# Times that a token's hidden state crosses memory in a layer, outside the matmuls.
_ROW_PASSES = 16
_LOGIT_BYTES = 4
_NETWORK_LATENCY_S = 50e-6

ASSUMED_HOST = HostCosts(
    request_s=1e-3,
    prompt_token_s=1.5e-6,
    output_token_s=30e-6,
    client_request_s=0.0,
    client_token_s=0.0,
    hop_s=0.2e-3,
    step_s=0.2e-3,
    chunk_s=5e-6,
)


@dataclass(frozen=True)
class GpuSheet:
    name: str
    memory_mib: int
    bytes_per_s: float
    half_flops: float  # dense, on tensor cores
    float32_flops: float
    peer_bytes_per_s: float  # to another GPU of the node, one way
    peer_latency_s: float  # of one collective
    network_bits_per_s: float  # assumed, for each GPU

    def hardware(self) -> Hardware:
        network_bytes_per_s = self.network_bits_per_s / 8 * LINK_EFFICIENCY
        return Hardware(
            name=self.name,
            device="cuda",
            devices_per_node=8,
            memory_bytes=self.memory_mib << 20,
            within_node=LinkSpeed(self.peer_latency_s, self.peer_bytes_per_s * LINK_EFFICIENCY),
            between_nodes=LinkSpeed(_NETWORK_LATENCY_S, network_bytes_per_s),
        )


GPUS = {
    "A100": GpuSheet("A100 SXM 80 GB", 81920, 2.039e12, 312e12, 19.5e12, 300e9, 20e-6, 200e9),
    "H100": GpuSheet("H100 SXM 80 GB", 81559, 3.35e12, 989e12, 67e12, 450e9, 15e-6, 400e9),
    "H200": GpuSheet("H200 SXM 141 GB", 143771, 4.8e12, 989e12, 67e12, 450e9, 15e-6, 400e9),
    "L40S": GpuSheet("L40S 48 GB", 46068, 0.864e12, 362e12, 91.6e12, 32e9, 30e-6, 100e9),
}


def all_reduce_s(link: LinkSpeed, ranks: int, size_bytes: float) -> float:
    """A ring sends each rank's share twice around."""
    return link.seconds(2 * (ranks - 1) / ranks * size_bytes) if ranks > 1 else 0.0


@dataclass(frozen=True)
class Roofline:
    """Implements `StepModel`."""

    gpu: GpuSheet
    model: ModelSpec
    dtype: DType

    def supports(self, layout: Layout) -> bool:
        return can_split(self.model, layout)

    def stages(self, layout: Layout, threads: int) -> tuple[StageCost, ...]:
        return tuple(self._stage(work, layout) for work in stage_work(self.model, layout))

    def experts(self, work: ExpertWork) -> Callable[[int], float]:
        """The time of a stage's routed experts on its busiest rank, by the step's tokens."""
        [whole] = stage_work(self.model, Layout())
        assert whole.experts is not None
        weights = whole.experts.layers * whole.experts.held * whole.experts.size
        read_s = work.size / weights * routed_bytes(self.model, self.dtype) * self._byte_s
        multiply_s = 2 * work.size / (self._peak * MATMUL_EFFICIENCY)
        # An expert's input, its gated columns and its result are each written or read twice.
        values = 2 * (2 * self.model.hidden_size + work.columns)
        row_s = values * DTYPE_BYTES[self.dtype] * self._byte_s

        def seconds(count: int) -> float:
            reads, tokens = work.use(count)
            layer_s = math.hypot(reads * read_s, tokens * multiply_s) + tokens * row_s
            return work.layers * (EXPERT_LAYER_S + layer_s)

        return cache(seconds)

    @property
    def _peak(self) -> float:
        return self.gpu.float32_flops if self.dtype == "float32" else self.gpu.half_flops

    @property
    def _byte_s(self) -> float:
        return 1 / (self.gpu.bytes_per_s * MEMORY_EFFICIENCY)

    def _exchanges_s(self, dp: int, own: int, others: int) -> float:
        """Rows go to every other group, and their results come back."""
        link = self.gpu.hardware().within_node
        rows = max(own * (dp - 1), others)  # that the busiest group sends, or receives
        return 2 * link.seconds(rows * self.model.hidden_size * DTYPE_BYTES[self.dtype])

    def _stage(self, work: StageWork, layout: Layout) -> StageCost:
        gpu, size, tp = self.gpu, DTYPE_BYTES[self.dtype], layout.tp
        peak, byte_s = self._peak, self._byte_s
        flop_s = 1 / (peak * MATMUL_EFFICIENCY)
        link, row_bytes = gpu.hardware().within_node, self.model.hidden_size * size
        reduce_s = all_reduce_s(link, tp, 0)
        reduce_token_s = all_reduce_s(link, tp, row_bytes) - reduce_s

        fixed_s = work.layers * (LAYER_S + 2 * reduce_s)
        token_s = work.layers * (_ROW_PASSES * row_bytes * byte_s + 2 * reduce_token_s)
        [whole] = stage_work(self.model, Layout())
        layers_share = work.token_flops / whole.token_flops
        unrouted_bytes = layers_bytes(self.model, self.dtype) - routed_bytes(self.model, self.dtype)
        read_s = layers_share * unrouted_bytes * byte_s
        experts_s = self.experts(work.experts) if work.experts else None
        exchanges = work.experts.layers if work.experts and layout.dp > 1 else 0
        multiply_s = work.token_flops * flop_s
        position_s = work.kv_values * _kv_value_bytes(self.model, self.dtype) * byte_s
        pair_s = work.pair_flops / (peak * ATTENTION_EFFICIENCY)
        stream_position_s = max(position_s, pair_s)  # many heads can share a latent vector
        state_s = 2 * work.state_values * DTYPE_BYTES["float32"] * byte_s
        token_s += STATE_FLOPS * work.state_values / (gpu.float32_flops * MATMUL_EFFICIENCY)
        logits_share = work.logit_flops / whole.logit_flops
        logits_read_s = logits_share * head_bytes(self.model, self.dtype) * byte_s
        logits_multiply_s = work.logit_flops * flop_s
        logit_bytes = self.model.vocab_size * _LOGIT_BYTES if work.logit_flops else 0
        sample_s = logit_bytes * (2 * byte_s + (tp - 1) / tp / link.bytes_per_s)
        hypot = math.hypot  # a rounded knee: no kernel reaches both limits at once

        def seconds(shape: StepShape) -> float:
            streams, stream_context, prompt_tokens, prompt_context, pairs, logit_rows, others = (
                shape.within(work.windows)
            )
            tokens = streams + prompt_tokens
            total = fixed_s + token_s * tokens + hypot(read_s, multiply_s * tokens)
            total += stream_position_s * stream_context + position_s * prompt_context
            total += pair_s * pairs
            if state_s:
                total += state_s * (streams + shape.prompts)
            if experts_s:
                total += experts_s(tokens + others)
            if exchanges:
                total += exchanges * self._exchanges_s(layout.dp, tokens, others)
            if logit_rows:
                total += (
                    hypot(logits_read_s, logits_multiply_s * logit_rows) + sample_s * logit_rows
                )
            return total

        return seconds


def _kv_value_bytes(model: ModelSpec, dtype: DType) -> float:
    """With its share of any scales, which is about the same in every layer."""
    cache = model.layers[0].mixer.cache
    return cache.token_bytes(dtype) / cache.token_values


def estimate(gpu: GpuSheet, model: ModelSpec, dtype: DType) -> Costs:
    notes = [
        f"assumes {MEMORY_EFFICIENCY:.0%} of memory bandwidth, {MATMUL_EFFICIENCY:.0%} of peak "
        f"in matmuls and {ATTENTION_EFFICIENCY:.0%} in attention"
    ]
    if model.experts:
        notes.append(
            f"assumes that experts are picked {ROUTING_SKEW:.0%} more or less often than the mean"
        )
    return Costs(
        origin="estimated",
        label=f"estimated for {gpu.name} from its data sheet; nothing was measured",
        notes=tuple(notes),
        dtype=dtype,
        hardware=gpu.hardware(),
        host=ASSUMED_HOST,
        sharing=Contention(),
        steps=Roofline(gpu, model, dtype),
        activation_bytes=model.hidden_size * 4,
    )
