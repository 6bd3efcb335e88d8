"""The ops that a forward pass is written in. They form a graph, which a back end compiles.

An op names its inputs, its weights and its own settings, and holds no data. Its result has one row
for each token of the step. Token ids, positions and block tables are the back end's to know.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, dataclass_transform

import msgspec

from splitserve.models.cache_groups import KVCacheSpec, LatentCacheSpec, StateCacheSpec
from splitserve.models.layers.base import WeightSpec
from splitserve.models.routing import Routing

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu"]
NormKind = Literal["rms", "layer"]


class ClampedSwiGLU(msgspec.Struct, frozen=True):
    """`g * sigmoid(alpha * g) * (u + 1)`: the gate is capped at `limit`, and `up` at ±`limit`."""

    alpha: float
    limit: float


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Each subclass is a frozen dataclass. Two ops are equal only if they are one object."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, eq=False, repr=False)

    @property
    def inputs(self) -> dict[str, "Op"]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Op)}

    @property
    def weights(self) -> list[WeightSpec]:
        return [value for value in vars(self).values() if isinstance(value, WeightSpec)]


class Embedding(Op):
    """`projection(scale * tokens[id]) + positions[at]`. Another rank's token looks up zeros."""

    tokens: WeightSpec
    projection: WeightSpec | None
    positions: WeightSpec | None
    scale: float = 1.0


class StageInput(Op):
    """The residual that the previous pipeline stage produced."""


class Linear(Op):
    x: Op
    weight: WeightSpec


class Norm(Op):
    """Over each run of columns that is as wide as the weight: a whole row, or one head."""

    x: Op
    weight: WeightSpec
    kind: NormKind
    eps: float
    in_place: bool = False  # it may overwrite `x`, and stays in float32 for the residual


class NormAcrossHeads(Op):
    """An RMS norm of a row that TP ranks split: the sum of its squares is summed over them."""

    x: Op
    weight: WeightSpec  # as wide as the rank's part
    eps: float
    width: int  # of the whole row
    repeated: int  # the rank's first columns that an earlier rank holds too, and counts


class Rope(Op):
    """In a head, dimensions `i` and `i + head_dim / 2` rotate by `position * frequencies[i]`."""

    x: Op
    frequencies: tuple[float, ...]


class AttentionParams(NamedTuple):
    layer: int  # whose pages it uses
    cache: KVCacheSpec
    heads: range  # the rank's query heads, in the whole model's indices
    # Query head `h` reads KV head `h // group_size`, so a rank's outer groups may be partial.
    group_size: int
    scale: float

    @property
    def group_offset(self) -> int:
        """The heads of the rank's first group that an earlier rank holds."""
        return self.heads.start % self.group_size


class PagedAttention(Op):
    """Store the keys and values in the layer's pages, and attend causally within its window.

    With none, it only reads the pages, which an earlier layer has filled in this step.
    """

    query: Op
    key: Op | None
    value: Op | None
    params: AttentionParams
    # For each of the rank's heads, one more score in the softmax, unscaled and with no value.
    sinks: WeightSpec | None = None
    gate: Op | None = None  # its sigmoid multiplies the result


class LatentParams(NamedTuple):
    layer: int
    cache: LatentCacheSpec
    heads: int  # on this rank
    frequencies: tuple[float, ...]  # as in `Rope`
    scale: float
    rope_scale: float


class LatentAttention(Op):
    """Store `latent` and the rotated `key_rope` in the layer's pages, and attend causally.

    With `K` and `V` for a head's rows of `key_up` and `value_up`, a position's value is `V latent`,
    and its score is `scale * query . (K latent) + rope_scale * rope(query_rope) . rope(key_rope)`.
    """

    query: Op
    query_rope: Op
    latent: Op
    key_rope: Op
    key_up: WeightSpec
    value_up: WeightSpec
    params: LatentParams


class DeltaRuleParams(NamedTuple):
    layer: int
    cache: StateCacheSpec
    heads: int  # key heads on this rank
    eps: float  # of the result's norm


class GatedDeltaRule(Op):
    """Six projections of `x`, and a recurrence over each chunk's tokens, in float32.

    The query, key and value each pass a causal convolution of each channel, and then SiLU. A head's
    `q` and `k` are then divided by `sqrt(sum of squares + 1e-6)`, and `q` by `sqrt(key_dim)` too.
    Value head `h` reads key head `h // value_heads`, and has a `[key_dim, value_dim]` matrix `S`:

        S *= exp(-exp(log_rate) * softplus(decay + decay_bias))
        S += outer(k, sigmoid(beta) * (v - k @ S))
        result = rms_norm(q @ S) * norm * silu(gate)

    A chunk at position 0 begins with zeros, and any other with what its blocks hold. It leaves its
    last state there. If it has a `snapshot`, it also writes the state at that position there.
    """

    x: Op
    query: WeightSpec
    key: WeightSpec
    value: WeightSpec
    gate: WeightSpec
    beta: WeightSpec
    decay: WeightSpec
    query_conv: WeightSpec
    key_conv: WeightSpec
    value_conv: WeightSpec
    log_rate: WeightSpec
    decay_bias: WeightSpec
    norm: WeightSpec
    params: DeltaRuleParams


class Activation(Op):
    x: Op
    kind: ActivationKind


class Experts(Op):
    """Route each row over all the experts, and sum the weighted results of those that are `held`.

    An expert gives `down(activation(gate(x)) * up(x))`. A row that chose none of the rank's gets
    zeros. The order of a row's sum depends on that row alone, and the router's logits are float32.
    """

    x: Op
    router: WeightSpec
    correction_bias: WeightSpec | None
    gate: WeightSpec
    up: WeightSpec
    down: WeightSpec
    routing: Routing
    activation: ActivationKind | ClampedSwiGLU
    router_x: Op | None = None  # what the router reads, if not `x`
    scales: WeightSpec | None = None  # one for each of all the experts; it multiplies their weights

    @property
    def is_shared(self) -> bool:
        """Every row goes through it, so it is no part of the experts' load."""
        return self.routing.count == 1

    @property
    def held(self) -> range:
        assert self.up.experts is not None
        return self.up.experts


class Dispatch(Op):
    """The rows of every data-parallel group, in order. Only `Experts` and its norms read them."""

    x: Op


class Combine(Op):
    """This group's rows of `x`, which follows a `Dispatch`, summed over the groups in order."""

    x: Op


class Multiply(Op):
    x: Op
    y: Op


class Add(Op):
    """A back end may overwrite `residual`, so no later op may read it."""

    residual: Op
    x: Op


class ScaleResidual(Op):
    """Times the weight's one value. A back end may overwrite `x`."""

    x: Op
    weight: WeightSpec


class SoftCap(Op):
    """`cap * tanh(x / cap)`. A back end may overwrite `x`."""

    x: Op
    cap: float


class AllReduce(Op):
    """The sum over the TP group."""

    x: Op


class LogitRows(Op):
    """Only the rows for which the step's chunks want logits."""

    x: Op


class GatherLogits(Op):
    """The TP ranks' parts of the vocabulary side by side, on the group's first rank."""

    x: Op
