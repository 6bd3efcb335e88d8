"""Causal attention over paged keys and values. TP ranks split it by query head."""

import msgspec

from splitserve.models.cache_groups import KVCacheSpec
from splitserve.models.layers.base import Flops, TPShard, WeightSpec, by_name
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.rope import RopeSpec
from splitserve.models.ops import (
    AllReduce,
    AttentionParams,
    Linear,
    NormAcrossHeads,
    Op,
    PagedAttention,
    Rope,
)


class AttentionSpec(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag="attention"):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec | None = None
    window: int | None = None  # the positions that a token sees, its own among them; None: all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormSpec | None = None  # over each head of the queries and keys, before RoPE
    qk_norm_across_heads: bool = False  # instead, over all the queries, and over all the keys
    sinks: bool = False

    @property
    def group_size(self) -> int:
        """Query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def cache(self) -> KVCacheSpec:
        return KVCacheSpec(head_dim=self.head_dim, window=self.window)

    def kv_heads(self, tp: TPShard) -> range:
        """Those that the rank's query heads read. A neighbour may hold one of them too."""
        heads = tp.split_heads(self.num_heads)
        return range(heads.start // self.group_size, (heads.stop - 1) // self.group_size + 1)

    def weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        size, heads = self.head_dim, tp.split_heads(self.num_heads)
        queries, keys = _columns(heads, size), _columns(self.kv_heads(tp), size)
        order = self.rope.head_order(size) if self.rope else ()

        def norm(name: str, columns: range) -> WeightSpec | None:
            outputs = columns if self.qk_norm_across_heads else range(size)
            weight = self.qk_norm.weight(name, tp) if self.qk_norm else None
            return weight._replace(outputs=outputs, head_order=order) if weight else None

        return by_name(
            tp.column_parallel("query", queries, self.qkv_bias)._replace(head_order=order),
            tp.column_parallel("key", keys, self.qkv_bias)._replace(head_order=order),
            tp.column_parallel("value", keys, self.qkv_bias),
            norm("query_norm", queries),
            norm("key_norm", keys),
            tp.vector("sinks", heads) if self.sinks else None,
            tp.row_parallel("attention_out", queries, self.out_bias),
        )

    def flops(self, tp: TPShard) -> Flops:
        w = self.weights(tp)
        return Flops(
            token=2 * (w["query"].size + w["attention_out"].size),
            kv=2 * (w["key"].size + w["value"].size),
            pair=4 * len(w["query"].outputs),
        )

    def forward(self, x: Op, tp: TPShard) -> list[Op]:
        assert tp.layer is not None
        w, heads = self.weights(tp), tp.split_heads(self.num_heads)
        q: Op = Linear(x, w["query"])
        k: Op = Linear(x, w["key"])
        params = AttentionParams(tp.layer, self.cache, heads, self.group_size, self.scale)
        size, norm = self.head_dim, self.qk_norm
        if norm and self.qk_norm_across_heads:
            repeated = size if params.group_offset else 0
            q = NormAcrossHeads(q, w["query_norm"], norm.eps, self.num_heads * size, 0)
            k = NormAcrossHeads(k, w["key_norm"], norm.eps, self.num_kv_heads * size, repeated)
        elif norm:
            q, k = norm.forward(q, w["query_norm"]), norm.forward(k, w["key_norm"])
        if self.rope:
            q, k = Rope(q, self.rope.padded(size)), Rope(k, self.rope.padded(size))
        attended = PagedAttention(q, k, Linear(x, w["value"]), params, w.get("sinks"))
        return [AllReduce(Linear(attended, w["attention_out"]))]


def _columns(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)
