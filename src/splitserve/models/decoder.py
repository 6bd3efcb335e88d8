"""The one decoder. Families differ in their `ModelSpec` and their tensor names, not here."""

from collections.abc import Callable
from typing import Generic, Protocol

from splitserve.models.layers.base import by_name
from splitserve.models.ops import HeadNorms, Linear, Norm, Ops, T, Weight
from splitserve.models.sharding import Shard
from splitserve.models.spec import ModelSpec


class Weights(Protocol):
    """A checkpoint under the decoder's own names. Ranges select part of a matrix."""

    def table(self, name: str, rows: range | None = None) -> Weight:
        """`tokens` or `positions`."""

    def norm(self, name: str, layer: int | None = None) -> Norm:
        """A layer's `attention_norm`, `query_norm`, `key_norm` or `mlp_norm`, or `final_norm`."""

    def linear(
        self,
        name: str,
        layer: int | None = None,
        *,
        outputs: range | None = None,
        inputs: range | None = None,
    ) -> Linear:
        """A layer's `query`, `key`, `value`, `attention_out`, `gate`, `up` or `down`.

        With no layer: `head`, `project_in` or `project_out`.
        """


class Layer(Generic[T]):
    def __init__(
        self, ops: Ops[T], model: ModelSpec, shard: Shard, weights: Weights, index: int
    ) -> None:
        layer = model.layers[index]
        declared = by_name(*layer.weights(shard.tp.at(index)))

        def linear(name: str) -> Linear:
            mine = declared[name]
            part = weights.linear(name, index, outputs=mine.outputs, inputs=mine.inputs)
            return part if mine.bias else Linear(part.weight)

        def norms(name: str) -> tuple[Callable[[T], T], Callable[[T], T]]:
            """What comes before a branch, and what follows its sum."""
            norm = weights.norm(name, index)
            if layer.norms.post_norm:
                return ops.norm(None), ops.residual_norm(norm)
            return ops.norm(norm), lambda x: x

        head_norms = None
        if layer.mixer.qk_norm:
            query, key = weights.norm("query_norm", index), weights.norm("key_norm", index)
            head_norms = HeadNorms(query.weight, key.weight)
        self.before_attention, self.after_attention = norms("attention_norm")
        self.attention = ops.attention(
            index - shard.layers.start,
            linear("query"),
            linear("key"),
            linear("value"),
            head_norms,
            layer.mixer.window,
        )
        self.add_attention = ops.residual(linear("attention_out"))
        self.before_mlp, self.after_mlp = norms("mlp_norm")
        self.mlp = ops.activated(
            linear("up"),
            linear("gate") if layer.ffn.gated else None,
        )
        self.add_mlp = ops.residual(linear("down"))

    def __call__(self, x: T) -> T:
        x = self.after_attention(self.add_attention(x, self.attention(self.before_attention(x))))
        return self.after_mlp(self.add_mlp(x, self.mlp(self.before_mlp(x))))


def _embedding(ops: Ops[T], model: ModelSpec, shard: Shard, weights: Weights) -> Callable[[], T]:
    positions = weights.table("positions") if model.embedding.learned_positions else None
    projection = weights.linear("project_in") if model.embedding.width else None
    return ops.embedding(weights.table("tokens", shard.vocab), positions, projection)


def _head(ops: Ops[T], model: ModelSpec, shard: Shard, weights: Weights) -> list[Callable[[T], T]]:
    parts = [ops.sampled_rows(), ops.norm(weights.norm("final_norm") if model.final_norm else None)]
    if model.embedding.width:
        parts += [ops.projection(weights.linear("project_out")), ops.norm(None)]
    if not model.embedding.tied:
        return [*parts, ops.logits(weights.linear("head", outputs=shard.vocab).weight)]
    table = None if shard.is_first_stage else weights.table("tokens", shard.vocab)
    return [*parts, ops.logits(table)]


class Decoder(Generic[T]):
    """One rank's part of the forward pass."""

    def __init__(self, ops: Ops[T], model: ModelSpec, shard: Shard, weights: Weights) -> None:
        first = shard.is_first_stage
        self.input = _embedding(ops, model, shard, weights) if first else ops.stage_input()
        # A table is held twice while it loads, so the head loads before the layers fill memory.
        head = _head(ops, model, shard, weights) if shard.is_last_stage else []
        layers = [Layer(ops, model, shard, weights, index) for index in shard.layers]
        self.parts: list[Callable[[T], T]] = [*layers, *head]

    def __call__(self) -> T:
        x = self.input()
        for part in self.parts:
            x = part(x)
        return x
