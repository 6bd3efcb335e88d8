"""The dense MLP. TP ranks split its intermediate columns."""

import msgspec

from splitserve.models.layers.base import Flops, TPShard, WeightSpec, by_name
from splitserve.models.ops import Activation, ActivationKind, AllReduce, Linear, Multiply, Op


class MLPSpec(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag="mlp"):
    size: int
    activation: ActivationKind
    gated: bool
    bias: bool = False

    def weights(self, tp: TPShard, prefix: str = "") -> dict[str, WeightSpec]:
        mine = tp.split_columns(self.size)
        return by_name(
            tp.column_parallel(f"{prefix}gate", mine, self.bias) if self.gated else None,
            tp.column_parallel(f"{prefix}up", mine, self.bias),
            tp.row_parallel(f"{prefix}down", mine, self.bias),
        )

    def flops(self, tp: TPShard) -> Flops:
        return Flops(token=2 * sum(weight.size for weight in self.weights(tp).values()))

    def activation_width(self, tp: TPShard) -> int:
        """The most intermediate values that a token has at once."""
        return 3 * len(tp.split_columns(self.size))

    def forward(self, x: Op, tp: TPShard, prefix: str = "") -> list[Op]:
        *gate, up, down = self.weights(tp, prefix).values()
        hidden: Op = Activation(Linear(x, gate[0] if gate else up), self.activation)
        if gate:
            hidden = Multiply(hidden, Linear(x, up))
        return [AllReduce(Linear(hidden, down))]
