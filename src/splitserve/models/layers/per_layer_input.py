"""A third branch of a layer, which mixes in an embedding of the token that is the layer's own.

TP ranks split its table by vocabulary. Its matrices are small, so each rank holds them whole.
"""

import msgspec
from msgspec.structs import replace

from splitserve.models.layers.base import Flops, TPShard, WeightSpec, by_name
from splitserve.models.layers.norm import NormSpec
from splitserve.models.ops import (
    Activation,
    ActivationKind,
    Add,
    AllReduce,
    Embedding,
    Linear,
    Multiply,
    Op,
)

_HALF = 2**-0.5  # the share of each of the input's two terms


class PerLayerInputSpec(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    size: int
    vocab_size: int
    activation: ActivationKind
    norm: NormSpec

    def weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        hidden, size, vocab = tp.hidden_size, self.size, tp.split_columns(self.vocab_size)
        return by_name(
            WeightSpec("input_tokens", tp.layer, "table", vocab, range(size)),
            tp.replicated("input_projection", size, hidden),
            self._projection_norm(tp).weight("input_projection_norm", tp, size),
            tp.replicated("input_gate", size, hidden),
            tp.replicated("input_out", hidden, size),
            self.norm.weight("input_out_norm", tp),
        )

    def flops(self, tp: TPShard) -> Flops:
        return Flops(token=2 * 3 * self.size * tp.hidden_size)

    def forward(self, x: Op, embedded: Op, tp: TPShard) -> Op:
        """The term to add to the residual `x`. `embedded` is the model's own embedding."""
        table, projection, projection_norm, gate, out, out_norm = self.weights(tp).values()
        projected = Linear(embedded, projection)
        own = Add(
            self._projection_norm(tp).forward(projected, projection_norm, in_place=True),
            AllReduce(Embedding(table, None, None, self.size**0.5 * _HALF)),
        )
        gated = Multiply(Activation(Linear(x, gate), self.activation), own)
        return self.norm.forward(Linear(gated, out), out_norm, in_place=True)

    def _projection_norm(self, tp: TPShard) -> NormSpec:
        """Its input is divided by the root of the hidden size, which only epsilon can tell."""
        return replace(self.norm, eps=self.norm.eps * tp.hidden_size, multiplier=_HALF)
