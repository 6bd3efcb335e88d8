"""Causal attention over paged keys and values. TP ranks split it by query head."""

import msgspec

from splitserve.config.model import KVQuantization
from splitserve.models.cache_groups import KVCacheSpec
from splitserve.models.layers.base import Flops, TPShard, WeightSpec, by_name, head_columns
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
    gated: bool = False  # a head's query is stored with a gate for its result
    value_norm: bool = False  # `qk_norm` of each head of the values, with no weight
    key_as_value: bool = False  # one projection gives both
    kv_from: int | None = None  # an earlier layer, whose KV it reads in place of having any
    kv_quantization: KVQuantization | None = None

    @property
    def group_size(self) -> int:
        """Query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def cache(self) -> KVCacheSpec:
        return KVCacheSpec(
            head_dim=self.head_dim, window=self.window, quantization=self.kv_quantization
        )

    def kv_heads(self, tp: TPShard) -> range:
        """Those that the rank's query heads read. A neighbour may hold one of them too."""
        heads = tp.split_heads(self.num_heads)
        return range(heads.start // self.group_size, (heads.stop - 1) // self.group_size + 1)

    def weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        size, heads, bias = self.head_dim, tp.split_heads(self.num_heads), self.qkv_bias
        queries, keys = head_columns(heads, size), head_columns(self.kv_heads(tp), size)
        order = self.rope.head_order(size) if self.rope else ()

        def norm(name: str, columns: range) -> WeightSpec | None:
            outputs = columns if self.qk_norm_across_heads else range(size)
            weight = self.qk_norm.weight(name, tp) if self.qk_norm else None
            return weight._replace(outputs=outputs, head_order=order) if weight else None

        query = tp.column_parallel("query", queries, bias)._replace(head_order=order)
        gate = query._replace(name="attention_gate").in_each_head(range(size, 2 * size), 2 * size)
        query_norm, has_kv = norm("query_norm", queries), self.kv_from is None
        if self.rope and self.rope.query_gain != 1:
            assert query_norm is not None
            query_norm = query_norm._replace(multiplier=self.rope.query_gains(size))
        value_norm = tp.vector("value_norm", range(size))._replace(stored=False)
        return by_name(
            query.in_each_head(order or range(size), 2 * size) if self.gated else query,
            tp.column_parallel("key", keys, bias)._replace(head_order=order) if has_kv else None,
            tp.column_parallel("value", keys, bias) if has_kv and not self.key_as_value else None,
            gate if self.gated else None,
            query_norm,
            norm("key_norm", keys) if has_kv else None,
            value_norm if has_kv and self.value_norm else None,
            tp.vector("sinks", heads) if self.sinks else None,
            tp.row_parallel("attention_out", queries, self.out_bias),
        )

    def flops(self, tp: TPShard) -> Flops:
        w = self.weights(tp)
        return Flops(
            token=2 * (w["query"].size * (1 + self.gated) + w["attention_out"].size),
            kv=2 * sum(w[name].size for name in ("key", "value") if name in w),
            pair=4 * len(w["query"].outputs),
        )

    def activation_width(self, tp: TPShard) -> int:
        """The most intermediate values that a token has at once."""
        heads = (2 + self.gated) * len(tp.split_heads(self.num_heads)) + 2 * len(self.kv_heads(tp))
        return heads * self.head_dim

    def forward(self, x: Op, tp: TPShard) -> list[Op]:
        layer = tp.layer if self.kv_from is None else self.kv_from
        assert layer is not None
        w, heads = self.weights(tp), tp.split_heads(self.num_heads)
        params = AttentionParams(layer, self.cache, heads, self.group_size, self.scale)
        q = self._positioned(Linear(x, w["query"]), w.get("query_norm"), self.num_heads, 0)
        k = v = None
        if self.kv_from is None:
            key, repeated = Linear(x, w["key"]), self.head_dim if params.group_offset else 0
            k = self._positioned(key, w.get("key_norm"), self.num_kv_heads, repeated)
            v = self._values(key if self.key_as_value else Linear(x, w["value"]), w)
        gate = Linear(x, w["attention_gate"]) if self.gated else None
        attended = PagedAttention(q, k, v, params, w.get("sinks"), gate)
        return [AllReduce(Linear(attended, w["attention_out"]))]

    def _positioned(self, x: Op, weight: WeightSpec | None, heads: int, repeated: int) -> Op:
        """Queries or keys, after any norm and any RoPE."""
        if self.qk_norm and weight and self.qk_norm_across_heads:
            x = NormAcrossHeads(x, weight, self.qk_norm.eps, heads * self.head_dim, repeated)
        elif self.qk_norm and weight:
            x = self.qk_norm.forward(x, weight)
        return Rope(x, self.rope.padded(self.head_dim)) if self.rope else x

    def _values(self, x: Op, w: dict[str, WeightSpec]) -> Op:
        return self.qk_norm.forward(x, w["value_norm"]) if self.qk_norm and self.value_norm else x
