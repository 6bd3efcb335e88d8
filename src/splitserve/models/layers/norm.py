"""RMSNorm and LayerNorm."""

import msgspec

from splitserve.models.layers.base import TPShard, WeightSpec
from splitserve.models.ops import Norm, NormKind, Op


class NormSpec(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    kind: NormKind
    eps: float
    affine: bool = True  # it has a weight, and a LayerNorm a bias too
    multiplier: float = 1.0  # of an RMSNorm's result
    offset: float = 0.0  # added to the stored weight

    def weight(self, name: str, tp: TPShard, width: int | None = None) -> WeightSpec:
        """Every rank holds all of it. `width` is the hidden size unless it is given."""
        whole = tp.vector(name, range(width or tp.hidden_size))
        bias = self.affine and self.kind == "layer"
        return whole._replace(
            bias=bias, stored=self.affine, offset=self.offset, multiplier=self.multiplier
        )

    def forward(self, x: Op, weight: WeightSpec, *, in_place: bool = False) -> Op:
        return Norm(x, weight, self.kind, self.eps, in_place)
