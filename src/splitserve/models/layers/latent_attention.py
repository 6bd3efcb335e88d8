"""Attention that caches one latent vector for each position, in place of every head's KV.

TP ranks split the heads, and each computes and keeps the whole latent vector.
"""

from typing import ClassVar

import msgspec

from splitserve.config.model import KVQuantization
from splitserve.models.cache_groups import LatentCacheSpec
from splitserve.models.layers.base import Flops, TPShard, WeightSpec, by_name, head_columns
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.rope import RopeSpec
from splitserve.models.ops import AllReduce, LatentAttention, LatentParams, Linear, Op


class LatentAttentionSpec(
    msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag="latent_attention"
):
    num_heads: int
    rank: int  # of the latent vector
    query_rank: int | None  # the queries pass through a vector this narrow
    key_dim: int  # of a head, apart from the part that rotates
    value_dim: int
    rope: RopeSpec
    interleaved: bool  # the two dimensions of a rotating pair are stored side by side
    scale: float
    norm: NormSpec
    bias: bool = False  # of the projections from and to the hidden state, but for a full query
    kv_quantization: KVQuantization | None = None

    kv_from: ClassVar[None] = None

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def cache(self) -> LatentCacheSpec:
        return LatentCacheSpec(
            rank=self.rank, rope_dim=self.rope_dim, quantization=self.kv_quantization
        )

    def kv_heads(self, tp: TPShard) -> range:
        return range(1)

    def weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        heads, narrow = tp.split_heads(self.num_heads), self.query_rank
        keys, values, rotating = self.key_dim, self.value_dim, range(self.rope_dim)
        order = (*rotating[::2], *rotating[1::2]) if self.interleaved else tuple(rotating)

        def from_hidden(name: str, outputs: int) -> WeightSpec:
            return tp.column_parallel(name, range(outputs), self.bias)

        def to_queries(name: str, rows: list[int]) -> WeightSpec:
            """Checkpoints name the module differently if there is a low rank."""
            columns, inputs = head_columns(heads, len(rows)), range(narrow or tp.hidden_size)
            weight = WeightSpec(
                f"{name}_up" if narrow else name, tp.layer, "linear", columns, inputs
            )
            return weight.in_each_head(rows, keys + self.rope_dim)

        def from_latent(name: str, rows: range) -> WeightSpec:
            columns = head_columns(heads, len(rows))
            weight = WeightSpec(name, tp.layer, "dense", columns, range(self.rank))
            return weight.in_each_head(rows, keys + values)

        return by_name(
            from_hidden("query_down", narrow) if narrow else None,
            self.norm.weight("query_down_norm", tp, narrow) if narrow else None,
            to_queries("query", list(range(keys))),
            to_queries("query_rope", [keys + row for row in order]),
            from_hidden("latent", self.rank),
            from_hidden("key_rope", self.rope_dim)._replace(head_order=order),
            self.norm.weight("latent_norm", tp, self.rank),
            from_latent("key_up", range(keys)),
            from_latent("value_up", range(keys, keys + values)),
            tp.row_parallel("attention_out", head_columns(heads, values), self.bias),
        )

    def flops(self, tp: TPShard) -> Flops:
        """When it attends in the latent space."""
        w = self.weights(tp)
        kv = 2 * (w["latent"].size + w["key_rope"].size)
        total = 2 * sum(weight.size for weight in w.values() if weight.kind != "vector")
        pair = 2 * len(tp.split_heads(self.num_heads)) * (2 * self.rank + self.rope_dim)
        return Flops(token=total - kv, kv=kv, pair=pair)

    def activation_width(self, tp: TPShard) -> int:
        """Each head's query and result, also in the latent space, and what the heads share."""
        head = self.key_dim + self.value_dim + 2 * (self.rank + self.rope_dim)
        shared = 2 * ((self.query_rank or 0) + self.rank + self.rope_dim)
        return len(tp.split_heads(self.num_heads)) * head + shared

    def forward(self, x: Op, tp: TPShard) -> list[Op]:
        assert tp.layer is not None
        w, source, up = self.weights(tp), x, ""
        if self.query_rank:
            source, up = self.norm.forward(Linear(x, w["query_down"]), w["query_down_norm"]), "_up"
        heads, rope_scale = len(tp.split_heads(self.num_heads)), self.scale * self.rope.query_gain
        attended = LatentAttention(
            Linear(source, w[f"query{up}"]),
            Linear(source, w[f"query_rope{up}"]),
            self.norm.forward(Linear(x, w["latent"]), w["latent_norm"]),
            Linear(x, w["key_rope"]),
            w["key_up"],
            w["value_up"],
            LatentParams(
                tp.layer, self.cache, heads, self.rope.frequencies, self.scale, rope_scale
            ),
        )
        return [AllReduce(Linear(attended, w["attention_out"]))]
