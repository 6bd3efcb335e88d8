"""Synthetic models in Gemma's forms, with a norm at both ends of each branch, and a gate if asked.

The right answer is computed here too, in float64 and with none of the product's code.
"""

import functools
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import LayerNorms, LayerStack
from splitserve.models.layers.per_layer_input import PerLayerInputSpec
from splitserve.models.weights import Dense, LinearWeights
from testkit.routing import choose, near_ties
from tests.backends.synthetic import SyntheticModel, dense, rows_of, shard


@dataclass(frozen=True, eq=False)
class SandwichModel(SyntheticModel):
    head_norms: bool = True
    attention: dict = field(default_factory=dict)  # what differs in every `AttentionSpec`
    kv_from: dict = field(default_factory=dict)  # by layer
    per_layer_size: int | None = None
    logit_cap: float | None = None

    @functools.cached_property
    def spec(self):
        plain = SyntheticModel.spec.func(self)
        norm, size = plain.final_norm, self.per_layer_size
        inputs = size and PerLayerInputSpec(
            size=size, vocab_size=plain.vocab_size, activation="silu", norm=norm
        )
        layers = (
            replace(
                layer,
                mixer=replace(layer.mixer, kv_from=self.kv_from.get(index), **self.attention),
                ffn=replace(layer.ffn, own_norms=norm, scales=True) if self.experts else layer.ffn,
                norms=LayerNorms(norm, sandwich=True),
                per_layer_input=inputs,
                scales_residual=True,
            )
            for index, layer in enumerate(plain.layers)
        )
        embedding = replace(plain.embedding, logit_cap=self.logit_cap)
        return replace(plain, layers=LayerStack.of(layers), embedding=embedding)

    @functools.cached_property
    def _weights(self):
        """By layer and name: a vector, or a matrix for each expert. Rows are as they are stored."""
        random = np.random.default_rng(0)

        def matrix(weight):
            shape, spread = (len(weight.stored_outputs), len(weight.inputs)), 0.5
            spread = spread if weight.kind == "table" else shape[1] ** -0.5
            bias = random.normal(0, 0.1, shape[0]).astype("f4") if weight.bias else None
            if packing := self.packings.get(weight.name):
                return LinearWeights(packing.matrix(random, *shape, spread), bias)
            return LinearWeights(Dense(random.normal(0, spread, shape).astype("f4")), bias)

        def whole(weight):
            if weight.kind != "vector":
                return [matrix(weight) for _ in range(weight.copies)]
            return random.normal(1, 0.2 * weight.stored, len(weight.outputs)).astype("f4")

        return {(weight.layer, weight.name): whole(weight) for weight in self.spec.weights()}

    def _whole(self, weight):
        found = self._weights[weight.layer, weight.name]
        return found if weight.kind == "vector" else found[(weight.experts or [0])[0]]

    def floats(self, weight):
        if weight.kind == "vector":
            return rows_of(weight, self._whole(weight)) * weight.multiplier
        return self.linear(weight).matrix.values

    def bias(self, weight):
        return rows_of(weight, self._whole(weight).bias) if weight.bias else None

    def linear(self, weight):
        return LinearWeights(shard(weight, self._whole(weight).matrix), self.bias(weight))

    def _forward(self, token_ids, ties):
        ends, stored = _Layer(self, None), {}
        x = embedded = ends.table("tokens", token_ids) * self.embedding_scale
        for index, spec in enumerate(self.spec.layers):
            w = _Layer(self, index)
            attended = w.attend(spec.mixer, w.norm("attention_norm", x), stored)
            x = x + w.norm("attention_out_norm", attended)
            is_mixed = isinstance(spec.ffn, ExpertsSpec)
            fed = w.mix(spec.ffn, x, ties) if is_mixed else w.mlp("", w.norm("mlp_norm", x))
            x = x + w.norm("mlp_out_norm", fed)
            if spec.per_layer_input:
                x = x + w.own_input(x, embedded, token_ids)
            x = x * w.vector("residual_scale")
        head = "tokens" if self.spec.embedding.tied else "head"
        logits = ends.linear(head, ends.norm("final_norm", x))
        return self.logit_cap * np.tanh(logits / self.logit_cap) if self.logit_cap else logits


class _Layer:
    def __init__(self, model, index):
        self._weights, self._index, self._eps = model._weights, index, model.spec.final_norm.eps

    def vector(self, name):
        return self._weights[self._index, name].astype(float)

    def table(self, name, token_ids):
        return dense(self._weights[self._index, name][0].matrix)[list(token_ids)].astype(float)

    def linear(self, name, x, expert=0):
        matrix, bias = self._weights[self._index, name][expert]
        return x @ dense(matrix).T + (0 if bias is None else bias)

    def norm(self, name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self._eps) * self.vector(name)

    def mlp(self, prefix, x, expert=0):
        gate, up = (self.linear(prefix + name, x, expert) for name in ("gate", "up"))
        return self.linear(f"{prefix}down", gate * _sigmoid(gate) * up, expert)

    def attend(self, spec, x, stored):
        positions, size = np.arange(len(x)), spec.head_dim

        def heads(name, width=size):
            return self.linear(name, x).reshape(len(x), -1, width)

        def rotated(heads):
            turns = np.exp(1j * positions[:, None, None] * np.array(spec.rope.frequencies))
            pairs = (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * turns
            return np.concatenate([pairs.real, pairs.imag], -1)

        if spec.kv_from is None:
            v = heads("key" if spec.key_as_value else "value")
            v = self.norm("value_norm", v) if spec.value_norm else v
            stored[self._index] = rotated(self.norm("key_norm", heads("key"))), v
        source = self._index if spec.kv_from is None else spec.kv_from
        k, v = (each.repeat(spec.group_size, axis=1) for each in stored[source])
        q = rotated(self.norm("query_norm", heads("query", size * (1 + spec.gated))[..., :size]))
        age = positions[:, None] - positions
        weights = np.exp(q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * spec.scale)
        weights *= (age >= 0) & (age < (spec.window or len(x)))
        mixed = (weights / weights.sum(-1, keepdims=True) @ v.swapaxes(0, 1)).swapaxes(0, 1)
        if spec.gated:
            mixed = mixed * _sigmoid(heads("attention_gate", 2 * size)[..., size:])
        return self.linear("attention_out", mixed.reshape(len(x), -1))

    def mix(self, spec, x, ties):
        logits = self.linear("router", self.norm("router_norm", x) / x.shape[1] ** 0.5)
        ties.append(near_ties(logits, spec.routing))
        weights = choose(logits, spec.routing) * self.vector("expert_scales")
        own = self.norm("routed_norm", x)
        routed = sum(w[:, None] * self.mlp("expert_", own, n) for n, w in enumerate(weights.T))
        shared = self.mlp("shared_", self.norm("mlp_norm", x))
        return self.norm("routed_out_norm", routed) + self.norm("shared_out_norm", shared)

    def own_input(self, x, embedded, token_ids):
        projected = self.linear("input_projection", embedded) / x.shape[1] ** 0.5
        own = self.norm("input_projection_norm", projected)
        own = (own + self.table("input_tokens", token_ids) * own.shape[1] ** 0.5) / 2**0.5
        gate = self.linear("input_gate", x)
        return self.norm("input_out_norm", self.linear("input_out", gate * _sigmoid(gate) * own))


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))
