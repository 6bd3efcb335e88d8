"""Models whose weights are made in memory, in forms that no checkpoint need have.

The right answer is computed here too, in float64 and with none of the product's code.
"""

import dataclasses
import functools
import math
from collections import namedtuple
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import LayerStack
from splitserve.models.layers.rope import RopeSpec
from splitserve.models.weights import Dense, GroupQuantized, LinearWeights, in_head_order
from testkit.block_formats import random_matrix
from testkit.routing import choose, near_ties
from tests.models.specs import dense_model

MATRICES = ("query", "key", "value", "attention_out", "gate", "up", "down")
EXPERT_MATRICES = ("expert_gate", "expert_up", "expert_down")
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


@dataclass(frozen=True)
class Blocks:
    """A packing in one of `testkit.block_formats.FORMATS`."""

    name: str
    order = None

    def matrix(self, random, outputs, inputs, spread):
        return random_matrix(self.name, outputs, inputs, random, spread)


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
    experts: ExpertsSpec | None = None
    dense_layers: tuple = ()  # those that have no experts
    sinks: bool = False
    rotary_dim: int | None = None  # if only a head's first dimensions rotate
    norms_across_heads: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    kv_quantization: str | None = None  # the right answer ignores it
    key_outlier: float = (
        1.0  # one rotating pair of each key is so much larger, and its query's less
    )

    @functools.cached_property
    def spec(self):
        changes = [self.window_shape if window else {} for window in self.windows]
        for index, theta in enumerate(self.rope_thetas):
            changes[index] = changes[index] | {"rope_theta": theta}
        specs = [self._spec(**each) for each in changes]
        layers = LayerStack.of(self._layer(i, spec.layers[i]) for i, spec in enumerate(specs))
        embedding, norm = specs[0].embedding, specs[0].final_norm
        return replace(
            specs[0],
            layers=layers,
            embedding=replace(embedding, scale=self.embedding_scale),
            final_norm=norm and replace(norm, multiplier=self.logit_scale),
        )

    def _layer(self, index, plain):
        mixer = replace(plain.mixer, sinks=self.sinks, qk_norm_across_heads=self.norms_across_heads)
        mixer = replace(mixer, kv_quantization=self.kv_quantization)
        if self.rotary_dim:
            fastest = mixer.rope.frequencies[: self.rotary_dim // 2]
            mixer = replace(mixer, rope=RopeSpec(frequencies=fastest))
        has_experts = self.experts and index not in self.dense_layers
        return replace(plain, mixer=mixer, ffn=self.experts if has_experts else plain.ffn)

    def _spec(self, **changes):
        return dense_model(
            **_SHAPE | self.shape | changes,
            num_layers=len(self.windows),
            windows=self.windows,
            head_norms=self.head_norms or self.norms_across_heads,
            post_norm=self.post_norm,
            table_width=self.table_width,
        )

    @functools.cached_property
    def _weights(self):
        """By layer, and None for the rest."""
        spec, random = self.spec, np.random.default_rng(0)
        hidden, width = spec.hidden_size, self.table_width or spec.hidden_size
        attention, mlp_size = spec.layers[0].mixer, (_SHAPE | self.shape)["mlp_size"]

        def normal(mean, spread, *shape):
            return random.normal(mean, spread, shape).astype(np.float32)

        def linear(name, outputs, inputs, *, biased=True):
            spread = (1.5 if name in ("query", "key") else 1.0) / math.sqrt(inputs)
            bias = normal(0, 0.1, outputs) if biased else None
            if packing := self.packings.get(name):
                if name in EXPERT_MATRICES and packing.order is not None:  # each in its own way
                    packing = dataclasses.replace(packing, order=random.integers(1 << 30))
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

        def mlp_weights(prefix, mlp, count):
            sizes = {
                "gate": (mlp.size, hidden),
                "up": (mlp.size, hidden),
                "down": (hidden, mlp.size),
            }
            return {
                prefix + name: [linear(prefix + name, *size, biased=mlp.bias) for _ in range(count)]
                for name, size in sizes.items()
            }

        def experts_weights(ffn):
            count = ffn.routing.count
            return {
                "router": linear("router", count, hidden, biased=ffn.router_bias),
                "correction_bias": _Norm(normal(-1, 0.1, count) * ffn.routing.correction_bias),
                "shared_router": linear("shared_router", 1, hidden, biased=False),
                **mlp_weights("expert_", ffn, count),
                **(mlp_weights("shared_", ffn.shared, 1) if ffn.shared else {}),
            }

        weights = {index: layer_weights(layer.mixer) for index, layer in enumerate(spec.layers)}
        weights[None] = {
            "tokens": normal(0, 0.5, spec.vocab_size, width),
            "positions": None if attention.rope else normal(0, 0.5, spec.max_positions, hidden),
            "project_in": projection("project_in", hidden, width),
            "final_norm": None if self.post_norm else norm(),
            "project_out": projection("project_out", width, hidden),
            "head": linear("head", spec.vocab_size, width, biased=False),
        }
        for index, layer in enumerate(spec.layers):
            mixer, own = layer.mixer, weights[index]
            if self.key_outlier != 1:
                pair = slice(mixer.head_dim // 2 - 1, None, mixer.head_dim // 2)
                for name, gain in (("key", self.key_outlier), ("query", 1 / self.key_outlier)):
                    own[name].matrix.values[pair] *= gain
                    own[name].bias[pair] *= gain
            own["sinks"] = _Norm(normal(3, 2, mixer.num_heads))
            if self.norms_across_heads:
                own["query_norm"] = _Norm(normal(1.2, 0.3, mixer.num_heads * mixer.head_dim))
                own["key_norm"] = _Norm(normal(1.2, 0.3, mixer.num_kv_heads * mixer.head_dim))
            if isinstance(layer.ffn, ExpertsSpec):
                own |= experts_weights(layer.ffn)
        return weights

    def load(self):
        return self

    def floats(self, weight):
        whole = self._whole(weight)
        if weight.kind == "vector":
            return rows_of(weight, whole.weight) * weight.multiplier
        return rows_of(weight, whole)

    def bias(self, weight):
        return rows_of(weight, self._whole(weight).bias) if weight.bias else None

    def _whole(self, weight):
        found = self._weights[weight.layer][weight.name]
        if not isinstance(found, list):
            return found
        [number] = weight.experts or [0]
        return found[number]

    def linear(self, weight):
        if weight.kind == "table":
            return LinearWeights(Dense(self.floats(weight)))
        return LinearWeights(shard(weight, self._whole(weight).matrix), self.bias(weight))

    def logits(self, token_ids):
        """`[tokens, vocab]`, as an `Oracle` gives them."""
        return self._forward(token_ids, [])

    def near_ties(self, token_ids):
        """For each token, whether rounding could change its experts in any layer."""
        ties = [np.zeros(len(token_ids), bool)]
        if self.experts:
            self._forward(token_ids, ties)
        return np.any(ties, axis=0)

    def _forward(self, token_ids, ties):
        ends, mixed = self._weights[None], functools.partial(self._mixed, ties)
        x = ends["tokens"][list(token_ids)].astype(float) * self.embedding_scale
        x = _matmul(ends["project_in"], x)
        if ends["positions"] is not None:
            x = x + ends["positions"][: len(x)]
        for index, layer in enumerate(self.spec.layers):
            w = self._weights[index]
            ffn = mixed if isinstance(layer.ffn, ExpertsSpec) else self._activated
            for branch, part, norm in (
                (self._attended, layer.mixer, w["attention_norm"]),
                (ffn, layer.ffn, w["mlp_norm"]),
            ):
                if self.post_norm:
                    x = self._normed(norm, x + branch(part, w, x))
                else:
                    x = x + branch(part, w, self._normed(norm, x))
        head = LinearWeights(Dense(ends["tokens"])) if self.spec.embedding.tied else ends["head"]
        x = _matmul(ends["project_out"], self._normed(ends["final_norm"], x))
        return _matmul(head, x) * self.logit_scale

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
        q, k, v = (_matmul(w[name], x) for name in MATRICES[:3])
        if self.norms_across_heads:
            q, k = self._normed(w["query_norm"], q), self._normed(w["key_norm"], k)
        q, k, v = (each.reshape(len(x), -1, spec.head_dim) for each in (q, k, v))
        if self.head_norms:
            q, k = self._normed(w["query_norm"], q), self._normed(w["key_norm"], k)
        if spec.rope:
            turns = np.exp(1j * positions[:, None, None] * np.array(spec.rope.frequencies))
            half = turns.shape[-1]
            for each in (q, k):
                pairs = (each[..., :half] + 1j * each[..., half : 2 * half]) * turns
                each[..., : 2 * half] = np.concatenate([pairs.real, pairs.imag], -1)
        k, v = (each.repeat(spec.group_size, axis=1) for each in (k, v))
        age = positions[:, None] - positions
        weights = np.exp(np.einsum("thd,shd->hts", q, k) * spec.scale)
        weights *= (age >= 0) & (age < (spec.window or len(x)))
        sunk = np.exp(w["sinks"].weight[:, None, None]) if spec.sinks else 0
        mixed = np.einsum("hts,shd->thd", weights / (weights.sum(-1, keepdims=True) + sunk), v)
        return _matmul(w["attention_out"], mixed.reshape(len(x), -1))

    def _activated(self, spec, w, x):
        up = _matmul(w["up"], x)
        if not spec.gated:
            assert spec.activation == "relu"
            return _matmul(w["down"], up.clip(0))
        return _matmul(w["down"], _gated(spec.activation, _matmul(w["gate"], x), up))

    def _mixed(self, ties, spec, w, x):
        def expert(prefix, mlp, number, rows):
            gate, up, down = (w[prefix + name][number] for name in MATRICES[4:])
            return _matmul(down, _gated(mlp.activation, _matmul(gate, rows), _matmul(up, rows)))

        router = _matmul(w["router"], x), spec.routing, w["correction_bias"].weight
        ties.append(near_ties(*router))
        total = np.zeros_like(x)
        for number, weights in enumerate(choose(*router).T):
            if len(rows := np.flatnonzero(weights)):
                total[rows] += weights[rows, None] * expert("expert_", spec, number, x[rows])
        if spec.shared:
            share = _sigmoid(_matmul(w["shared_router"], x)) if spec.shared_gate else 1
            total += share * expert("shared_", spec.shared, 0, x)
        return total


def _gated(activation, gate, up):
    if activation == "silu":
        return gate * _sigmoid(gate) * up
    if activation == "relu":
        return gate.clip(0) * up
    gate, up = gate.clip(None, activation.limit), up.clip(-activation.limit, activation.limit)
    return gate * _sigmoid(activation.alpha * gate) * (up + 1)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rows_of(weight, whole):
    return in_head_order(weight, whole[_span(weight.stored_outputs)])


def shard(weight, w):
    """Every group's scale is kept, though the shard may hold nothing of the group."""
    rows, columns = functools.partial(rows_of, weight), _span(weight.inputs)
    if isinstance(w, Dense):
        return Dense(rows(w.values)[:, columns])
    if isinstance(w, BlockQuantized):
        return dataclasses.replace(w.map_rows(rows), inputs=weight.inputs).trimmed()
    parts = rows(w.codes)[:, columns], rows(w.scales), rows(w.zeros), w.groups[columns]
    return GroupQuantized(w.bits, *parts)


def dense(weight):
    if isinstance(weight, BlockQuantized):
        return weight.floats()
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
