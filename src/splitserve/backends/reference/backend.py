"""The `reference` back end: every op in plain torch, with none fused.

Weights, KV and matmuls are in the deployment's dtype. Everything between them is float32.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.base import BackendSetup, Floats, GroupChunks, token_count
from splitserve.backends.graph import compile_graph
from splitserve.backends.reference.activations import ACTIVATIONS
from splitserve.backends.reference.experts import Expert, mix, route
from splitserve.backends.reference.matrices import QuantizedMatmul, to_tensor
from splitserve.backends.reference.sampler import sample_row
from splitserve.models import ops
from splitserve.models.cache_groups import KVCacheSpec
from splitserve.models.decoder import forward_graph
from splitserve.models.layers.base import WeightSpec
from splitserve.models.weights import Dense, GroupQuantized, WeightLoader, Weights
from splitserve.protocol.expert_load import ExpertLoad
from splitserve.protocol.step import Chunk, SamplerOutput, SamplingMetadata

_TensorFunction = Callable[..., Tensor]


class _ChunkContext:
    """The positions that any of one chunk's tokens see, in one cache group."""

    def __init__(
        self, chunk: Chunk, first_row: int, table: list[int], cache: KVCacheSpec, block_size: int
    ) -> None:
        count = len(chunk.token_ids)
        seen = torch.arange(cache.first_visible(chunk.start), chunk.start + count)
        ages = seen[-count:, None].int() - seen.int()
        self.rows = slice(first_row, first_row + count)  # in the step's activations
        self.blocks, self.slots = _indices(table)[seen // block_size], seen % block_size
        self.visible = (ages >= 0) & (ages < (cache.window or len(seen)))  # [rows, positions]


class _StepInputs:
    def __init__(self, setup: BackendSetup, chunks: Sequence[Chunk]) -> None:
        self.token_ids = _indices([token for chunk in chunks for token in chunk.token_ids])
        self.positions = _indices([c.start + i for c in chunks for i in range(len(c.token_ids))])
        groups, row = setup.cache_groups, 0
        self.logit_rows: list[int] = []
        self.contexts: list[list[_ChunkContext]] = [[] for _ in groups]
        for chunk in chunks:
            for contexts, table, group in zip(
                self.contexts, chunk.block_tables, groups, strict=True
            ):
                contexts.append(_ChunkContext(chunk, row, table, group.spec, setup.block_size))
            row += len(chunk.token_ids)
            self.logit_rows += range(row - len(chunk.samples), row)


class ReferenceBackend:
    name = "reference"
    kv_format = "keys-values/token/dim"

    def __init__(self, setup: BackendSetup, load_weights: WeightLoader) -> None:
        self._setup = setup
        self._dtype: torch.dtype = getattr(torch, setup.dtype)
        self._tables: dict[WeightSpec, Tensor] = {}
        self._expert_load = ExpertLoad()
        weights = load_weights()
        graph = forward_graph(weights.spec, setup.shard)
        self._model = compile_graph(graph, partial(self._compile, weights))

    def forward(
        self, chunks: Sequence[Chunk], residual: Floats | None = None, groups: GroupChunks = ()
    ) -> Floats:
        if torch.get_num_threads() != self._setup.threads:  # OpenMP keeps a count for each caller
            torch.set_num_threads(self._setup.threads)
        with torch.inference_mode():
            self._step, self._residual = _StepInputs(self._setup, chunks), residual
            self._group_rows = list(map(token_count, groups))
            result: Floats = self._model().numpy()
        return result

    def sample(self, logits: Floats, samples: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
        return [sample_row(*row) for row in zip(logits, samples, strict=True)]

    def expert_load(self) -> ExpertLoad:
        return self._expert_load

    def _compile(self, weights: Weights, op: ops.Op) -> _TensorFunction:
        match op:
            case ops.Embedding():
                return self._embedding(weights, op)
            case ops.StageInput():
                return self._stage_input
            case ops.Linear():
                return self._linear(weights, op.weight)
            case ops.Norm():
                return _norm(weights, op)
            case ops.NormAcrossHeads():
                return partial(self._norm_across_heads, op, _vector(weights, op.weight))
            case ops.Rope():
                return partial(self._rope, torch.tensor(op.frequencies))
            case ops.PagedAttention():
                return self._attention(op.params, _vector(weights, op.sinks) if op.sinks else None)
            case ops.Experts():
                return self._experts(weights, op)
            case ops.Dispatch():
                return self._dispatch
            case ops.Combine():
                return self._combine
            case ops.Activation():
                return ACTIVATIONS[op.kind]
            case ops.Multiply():
                return torch.mul
            case ops.Add():
                return torch.add
            case ops.AllReduce():
                return self._all_reduce
            case ops.LogitRows():
                return lambda x: x[_indices(self._step.logit_rows)]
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
            x = widen(x * op.scale)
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
        multiply: _TensorFunction
        match loaded.matrix:
            case Dense(values):
                multiply = partial(functional.linear, weight=to_tensor(values, self._dtype))
            case GroupQuantized():
                multiply = QuantizedMatmul(loaded.matrix)
        bias = 0.0 if loaded.bias is None else to_tensor(loaded.bias, torch.float32)
        return lambda x: multiply(x.to(self._dtype)).float() + bias

    def _experts(self, weights: Weights, op: ops.Experts) -> _TensorFunction:
        router, bias = weights.linear(op.router)
        assert isinstance(router, Dense)
        matrix = to_tensor(router.values, torch.float32)
        shift = None if bias is None else to_tensor(bias, torch.float32)
        correction = _vector(weights, op.correction_bias) if op.correction_bias else None
        parts = op.gate, op.up, op.down
        held = {n: Expert(*(self._linear(weights, w.expert(n)) for w in parts)) for n in op.held}

        def run(x: Tensor) -> Tensor:
            choice = route(functional.linear(x, matrix, shift), op.routing, correction)
            mine = [number for number in choice.experts.flatten().tolist() if number in held]
            load = self._expert_load
            self._expert_load = ExpertLoad(load.tokens + len(mine), load.reads + len(set(mine)))
            return mix(x, choice, held, op.activation)

        return run

    def _norm_across_heads(self, op: ops.NormAcrossHeads, scale: Tensor, x: Tensor) -> Tensor:
        squares = self._all_reduce(x[:, op.repeated :].square().sum(1, keepdim=True))
        return x * (squares / op.width + op.eps).rsqrt() * scale

    def _rope(self, frequencies: Tensor, x: Tensor) -> Tensor:
        angles = self._step.positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        low, high = _heads(x, 2 * len(frequencies)).chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).flatten(1)

    def _attention(self, params: ops.AttentionParams, sinks: Tensor | None) -> _TensorFunction:
        setup, head_dim = self._setup, params.cache.head_dim
        slot = setup.cache_slot(params.layer)
        pages = torch.from_numpy(setup.kv_of(slot.group)).view(self._dtype)[:, slot.layer]
        # Each is [blocks, heads, slots, head_dim].
        keys, values = pages.view(*pages.shape[:2], 2, setup.block_size, head_dim).unbind(2)
        kv_heads = _indices([head // params.group_size for head in params.heads])
        kv_head_of = kv_heads - kv_heads[0]

        def read(cache: Tensor, context: _ChunkContext) -> Tensor:
            """[query heads, positions, head_dim]. Slots past the context are never touched."""
            return cache[context.blocks, :, context.slots].transpose(0, 1)[kv_head_of].float()

        def attend(*qkv: Tensor) -> Tensor:
            q, k, v = (_heads(each, head_dim) for each in qkv)
            contexts = self._step.contexts[slot.group]
            for context in contexts:
                count = len(context.visible)
                blocks, slots = context.blocks[-count:], context.slots[-count:]
                keys[blocks, :, slots] = k[context.rows].to(self._dtype)
                values[blocks, :, slots] = v[context.rows].to(self._dtype)
            out = torch.empty_like(q)
            for context in contexts:
                seen = read(keys, context), read(values, context), context.visible
                k, v, mask = seen if sinks is None else _with_sinks(sinks, *seen)
                out[context.rows] = functional.scaled_dot_product_attention(
                    q[context.rows].transpose(0, 1)[None],
                    k[None],
                    v[None],
                    attn_mask=mask,
                    scale=params.scale,
                )[0].transpose(0, 1)
            return out.flatten(1)

        return attend

    def _stage_input(self) -> Tensor:
        if not len(self._step.token_ids):
            return torch.empty(0, self._setup.model.hidden_size)
        return torch.tensor(self._residual)

    def _dispatch(self, mine: Tensor) -> Tensor:
        assert self._setup.exchange is not None
        everyone = torch.empty(sum(self._group_rows), mine.shape[1])
        self._setup.exchange.dispatch(mine.numpy(), everyone.numpy(), self._group_rows)
        return everyone

    def _combine(self, everyone: Tensor) -> Tensor:
        assert self._setup.exchange is not None
        mine = torch.empty(len(self._step.token_ids), everyone.shape[1])
        self._setup.exchange.combine(everyone.numpy(), mine.numpy(), self._group_rows)
        return mine

    def _all_reduce(self, x: Tensor) -> Tensor:
        if self._setup.collective is not None and len(x):
            self._setup.collective.all_reduce(x.numpy())
        return x

    def _gather(self, mine: Tensor) -> Tensor:
        setup, shape = self._setup, (len(mine), self._setup.model.vocab_size)
        if setup.collective is None or len(mine) == 0:
            return mine if len(mine) else torch.empty(shape)
        whole = torch.empty(shape) if setup.shard.samples else None
        setup.collective.gather(mine.numpy(), None if whole is None else whole.numpy())
        return mine if whole is None else whole


def _with_sinks(
    sinks: Tensor, keys: Tensor, values: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A sink is one more position, with a key and a value of zeros, whose score the mask gives."""
    mask = torch.full((len(sinks), len(visible), visible.shape[1] + 1), -torch.inf)
    mask[..., :-1].masked_fill_(visible, 0)
    mask[..., -1] = sinks[:, None]
    return functional.pad(keys, (0, 0, 0, 1)), functional.pad(values, (0, 0, 0, 1)), mask


def _vector(weights: Weights, weight: WeightSpec) -> Tensor:
    return to_tensor(weights.floats(weight), torch.float32)


def _norm(weights: Weights, op: ops.Norm) -> _TensorFunction:
    scale, bias = _vector(weights, op.weight), weights.bias(op.weight)
    normalise = partial(functional.rms_norm, weight=scale, eps=op.eps)
    if op.kind == "layer":
        shift = None if bias is None else to_tensor(bias, torch.float32)
        normalise = partial(functional.layer_norm, weight=scale, bias=shift, eps=op.eps)
    return lambda x: normalise(_heads(x, len(scale)), [len(scale)]).flatten(1)


def _heads(x: Tensor, size: int) -> Tensor:
    return x.view(len(x), x.shape[1] // size, size)


def _indices(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64)
