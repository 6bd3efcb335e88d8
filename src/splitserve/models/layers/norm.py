"""RMSNorm and LayerNorm."""

from typing import Literal

import msgspec

from splitserve.models.layers.base import TPShard, WeightSpec

NormKind = Literal["rms", "layer"]


class NormSpec(msgspec.Struct, frozen=True, kw_only=True):
    kind: NormKind
    eps: float
    affine: bool = True  # it has a weight, and a LayerNorm a bias too

    def weight(self, name: str, tp: TPShard, width: int | None = None) -> WeightSpec:
        """Every rank holds all of it. `width` is the hidden size unless it is given."""
        whole = tp.replicated(name, width or tp.hidden_size, 1)
        bias = self.affine and self.kind == "layer"
        return whole._replace(kind="norm", bias=bias, stored=self.affine)
