"""Models whose weights are made in memory, in forms that no checkpoint need have.

The right answer is computed here too, in float64 and with none of the product's code.
"""

import functools
import math
from collections import namedtuple
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from splitserve.models.layers.layer import LayerStack
from splitserve.models.weights import Dense, GroupQuantized, LinearWeights
from tests.models.specs import dense_model

MATRICES = ("query", "key", "value", "attention_out", "gate", "up", "down")
_SHAPE = {
    "vocab_size": 192,
    "hidden_size": 128,
    "mlp_size": 256,
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 32,
    "max_positions": 1024,
    "rope_theta": 1000.0,
    "bias": True,
}
_Norm = namedtuple("_Norm", "weight bias", defaults=[None])


@dataclass(frozen=True)
class Packing:
    bits: int
    group_size: int | None = None  # None: the whole row
    order: int | None = None  # a seed that scatters the groups; equal seeds scatter alike
    extreme_zeros: bool = False

    def matrix(self, random, outputs, inputs, spread):
        groups = np.arange(inputs, dtype=np.int32) // (self.group_size or inputs)
        if self.order is not None:
            groups = np.random.default_rng(self.order).permutation(groups)
        top, shape = 2**self.bits, (outputs, groups.max() + 1)
        near_the_middle = top // 2 + random.integers(-top // 8, top // 8 + 1, shape)
        zeros = random.choice([0, top], shape) if self.extreme_zeros else near_the_middle
        codes = random.integers(top, size=(outputs, inputs), dtype=np.uint8)
        scales = random.uniform(0.5, 1.5, shape) * random.choice([-1, 1], shape)
        scales *= spread / (codes - zeros[:, groups]).std()
        if self.bits == 4:  # as checkpoints store them
            scales = scales.astype(np.float16)
        return GroupQuantized(self.bits, codes, scales.astype("f4"), zeros.astype("i2"), groups)


def everywhere(packing):
    return dict.fromkeys(MATRICES, packing)


