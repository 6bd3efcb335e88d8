"""The ops interface in torch.

Weights, KV and matrix products are in the deployment's dtype. Everything between them is float32.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.base import BackendSetup, Floats
from splitserve.backends.reference.matrices import copied, product_with
from splitserve.models.ops import HeadNorms, Linear, Norm, Quantized, Weight
from splitserve.models.spec import Activation
from splitserve.protocol.step import Chunk

Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: Mapping[Activation, Function] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class _Context:
    """One chunk's view of its sequence: every position up to the chunk's last."""

    rows: slice  # the chunk's rows in the step's activations
    blocks: Tensor  # [groups, positions], the block that holds each
    slots: Tensor  # [positions], its place in that block
    ages: Tensor  # [rows, positions], how long before the row's token each came

    def within(self, window: int | None) -> "_Context":
        """Without the positions that are too old for every row."""
        if window is None:
            return self
        kept = self.ages[0] < window
        return _Context(self.rows, self.blocks[:, kept], self.slots[kept], self.ages[:, kept])

    def visible(self, window: int | None) -> Tensor:
        return self.ages >= 0 if window is None else (self.ages >= 0) & (self.ages < window)


class _Step:
    def __init__(self, chunks: Sequence[Chunk], residual: Floats | None, block_size: int) -> None:
        self.residual = residual
        self.token_ids = _indices([token for chunk in chunks for token in chunk.token_ids])
        self.positions = _indices([c.start + i for c in chunks for i in range(len(c.token_ids))])
        ends = list(itertools.accumulate(len(chunk.token_ids) for chunk in chunks))
        self.sampled = _indices(
            [
                row
                for c, end in zip(chunks, ends, strict=True)
                for row in range(end - len(c.samples), end)
            ]
        )
        self.contexts = []
        for chunk, end in zip(chunks, ends, strict=True):
            rows = slice(end - len(chunk.token_ids), end)
            seen = torch.arange(chunk.start + len(chunk.token_ids))
            blocks = _block_tables(chunk, len(seen), block_size)
            ages = self.positions[rows, None].int() - seen.int()
            self.contexts.append(_Context(rows, blocks, seen % block_size, ages))


def _block_tables(chunk: Chunk, positions: int, block_size: int) -> Tensor:
    entries = torch.arange(positions) // block_size
    return torch.stack([_indices(table)[entries] for table in chunk.block_tables])


class ReferenceOps:
    def __init__(self, setup: BackendSetup) -> None:
        self._model, self._shard = setup.model, setup.shard
        self._collective = setup.collective
        self._cache_slot = setup.cache_slot
        self._block_size = setup.block_size
        self._dtype: torch.dtype = getattr(torch, setup.dtype)
        # [blocks, layers, heads, key or value, slots, head_dim]
        cells = torch.from_numpy(setup.kv).view(self._dtype)
        self._kv = cells.view(*cells.shape[:3], 2, setup.block_size, setup.model.head_dim)
        self._tokens: Tensor | None = None
        self.begin_step([], None)

    def begin_step(self, chunks: Sequence[Chunk], residual: Floats | None) -> None:
        self._step = _Step(chunks, residual, self._block_size)

    def embedding(
        self, tokens: Weight, positions: Weight | None, projection: Linear | None = None
    ) -> Callable[[], Tensor]:
        table = self._tokens = copied(tokens, self._dtype)
        learned = None if positions is None else copied(positions, self._dtype)
        widen = _unchanged if projection is None else self._linear(projection)

        def embed() -> Tensor:
            rows = self._step.token_ids - self._shard.vocab.start
            mine = (rows >= 0) & (rows < len(table))
            x = torch.zeros(len(rows), table.shape[1])
            x[mine] = table[rows[mine]].float()
            x = widen(self._summed(x))
            return x if learned is None else x + learned[self._step.positions]

        return embed

    def stage_input(self) -> Callable[[], Tensor]:
        return lambda: torch.tensor(self._step.residual)

    def norm(self, norm: Norm | None) -> Function:
        return _unchanged if norm is None else self.residual_norm(norm)

    def residual_norm(self, norm: Norm) -> Function:
        weight = copied(norm.weight, torch.float32)
        bias = None if norm.bias is None else copied(norm.bias, torch.float32)
        if self._model.norm == "rms":
            return lambda x: functional.rms_norm(x, weight.shape, weight, self._model.norm_eps)
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias, self._model.norm_eps)

    def projection(self, whole: Linear) -> Function:
        return self._linear(whole)

    def attention(
        self,
        layer: int,
        query: Linear,
        key: Linear,
        value: Linear,
        head_norms: HeadNorms | None = None,
        window: int | None = None,
    ) -> Function:
        projections = [self._linear(each) for each in (query, key, value)]
        norm_query = self._head_norm(head_norms.query) if head_norms else _unchanged
        norm_key = self._head_norm(head_norms.key) if head_norms else _unchanged
        slot = self._cache_slot(layer)
        keys, values = self._kv[:, slot.layer].unbind(2)  # each [blocks, heads, slots, head_dim]
        group, first = self._model.group_size, self._shard.kv_heads.start
        kv_head_of = _indices([head // group - first for head in self._shard.heads])

        def read(cache: Tensor, context: _Context) -> Tensor:
            """[query heads, positions, head_dim]. Slots past the context are never touched."""
            pages = cache[context.blocks[slot.group], :, context.slots]
            return pages.transpose(0, 1)[kv_head_of].float()

        def attend(x: Tensor) -> Tensor:
            q, k, v = (project(x).view(len(x), -1, keys.shape[-1]) for project in projections)
            q, k = self._rotated(norm_query(q)), self._rotated(norm_key(k))
            for context in self._step.contexts:
                count = len(context.ages)
                blocks, slots = context.blocks[slot.group, -count:], context.slots[-count:]
                keys[blocks, :, slots] = k[context.rows].to(self._dtype)
                values[blocks, :, slots] = v[context.rows].to(self._dtype)
            out = torch.empty_like(q)
            for context in (whole.within(window) for whole in self._step.contexts):
                out[context.rows] = functional.scaled_dot_product_attention(
                    q[context.rows].transpose(0, 1)[None],
                    read(keys, context)[None],
                    read(values, context)[None],
                    attn_mask=context.visible(window),
                    scale=self._model.attention_scale,
                )[0].transpose(0, 1)
            return out.flatten(1)

        return attend

    def activated(self, up: Linear, gate: Linear | None) -> Function:
        activation, project_up = _ACTIVATIONS[self._model.activation], self._linear(up)
        if gate is None:
            return lambda x: activation(project_up(x))
        project_gate = self._linear(gate)
        return lambda x: activation(project_gate(x)) * project_up(x)

    def residual(self, projection: Linear) -> Callable[[Tensor, Tensor], Tensor]:
        project = self._linear(projection)
        return lambda residual, x: residual + self._summed(project(x))

    def sampled_rows(self) -> Function:
        return lambda x: x[self._step.sampled]

    def logits(self, head: Weight | Quantized | None) -> Function:
        if head is None:
            assert self._tokens is not None
            multiply: Function = partial(functional.linear, weight=self._tokens)
        else:
            multiply = product_with(head, self._dtype)

        def score(x: Tensor) -> Tensor:
            mine = multiply(x.to(self._dtype)).float()
            if self._collective is None or len(x) == 0:
                return mine if len(x) else torch.empty(0, self._model.vocab_size)
            whole = torch.empty(len(x), self._model.vocab_size) if self._shard.samples else None
            self._collective.gather(mine.numpy(), None if whole is None else whole.numpy())
            return mine if whole is None else whole

        return score

    def _linear(self, linear: Linear) -> Function:
        multiply = product_with(linear.weight, self._dtype)
        bias = 0.0 if linear.bias is None else copied(linear.bias, torch.float32)
        return lambda x: multiply(x.to(self._dtype)).float() + bias

    def _head_norm(self, weight: Weight) -> Function:
        scale = copied(weight, torch.float32)
        return lambda x: functional.rms_norm(x, scale.shape, scale, self._model.norm_eps)

    def _rotated(self, x: Tensor) -> Tensor:
        if self._model.rope is None:
            return x
        angles = self._step.positions[:, None, None] * torch.tensor(self._model.rope.frequencies)
        cos, sin = angles.cos(), angles.sin()
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def _summed(self, x: Tensor) -> Tensor:
        if self._collective is not None:
            self._collective.all_reduce(x.numpy())
        return x


def _unchanged(x: Tensor) -> Tensor:
    return x


def _indices(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64)
