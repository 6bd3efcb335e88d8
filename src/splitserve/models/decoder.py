"""The one decoder. Families differ in their `ModelSpec` and their tensor names, not here."""

from collections.abc import Callable
from typing import Generic, Protocol

from splitserve.models.ops import Linear, Norm, Ops, T, Weight
from splitserve.spec.geometry import Shard
from splitserve.spec.model import ModelSpec


class Weights(Protocol):
    """A checkpoint under the decoder's own names. Ranges select part of a matrix."""

    def table(self, name: str, rows: range | None = None) -> Weight:
        """`tokens`, `positions` or `head`."""

    def norm(self, name: str, layer: int | None = None) -> Norm:
        """A layer's `attention_norm` or `mlp_norm`, or `final_norm`."""

    def linear(
        self, name: str, layer: int, *, outputs: range | None = None, inputs: range | None = None
    ) -> Linear:
        """A layer's `query`, `key`, `value`, `attention_out`, `gate`, `up` or `down`."""


class Layer(Generic[T]):
    def __init__(
        self, ops: Ops[T], model: ModelSpec, shard: Shard, weights: Weights, index: int
    ) -> None:
        def of_heads(heads: range) -> range:
            return range(heads.start * model.head_dim, heads.stop * model.head_dim)

        def column_parallel(name: str, outputs: range) -> Linear:
            return weights.linear(name, index, outputs=outputs)

        def row_parallel(name: str, inputs: range) -> Linear:
            part = weights.linear(name, index, inputs=inputs)
            return part if shard.tp_rank == 0 else Linear(part.weight)

        self.attention_norm = ops.norm(weights.norm("attention_norm", index))
        self.attention = ops.attention(
            index - shard.layers.start,
            column_parallel("query", of_heads(shard.heads)),
            column_parallel("key", of_heads(shard.kv_heads)),
            column_parallel("value", of_heads(shard.kv_heads)),
        )
        self.add_attention = ops.residual(row_parallel("attention_out", of_heads(shard.heads)))
        self.mlp_norm = ops.norm(weights.norm("mlp_norm", index))
        self.mlp = ops.activated(
            column_parallel("up", shard.mlp),
            column_parallel("gate", shard.mlp) if model.gated_mlp else None,
        )
        self.add_mlp = ops.residual(row_parallel("down", shard.mlp))

    def __call__(self, x: T) -> T:
        x = self.add_attention(x, self.attention(self.attention_norm(x)))
        return self.add_mlp(x, self.mlp(self.mlp_norm(x)))


class Head(Generic[T]):
    def __init__(self, ops: Ops[T], model: ModelSpec, shard: Shard, weights: Weights) -> None:
        self.sampled_rows = ops.sampled_rows()
        self.norm = ops.norm(weights.norm("final_norm"))
        if model.tied_embeddings and shard.is_first_stage:
            self.logits = ops.logits(None)
        else:
            name = "tokens" if model.tied_embeddings else "head"
            self.logits = ops.logits(weights.table(name, shard.vocab))

    def __call__(self, x: T) -> T:
        return self.logits(self.norm(self.sampled_rows(x)))


class Decoder(Generic[T]):
    """One rank's part of the forward pass."""

    def __init__(self, ops: Ops[T], model: ModelSpec, shard: Shard, weights: Weights) -> None:
        if shard.is_first_stage:
            positions = None if model.rope else weights.table("positions")
            self.input = ops.embedding(weights.table("tokens", shard.vocab), positions)
        else:
            self.input = ops.stage_input()
        self.parts: list[Callable[[T], T]] = [
            Layer(ops, model, shard, weights, index) for index in shard.layers
        ]
        if shard.is_last_stage:
            self.parts.append(Head(ops, model, shard, weights))

    def __call__(self) -> T:
        x = self.input()
        for part in self.parts:
            x = part(x)
        return x