@dataclass(frozen=True, eq=False)
class SyntheticModel:
    """Implements `Weights`."""

    packings: dict = field(default_factory=dict)  # by the name of the weight
    shape: dict = field(default_factory=dict)  # arguments of `dense_model`
    windows: tuple = (None,)  # one for each layer
    window_shape: dict = field(default_factory=dict)  # what differs in layers with a window
    head_norms: bool = False
    post_norm: bool = False
    rope_thetas: tuple = ()  # one for each layer, if they differ
    table_width: int | None = None  # if given, projections lead to and from the hidden size

    @functools.cached_property
    def spec(self):
        changes = [self.window_shape if window else {} for window in self.windows]
        for index, theta in enumerate(self.rope_thetas):
            changes[index] = changes[index] | {"rope_theta": theta}
        specs = [self._spec(**each) for each in changes]
        layers = LayerStack.of(spec.layers[index] for index, spec in enumerate(specs))
        return replace(specs[0], layers=layers)

    def _spec(self, **changes):
        return dense_model(
            **_SHAPE | self.shape | changes,
            num_layers=len(self.windows),
            windows=self.windows,
            head_norms=self.head_norms,
            post_norm=self.post_norm,
            table_width=self.table_width,
        )

    @functools.cached_property
    def _weights(self):
        """By layer, and None for the rest."""
        spec, random = self.spec, np.random.default_rng(0)
        hidden, width = spec.hidden_size, self.table_width or spec.hidden_size
        attention, mlp_size = spec.layers[0].mixer, spec.layers[0].ffn.size

        def normal(mean, spread, *shape):
            return random.normal(mean, spread, shape).astype(np.float32)

        def linear(name, outputs, inputs, *, biased=True):
            spread = (1.5 if name in ("query", "key") else 1.0) / math.sqrt(inputs)
            bias = normal(0, 0.1, outputs) if biased else None
            if packing := self.packings.get(name):
                return LinearWeights(packing.matrix(random, outputs, inputs, spread), bias)
            return LinearWeights(Dense(normal(0, spread, outputs, inputs)), bias)

        def projection(name, outputs, inputs):
            return linear(name, outputs, inputs, biased=False) if self.table_width else None

        def norm():
            bias = normal(0, 0.1, hidden) if spec.layers[0].norms.spec.kind == "layer" else None
            return _Norm(normal(1, 0.2, hidden), bias)

        def layer_weights(mixer):
            size = mixer.head_dim
            queries, keys = mixer.num_heads * size, mixer.num_kv_heads * size
            sizes = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
            sizes += [(mlp_size, hidden)] * 2 + [(hidden, mlp_size)]
            return (
                {name: linear(name, *size) for name, size in zip(MATRICES, sizes, strict=True)}
                | {"attention_norm": norm(), "mlp_norm": norm()}
                | {name: _Norm(normal(1.2, 0.3, size)) for name in ("query_norm", "key_norm")}
            )

        weights = {index: layer_weights(layer.mixer) for index, layer in enumerate(spec.layers)}
        weights[None] = {
            "tokens": normal(0, 0.5, spec.vocab_size, width),
            "positions": None if attention.rope else normal(0, 0.5, spec.max_positions, hidden),
            "project_in": projection("project_in", hidden, width),
            "final_norm": None if self.post_norm else norm(),
            "project_out": projection("project_out", width, hidden),
            "head": linear("head", spec.vocab_size, width, biased=False),
        }
        return weights

    def load(self):
        return self

    def floats(self, weight):
        whole = self._weights[weight.layer][weight.name]
        return whole.weight if weight.kind == "norm" else whole[_span(weight.outputs)]

    def bias(self, weight):
        if not weight.bias:
            return None
        return self._weights[weight.layer][weight.name].bias[_span(weight.outputs)]

    def linear(self, weight):
        """Every group's scale is kept, though the shard may hold nothing of the group."""
        rows, columns = _span(weight.outputs), _span(weight.inputs)
        if weight.kind == "table":
            return LinearWeights(Dense(self.floats(weight)))
        w = self._weights[weight.layer][weight.name].matrix
        if isinstance(w, Dense):
            return LinearWeights(Dense(w.values[rows, columns]), self.bias(weight))
        parts = w.codes[rows, columns], w.scales[rows], w.zeros[rows], w.groups[columns]
        return LinearWeights(GroupQuantized(w.bits, *parts), self.bias(weight))

    def logits(self, token_ids):
        """`[tokens, vocab]`, as an `Oracle` gives them."""
        ends = self._weights[None]
        x = _matmul(ends["project_in"], ends["tokens"][list(token_ids)].astype(float))
        if ends["positions"] is not None:
            x = x + ends["positions"][: len(x)]
        for index, layer in enumerate(self.spec.layers):
            w = self._weights[index]
            for branch, part, norm in (
                (self._attended, layer.mixer, w["attention_norm"]),
                (self._activated, layer.ffn, w["mlp_norm"]),
            ):
                if self.post_norm:
                    x = self._normed(norm, x + branch(part, w, x))
                else:
                    x = x + branch(part, w, self._normed(norm, x))
        head = LinearWeights(Dense(ends["tokens"])) if self.spec.embedding.tied else ends["head"]
        return _matmul(head, _matmul(ends["project_out"], self._normed(ends["final_norm"], x)))

    def _normed(self, norm, x):
        if norm is None:
            return x
        if norm.bias is not None:
            x = x - x.mean(-1, keepdims=True)
        eps = self.spec.layers[0].norms.spec.eps
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * norm.weight
        return x if norm.bias is None else x + norm.bias

    def _attended(self, spec, w, x):
        positions = np.arange(len(x))
        q, k, v = (_matmul(w[n], x).reshape(len(x), -1, spec.head_dim) for n in MATRICES[:3])
        if self.head_norms:
            q, k = self._normed(w["query_norm"], q), self._normed(w["key_norm"], k)
        if spec.rope:
            turns = np.exp(1j * positions[:, None, None] * np.array(spec.rope.frequencies))
            pairs = [(a + 1j * b) * turns for a, b in (np.split(q, 2, -1), np.split(k, 2, -1))]
            q, k = (np.concatenate([each.real, each.imag], -1) for each in pairs)
        k, v = (each.repeat(spec.group_size, axis=1) for each in (k, v))
        age = positions[:, None] - positions
        weights = np.exp(np.einsum("thd,shd->hts", q, k) * spec.scale)
        weights *= (age >= 0) & (age < (spec.window or len(x)))
        mixed = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)
        return _matmul(w["attention_out"], mixed.reshape(len(x), -1))

    def _activated(self, spec, w, x):
        up = _matmul(w["up"], x)
        if not spec.gated:
            assert spec.activation == "relu"
            return _matmul(w["down"], up.clip(0))
        gate = _matmul(w["gate"], x)
        return _matmul(w["down"], gate / (1 + np.exp(-gate)) * up)


def dense(weight):
    if isinstance(weight, Dense):
        return weight.values
    groups = weight.groups
    return (weight.codes - weight.zeros[:, groups]) * weight.scales[:, groups].astype(float)


def _matmul(linear, x):
    if linear is None:
        return x
    return x @ dense(linear.matrix).T + (0 if linear.bias is None else linear.bias)


def _span(indices):
    return slice(indices.start, indices.stop)
