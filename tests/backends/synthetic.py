"""Models made in memory and given straight to the ops, in forms that no checkpoint need have.

The right answer is computed here too, in float64 and with none of the product's code.
"""

import functools
import math
from dataclasses import dataclass, field

import msgspec
import numpy as np

from splitserve.models.ops import HeadNorms, Linear, Norm, Quantized
from splitserve.models.spec import Rope
from tests.backends.cuda.shapes import LLAMA_8B

MATRICES = ("query", "key", "value", "out", "gate", "up", "down")
_SHAPE = {
    "vocab_size": 192,
    "hidden_size": 128,
    "mlp_size": 256,
    "num_layers": 1,
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 32,
    "max_positions": 1024,
}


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
        return Quantized(self.bits, codes, scales.astype("f4"), zeros.astype("i2"), groups)


def everywhere(packing):
    return dict.fromkeys(MATRICES, packing)


@dataclass(frozen=True, eq=False)
class SyntheticModel:
    packings: dict = field(default_factory=dict)  # by `MATRICES`, `head`, `widen` and `narrow`
    shape: dict = field(default_factory=dict)  # fields of `ModelSpec`
    windows: tuple = (None,)  # one for each layer
    head_norms: bool = False
    post_norm: bool = False
    table_width: int | None = None  # if given, projections lead to and from the hidden size

    @functools.cached_property
    def spec(self):
        shape = _SHAPE | {"num_layers": len(self.windows)} | self.shape
        half = shape["head_dim"] // 2
        rope = Rope(frequencies=tuple(1000.0 ** (-i / half) for i in range(half)))
        derived = {"rope": rope, "attention_scale": shape["head_dim"] ** -0.5}
        derived["windows"] = self.windows if any(self.windows) else ()
        return msgspec.structs.replace(LLAMA_8B, **derived | shape)

    @functools.cached_property
    def _weights(self):
        spec, random = self.spec, np.random.default_rng(0)
        hidden, width = spec.hidden_size, self.table_width or spec.hidden_size
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

        def normal(mean, spread, *shape):
            return random.normal(mean, spread, shape).astype(np.float32)

        def linear(name, outputs, inputs, *, biased=True):
            spread = (1.5 if name in ("query", "key") else 1.0) / math.sqrt(inputs)
            packing = self.packings.get(name)
            make = packing.matrix if packing else lambda *_: normal(0, spread, outputs, inputs)
            bias = normal(0, 0.1, outputs) if biased else None
            return Linear(make(random, outputs, inputs, spread), bias)

        def norm():
            bias = normal(0, 0.1, hidden) if spec.norm == "layer" else None
            return Norm(normal(1, 0.2, hidden), bias)

        sizes = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
        sizes += [(spec.mlp_size, hidden)] * 2 + [(hidden, spec.mlp_size)]
        layers = [
            {name: linear(name, *size) for name, size in zip(MATRICES, sizes, strict=True)}
            | {"norms": (norm(), norm()), "heads": HeadNorms(*normal(1.2, 0.3, 2, spec.head_dim))}
            for _ in self.windows
        ]
        return {
            "layers": layers,
            "tokens": normal(0, 0.5, spec.vocab_size, width),
            "positions": None if spec.rope else normal(0, 0.5, spec.max_positions, hidden),
            "widen": linear("widen", hidden, width, biased=False) if self.table_width else None,
            "norm": None if self.post_norm else norm(),
            "narrow": linear("narrow", width, hidden, biased=False) if self.table_width else None,
            "head": linear("head", spec.vocab_size, width, biased=False),
        }

    def build(self, ops, shard):
        """A `ModelBuilder`, once it is given the shard."""
        w = self._weights
        if shard.is_first_stage:
            begin = ops.embedding(w["tokens"][_span(shard.vocab)], w["positions"], w["widen"])
        else:
            begin = ops.stage_input()
        steps = [step for index in shard.layers for step in self._layer(ops, shard, index)]
        if shard.is_last_stage:
            steps += [ops.sampled_rows(), ops.norm(w["norm"])]
            if w["narrow"]:
                steps += [ops.projection(w["narrow"]), ops.norm(None)]
            is_held = self.spec.tied_embeddings and shard.is_first_stage
            head = _outputs(self._head, _span(shard.vocab)).weight
            steps.append(ops.logits(None if is_held else head))
        return lambda: functools.reduce(lambda x, step: step(x), steps, begin())

    @property
    def _head(self):
        w = self._weights
        return Linear(w["tokens"]) if self.spec.tied_embeddings else w["head"]

    def _layer(self, ops, shard, index):
        w, size = self._weights["layers"][index], self.spec.head_dim
        heads, kv_heads = _span(shard.heads, size), _span(shard.kv_heads, size)
        mlp = _span(shard.mlp)

        def branch(norm, inner, projection, inputs):
            before = ops.norm(None if self.post_norm else norm)
            add = ops.residual(_inputs(projection, inputs, biased=shard.tp_rank == 0))
            after = ops.residual_norm(norm) if self.post_norm else lambda x: x
            return lambda x: after(add(x, inner(before(x))))

        attend = ops.attention(
            index - shard.layers.start,
            _outputs(w["query"], heads),
            *(_outputs(w[name], kv_heads) for name in ("key", "value")),
            w["heads"] if self.head_norms else None,
            self.windows[index],
        )
        yield branch(w["norms"][0], attend, w["out"], heads)
        gate = _outputs(w["gate"], mlp) if self.spec.gated_mlp else None
        yield branch(w["norms"][1], ops.activated(_outputs(w["up"], mlp), gate), w["down"], mlp)

    def logits(self, token_ids):
        """`[tokens, vocab]`, as an `Oracle` gives them."""
        w = self._weights
        x = _matmul(w["widen"], w["tokens"][list(token_ids)].astype(float))
        if w["positions"] is not None:
            x = x + w["positions"][: len(x)]
        for layer, window in zip(w["layers"], self.windows, strict=True):
            branches = functools.partial(self._attended, window=window), self._activated
            for branch, norm in zip(branches, layer["norms"], strict=True):
                if self.post_norm:
                    x = self._normed(norm, x + branch(layer, x))
                else:
                    x = x + branch(layer, self._normed(norm, x))
        return _matmul(self._head, _matmul(w["narrow"], self._normed(w["norm"], x)))

    def _normed(self, norm, x):
        if norm is None:
            return x
        if norm.bias is not None:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.spec.norm_eps) * norm.weight
        return x if norm.bias is None else x + norm.bias

    def _attended(self, w, x, window):
        spec, positions = self.spec, np.arange(len(x))
        q, k, v = (_matmul(w[n], x).reshape(len(x), -1, spec.head_dim) for n in MATRICES[:3])
        if self.head_norms:
            q, k = self._normed(Norm(w["heads"].query), q), self._normed(Norm(w["heads"].key), k)
        if spec.rope:
            turns = np.exp(1j * positions[:, None, None] * np.array(spec.rope.frequencies))
            pairs = [(a + 1j * b) * turns for a, b in (np.split(q, 2, -1), np.split(k, 2, -1))]
            q, k = (np.concatenate([each.real, each.imag], -1) for each in pairs)
        k, v = (each.repeat(spec.group_size, axis=1) for each in (k, v))
        age = positions[:, None] - positions
        weights = np.exp(np.einsum("thd,shd->hts", q, k) * spec.attention_scale)
        weights *= (age >= 0) & (age < (window or len(x)))
        mixed = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)
        return _matmul(w["out"], mixed.reshape(len(x), -1))

    def _activated(self, w, x):
        up = _matmul(w["up"], x)
        if not self.spec.gated_mlp:
            assert self.spec.activation == "relu"
            return _matmul(w["down"], up.clip(0))
        gate = _matmul(w["gate"], x)
        return _matmul(w["down"], gate / (1 + np.exp(-gate)) * up)


def dense(weight):
    if not isinstance(weight, Quantized):
        return weight
    groups = weight.groups
    return (weight.codes - weight.zeros[:, groups]) * weight.scales[:, groups].astype(float)


def _matmul(linear, x):
    if linear is None:
        return x
    return x @ dense(linear.weight).T + (0 if linear.bias is None else linear.bias)


def _span(indices, size=1):
    return slice(indices.start * size, indices.stop * size)


def _outputs(linear, rows):
    w, bias = linear.weight, None if linear.bias is None else linear.bias[rows]
    if isinstance(w, Quantized):
        return Linear(
            Quantized(w.bits, w.codes[rows], w.scales[rows], w.zeros[rows], w.groups), bias
        )
    return Linear(w[rows], bias)


def _inputs(linear, columns, *, biased):
    """Every group's scale is kept, though the shard may hold nothing of the group."""
    w, bias = linear.weight, linear.bias if biased else None
    if isinstance(w, Quantized):
        part = Quantized(w.bits, w.codes[:, columns], w.scales, w.zeros, w.groups[columns])
        return Linear(part, bias)
    return Linear(w[:, columns], bias)
