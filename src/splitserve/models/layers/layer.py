"""A decoder layer: a mixer and then an ffn, each added to the residual.

Each of the two is a tagged struct in a file of its own, and describes itself for a `TPShard`:

    both     `weights`, `flops`, `activation_width`, and `forward`: the terms to add to the residual
    a mixer  `cache`, `kv_heads`, `kv_from`, and `num_heads`, which bounds the TP size

Loading, the decoder, memory sizing and the cost models read only that.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import TypeAlias

import msgspec

from splitserve.models.layers.attention import AttentionSpec
from splitserve.models.layers.base import TPShard, WeightSpec
from splitserve.models.layers.delta_rule import DeltaRuleSpec
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.latent_attention import LatentAttentionSpec
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.per_layer_input import PerLayerInputSpec
from splitserve.models.ops import Add, Op, ScaleResidual

MixerSpec: TypeAlias = AttentionSpec | LatentAttentionSpec | DeltaRuleSpec
FFNSpec: TypeAlias = MLPSpec | ExpertsSpec


class LayerNorms(msgspec.Struct, frozen=True, omit_defaults=True):
    """The mixer's norm and the ffn's."""

    spec: NormSpec
    post_norm: bool = False  # they follow each sum, instead of leading each branch
    sandwich: bool = False  # each branch ends with a norm too


class LayerSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    mixer: MixerSpec
    ffn: FFNSpec
    norms: LayerNorms
    per_layer_input: PerLayerInputSpec | None = None
    scales_residual: bool = False  # by a stored number, at the end

    def weights(self, tp: TPShard) -> list[WeightSpec]:
        norm, weights = self.norms.spec, []
        for name, part in self._branches:
            weights += [norm.weight(f"{name}_norm", tp), *part.weights(tp).values()]
            weights += [norm.weight(f"{name}_out_norm", tp)] * self.norms.sandwich
        weights += self.per_layer_input.weights(tp).values() if self.per_layer_input else ()
        return weights + [_residual_scale(tp)] * self.scales_residual

    def forward(self, x: Op, tp: TPShard, embedded: Op | None = None) -> Op:
        norm = self.norms.spec
        for name, part in self._branches:
            weight = norm.weight(f"{name}_norm", tp)
            if self.norms.post_norm:
                x = norm.forward(reduce(Add, part.forward(x, tp), x), weight, in_place=True)
            elif self.norms.sandwich:
                result = reduce(Add, part.forward(norm.forward(x, weight), tp))
                x = Add(x, norm.forward(result, norm.weight(f"{name}_out_norm", tp), in_place=True))
            else:
                x = reduce(Add, part.forward(norm.forward(x, weight), tp), x)
        if self.per_layer_input:
            assert embedded is not None
            x = Add(x, self.per_layer_input.forward(x, embedded, tp))
        return ScaleResidual(x, _residual_scale(tp)) if self.scales_residual else x

    @property
    def _branches(self) -> tuple[tuple[str, MixerSpec | FFNSpec], ...]:
        return ("attention", self.mixer), ("mlp", self.ffn)


def _residual_scale(tp: TPShard) -> WeightSpec:
    return tp.vector("residual_scale", range(1))


class LayerStack(msgspec.Struct, frozen=True):
    """A list of layers that holds each distinct one once, so that a spec stays small to send."""

    distinct: tuple[LayerSpec, ...]
    order: tuple[int, ...]

    @classmethod
    def of(cls, layers: Iterable[LayerSpec]) -> "LayerStack":
        indices: dict[LayerSpec, int] = {}
        order = tuple(indices.setdefault(layer, len(indices)) for layer in layers)
        return cls(tuple(indices), order)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> LayerSpec:
        return self.distinct[self.order[index]]

    def __iter__(self) -> Iterator[LayerSpec]:
        return (self.distinct[index] for index in self.order)
