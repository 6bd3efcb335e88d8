"""Every op in plain torch, with none fused.

Weights, KV and matmuls are in the deployment's dtype. Everything between them is float32.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.base import BackendSetup, Floats
from splitserve.backends.graph import compile_graph
from splitserve.backends.reference.matrices import matmul_with, to_tensor
from splitserve.models import ops
from splitserve.models.decoder import forward_graph
from splitserve.models.layers.base import WeightSpec
from splitserve.models.weights import Weights
from splitserve.protocol.step import Chunk

_TensorFunction = Callable[..., Tensor]

_ACTIVATIONS: Mapping[ops.ActivationKind, _TensorFunction] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class _ChunkContext:
    """One chunk's view of its sequence: every position up to the chunk's last."""

    rows: slice  # the chunk's rows in the step's activations
    blocks: Tensor  # [groups, positions], the block that holds each
    slots: Tensor  # [positions], its place in that block
    ages: Tensor  # [rows, positions], how long before the row's token each came

    def within(self, window: int | None) -> "_ChunkContext":
        """Without the positions that are too old for every row."""
        if window is None:
            return self
        kept = self.ages[0] < window
        return _ChunkContext(self.rows, self.blocks[:, kept], self.slots[kept], self.ages[:, kept])

    def visible(self, window: int | None) -> Tensor:
        return self.ages >= 0 if window is None else (self.ages >= 0) & (self.ages < window)


class _StepInputs:
    def __init__(self, chunks: Sequence[Chunk], residual: Floats | None, block_size: int) -> None:
        self.residual = residual
        self.token_ids = _indices([token for chunk in chunks for token in chunk.token_ids])
        self.positions = _indices([c.start + i for c in chunks for i in range(len(c.token_ids))])
        ends = list(itertools.accumulate(len(chunk.token_ids) for chunk in chunks))
        self.logit_rows = _indices(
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
            self.contexts.append(_ChunkContext(rows, blocks, seen % block_size, ages))


def _block_tables(chunk: Chunk, positions: int, block_size: int) -> Tensor:
    entries = torch.arange(positions) // block_size
    return torch.stack([_indices(table)[entries] for table in chunk.block_tables])


class ReferenceOps:
    def __init__(self, setup: BackendSetup) -> None:
        self._setup = setup
        self._dtype: torch.dtype = getattr(torch, setup.dtype)
        self._tables: dict[WeightSpec, Tensor] = {}
        self.begin_step([], None)

    def compile(self, weights: Weights) -> Callable[[], Tensor]:
        graph = forward_graph(weights.spec, self._setup.shard)
        return compile_graph(graph, partial(self._compile, weights))

    def begin_step(self, chunks: Sequence[Chunk], residual: Floats | None) -> None:
        self._step = _StepInputs(chunks, residual, self._setup.block_size)

    def _compile(self, weights: Weights, op: ops.Op) -> _TensorFunction:
        match op:
            case ops.Embedding():
                return self._embedding(weights, op)
            case ops.StageInput():
                return lambda: torch.tensor(self._step.residual)
            case ops.Linear():
                return self._linear(weights, op.weight)
            case ops.Norm():
                return _norm(weights, op)
            case ops.Rope():
                return partial(self._rope, torch.tensor(op.frequencies))
            case ops.PagedAttention():
                return self._attention(op.params)
            case ops.Activation():
                return _ACTIVATIONS[op.kind]
            case ops.Multiply():
                return torch.mul
            case ops.Add():
                return torch.add
            case ops.AllReduce():
                return self._all_reduce
            case ops.LogitRows():
                return lambda x: x[self._step.logit_rows]
            case ops.GatherLogits():
                return self._gather
        raise NotImplementedError(f"the reference back end lacks {type(op).__name__}")

    def _embedding(self, weights: Weights, op: ops.Embedding) -> _TensorFunction:
        table = self._table(weights, op.tokens)
        learned = self._table(weights, op.positions) if op.positions else None
        widen = self._linear(weights, op.projection) if op.projection else lambda x: x

        def embed() -> Tensor:
            rows = self._step.token_ids - op.tokens.outputs.start
            mine = (rows >= 0) & (rows < len(table))
            x = torch.zeros(len(rows), table.shape[1])
            x[mine] = table[rows[mine]].float()
            x = widen(self._all_reduce(x))
            return x if learned is None else x + learned[self._step.positions]

        return embed

    def _table(self, weights: Weights, table: WeightSpec) -> Tensor:
        if table not in self._tables:  # a tied head shares it
            self._tables[table] = to_tensor(weights.floats(table), self._dtype)
        return self._tables[table]

    def _linear(self, weights: Weights, weight: WeightSpec) -> _TensorFunction:
        if weight.kind == "table":
            table = self._table(weights, weight)
            return lambda x: functional.linear(x.to(self._dtype), table).float()
        loaded = weights.linear(weight)
        multiply = matmul_with(loaded.matrix, self._dtype)
        bias = 0.0 if loaded.bias is None else to_tensor(loaded.bias, torch.float32)
        return lambda x: multiply(x.to(self._dtype)).float() + bias

    def _rope(self, frequencies: Tensor, x: Tensor) -> Tensor:
        angles = self._step.positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        low, high = _heads(x, 2 * len(frequencies)).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).flatten(1)

    def _attention(self, params: ops.AttentionParams) -> _TensorFunction:
        setup, head_dim, window = self._setup, params.cache.head_dim, params.cache.window
        slot = setup.cache_slot(params.layer)
        pages = torch.from_numpy(setup.kv).view(self._dtype)[:, slot.layer]
        # Each is [blocks, heads, slots, head_dim].
        keys, values = pages.view(*pages.shape[:2], 2, setup.block_size, head_dim).unbind(2)
        kv_heads = _indices([head // params.group_size for head in params.heads])
        kv_head_of = kv_heads - kv_heads[0]

        def read(cache: Tensor, context: _ChunkContext) -> Tensor:
            """[query heads, positions, head_dim]. Slots past the context are never touched."""
            cached = cache[context.blocks[slot.group], :, context.slots]
            return cached.transpose(0, 1)[kv_head_of].float()

        def attend(*qkv: Tensor) -> Tensor:
            q, k, v = (_heads(each, head_dim) for each in qkv)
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
                    scale=params.scale,
                )[0].transpose(0, 1)
            return out.flatten(1)

        return attend

    def _all_reduce(self, x: Tensor) -> Tensor:
        if self._setup.collective is not None:
            self._setup.collective.all_reduce(x.numpy())
        return x

    def _gather(self, mine: Tensor) -> Tensor:
        setup, shape = self._setup, (len(mine), self._setup.model.vocab_size)
        if setup.collective is None or len(mine) == 0:
            return mine if len(mine) else torch.empty(shape)
        whole = torch.empty(shape) if setup.shard.samples else None
        setup.collective.gather(mine.numpy(), None if whole is None else whole.numpy())
        return mine if whole is None else whole


def _norm(weights: Weights, op: ops.Norm) -> _TensorFunction:
    scale, bias = to_tensor(weights.floats(op.weight), torch.float32), weights.bias(op.weight)
    normalise = partial(functional.rms_norm, weight=scale, eps=op.eps)
    if op.kind == "layer":
        shift = None if bias is None else to_tensor(bias, torch.float32)
        normalise = partial(functional.layer_norm, weight=scale, bias=shift, eps=op.eps)
    return lambda x: normalise(_heads(x, len(scale)), [len(scale)]).flatten(1)


def _heads(x: Tensor, size: int) -> Tensor:
    return x.view(len(x), x.shape[1] // size, size)


def _indices(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64)
