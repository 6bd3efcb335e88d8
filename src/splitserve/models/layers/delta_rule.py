"""The gated delta rule: a recurrence whose state has one size. TP ranks split it by key head."""

from typing import ClassVar

import msgspec

from splitserve.config.model import KVQuantization
from splitserve.models.cache_groups import StateCacheSpec
from splitserve.models.layers.base import Flops, TPShard, WeightSpec, by_name, head_columns
from splitserve.models.ops import AllReduce, DeltaRuleParams, GatedDeltaRule, Linear, Op

# For each number of the state: its decay, its update, and a product with the key and the query.
STATE_FLOPS = 7


class DeltaRuleSpec(
    msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag="delta_rule"
):
    num_heads: int  # of the queries and keys
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    eps: float
    kv_quantization: KVQuantization | None = None  # of the other layers; see `StateCacheSpec`

    kv_from: ClassVar[None] = None

    @property
    def cache(self) -> StateCacheSpec:
        return StateCacheSpec(
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            value_heads=self.num_value_heads // self.num_heads,
            conv_size=self.conv_size,
            quantization=self.kv_quantization,
        )

    def kv_heads(self, tp: TPShard) -> range:
        return tp.split_heads(self.num_heads)

    def weights(self, tp: TPShard) -> dict[str, WeightSpec]:
        """Named after `GatedDeltaRule`'s fields, with a prefix where attention has the name too."""
        keys = head_columns(self.kv_heads(tp), self.key_dim)
        value_heads = head_columns(self.kv_heads(tp), self.cache.value_heads)
        values, taps = head_columns(value_heads, self.value_dim), range(self.conv_size)
        convolved = {"query": keys, "key": keys, "value": values}
        return by_name(
            *(tp.column_parallel(f"delta_{name}", c, False) for name, c in convolved.items()),
            tp.column_parallel("delta_gate", values, False),
            tp.column_parallel("delta_beta", value_heads, False)._replace(kind="dense"),
            tp.column_parallel("delta_decay", value_heads, False)._replace(kind="dense"),
            *(WeightSpec(f"{n}_conv", tp.layer, "conv", c, taps) for n, c in convolved.items()),
            tp.vector("log_rate", value_heads),
            tp.vector("decay_bias", value_heads),
            tp.vector("delta_norm", range(self.value_dim)),
            tp.row_parallel("delta_out", values, False),
        )

    def flops(self, tp: TPShard) -> Flops:
        w = self.weights(tp)
        total = 2 * sum(weight.size for weight in w.values() if weight.kind != "vector")
        token = 2 * (w["delta_gate"].size + w["delta_out"].size)
        state = len(w["delta_value"].outputs) * self.key_dim
        return Flops(token=token, kv=total - token + STATE_FLOPS * state)

    def activation_width(self, tp: TPShard) -> int:
        """The channels before and after the convolution, the gate and the result."""
        cache = self.cache
        return len(self.kv_heads(tp)) * 2 * (cache.channels + cache.value_heads * self.value_dim)

    def forward(self, x: Op, tp: TPShard) -> list[Op]:
        assert tp.layer is not None
        w = self.weights(tp)
        params = DeltaRuleParams(tp.layer, self.cache, len(self.kv_heads(tp)), self.eps)
        fields = {name.removeprefix("delta_"): w[name] for name in w if name != "delta_out"}
        return [AllReduce(Linear(GatedDeltaRule(x, **fields, params=params), w["delta_out"]))]
