"""Measured step costs, and their extension to layouts and thread counts that were not measured."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated

import msgspec

from splitserve.config.parallel import Layout
from splitserve.models.sharding import can_split
from splitserve.models.spec import ModelSpec
from splitserve.planning.costs.base import PositiveCount, Seconds, StageCost
from splitserve.planning.costs.work import StageWork, stage_work
from splitserve.protocol.step_shape import StepShape


class PiecewiseLinear(msgspec.Struct, frozen=True):
    """Seconds that rise with a count, in straight lines between knots. A count of 0 costs nothing.

    It is nearly flat while a step is memory-bound, and steeper once it is compute-bound. With
    experts it is steepest at first, while each token reads new ones.
    """

    first_s: Seconds  # at a count of 1
    knots: Annotated[tuple[PositiveCount, ...], msgspec.Meta(min_length=1, max_length=64)]
    slopes_s: tuple[Seconds, ...]  # from each knot to the next; the last has no end

    def __post_init__(self) -> None:
        rises = all(low < high for low, high in itertools.pairwise(self.knots))
        if self.knots[0] != 1 or not rises or len(self.slopes_s) != len(self.knots):
            raise ValueError("knots must rise from 1, and each needs a slope")

    def seconds(self, count: int) -> float:
        if not count:
            return 0.0
        passed = self.knots[: bisect_right(self.knots, count)]
        spans = (high - low for low, high in itertools.pairwise((*passed, count)))
        return self.first_s + sum(
            slope_s * span for slope_s, span in zip(self.slopes_s, spans, strict=False)
        )


class Curve(msgspec.Struct, frozen=True, kw_only=True):
    """One pass through the whole model, by `tp` ranks of `threads` threads each."""

    tp: PositiveCount
    threads: PositiveCount
    tokens: PiecewiseLinear  # the layers' matmuls, and their collectives
    draws: PiecewiseLinear  # logits and sampling, by the tokens sampled
    # Attention, by the fields of `StepShape`.
    stream_s: Seconds
    stream_context_s: Seconds
    prompt_context_s: Seconds
    prompt_pair_s: Seconds
    within_windows: bool = False  # it was fitted to what `StepShape.within` leaves of each step

    def seconds(self, shape: StepShape) -> float:
        return (
            self.tokens.seconds(shape.tokens)
            + self.draws.seconds(shape.logit_rows)
            + self.stream_s * shape.streams
            + self.stream_context_s * shape.stream_context
            + self.prompt_context_s * shape.prompt_context
            + self.prompt_pair_s * shape.prompt_pairs
        )


class FitError(msgspec.Struct, frozen=True, kw_only=True):
    """Relative errors on held-out steps."""

    tp: PositiveCount
    threads: PositiveCount
    shapes: int
    median: float  # 0, as is the next, if there were no such steps
    worst: float


class Collectives(msgspec.Struct, frozen=True):
    """The time that each layer adds when the TP size doubles, waiting included."""

    layer_s: Seconds
    layer_token_s: Seconds


@dataclass(frozen=True)
class Curves:
    """Implements `StepModel`."""

    model: ModelSpec
    curves: Sequence[Curve]
    collectives: Collectives | None  # None: only the measured TP sizes are known

    def supports(self, layout: Layout) -> bool:
        width = layout.stage_size
        is_known = self.collectives is not None or any(c.tp == width for c in self.curves)
        return is_known and can_split(self.model, layout)

    def stages(self, layout: Layout, threads: int) -> tuple[StageCost, ...]:
        # Data-parallel groups exchange about what as many TP ranks would sum.
        sizes, width = sorted({curve.tp for curve in self.curves}), layout.stage_size
        tp = max((size for size in sizes if size <= width), default=sizes[0])
        blend = _blend([curve for curve in self.curves if curve.tp == tp], threads)
        [whole] = stage_work(self.model, Layout(tp))
        doublings = max(0.0, math.log2(width / tp))
        added = self.collectives or Collectives(0.0, 0.0)
        return tuple(
            _stage(blend, work, whole, added, doublings) for work in stage_work(self.model, layout)
        )


def _blend(curves: list[Curve], threads: int) -> list[tuple[float, Curve]]:
    """Between two measured counts, time is taken as linear in 1 / threads (Amdahl's law)."""
    curves = sorted(curves, key=lambda curve: curve.threads)
    if threads <= curves[0].threads:
        return [(curves[0].threads / threads, curves[0])]
    for few, many in itertools.pairwise(curves):
        if threads < many.threads:
            share = (1 / threads - 1 / many.threads) / (1 / few.threads - 1 / many.threads)
            return [(share, few), (1 - share, many)]
    return [(1.0, curves[-1])]


def _knee(curve: Curve) -> float:
    """How many tokens take as long to multiply by a weight as it takes to read it.

    One token reads and multiplies by the same weights, and at the curve's end all are read anyway.
    """
    return max(1.0, curve.tokens.first_s / max(curve.tokens.slopes_s[-1], 1e-12))


def _weight_reads(work: StageWork, own: int, tokens: int, knee: float) -> float:
    """A stage's matmuls, in the time to read one weight. It divides up a measured time."""
    total = work.token_flops / 2 * math.hypot(1, own / knee)
    if experts := work.experts:
        use = experts.use(tokens)
        total += experts.layers * experts.size * math.hypot(use.reads, use.tokens / knee)
    return total


def _stage(
    blend: list[tuple[float, Curve]],
    work: StageWork,
    whole: StageWork,
    collectives: Collectives,
    doublings: float,
) -> StageCost:
    matmul_share = work.token_flops / whole.token_flops
    total_weight = sum(weight for weight, _ in blend)
    logit_share = work.logit_flops / whole.logit_flops
    query_share = work.pair_flops / max(whole.pair_flops, 1)
    kv_share = work.kv_values / max(whole.kv_values, 1)
    stream_share = work.state_values / whole.state_values if whole.state_values else query_share
    windows = work.windows if all(curve.within_windows for _, curve in blend) else ()
    stream_s = stream_share * sum(weight * curve.stream_s for weight, curve in blend)
    position_s = kv_share * sum(weight * curve.stream_context_s for weight, curve in blend)
    context_s = kv_share * sum(weight * curve.prompt_context_s for weight, curve in blend)
    pair_s = query_share * sum(weight * curve.prompt_pair_s for weight, curve in blend)

    @cache
    def tokens_s(own: int, others: int) -> float:
        count, share = own + others, matmul_share
        if whole.experts and count:
            knee = sum(weight * _knee(curve) for weight, curve in blend) / total_weight
            share = _weight_reads(work, own, count, knee) / _weight_reads(whole, count, count, knee)
        own_s = share * sum(weight * curve.tokens.seconds(count) for weight, curve in blend)
        layer_s = collectives.layer_s + collectives.layer_token_s * count
        return own_s + doublings * work.layers * layer_s

    @cache
    def sampling_s(count: int) -> float:
        return logit_share * sum(weight * curve.draws.seconds(count) for weight, curve in blend)

    def seconds(shape: StepShape) -> float:
        shape = shape.within(windows)
        streams, stream_context, prompt_tokens, prompt_context, pairs, sampled, others = shape
        return (
            tokens_s(streams + prompt_tokens, others)
            + sampling_s(sampled)
            + stream_s * streams
            + position_s * stream_context
            + context_s * prompt_context
            + pair_s * pairs
        )

    return seconds
