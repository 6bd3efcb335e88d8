"""A decoder layer: a mixer and then an ffn, each added to the residual.

Each of the two is a tagged struct in a file of its own, and describes itself for a `TPShard`:

    both     `weights`, `flops`, and `forward`, which gives the terms to add to the residual
    a mixer  `cache`, `kv_heads`, and `num_heads`, which bounds the TP size
    an ffn   `activation_width`

Loading, the decoder, memory sizing and the cost models read only that.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import TypeAlias

import msgspec

from splitserve.models.layers.attention import AttentionSpec
from splitserve.models.layers.base import TPShard, WeightSpec
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.layers.norm import NormSpec
from splitserve.models.ops import Add, Op

MixerSpec: TypeAlias = AttentionSpec
FFNSpec: TypeAlias = MLPSpec | ExpertsSpec


class LayerNorms(msgspec.Struct, frozen=True, omit_defaults=True):
    """The mixer's norm and the ffn's."""

    spec: NormSpec
    post_norm: bool = False  # they follow each sum, instead of leading each branch


class LayerSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    mixer: MixerSpec
    ffn: FFNSpec
    norms: LayerNorms

    def weights(self, tp: TPShard) -> list[WeightSpec]:
        return [
            self.norms.spec.weight("attention_norm", tp),
            *self.mixer.weights(tp).values(),
            self.norms.spec.weight("mlp_norm", tp),
            *self.ffn.weights(tp).values(),
        ]

    def forward(self, x: Op, tp: TPShard) -> Op:
        norm = self.norms.spec
        for name, part in (("attention_norm", self.mixer), ("mlp_norm", self.ffn)):
            weight = norm.weight(name, tp)
            if self.norms.post_norm:
                x = norm.forward(reduce(Add, part.forward(x, tp), x), weight, in_place=True)
            else:
                x = reduce(Add, part.forward(norm.forward(x, weight), tp), x)
        return x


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
