"""The ops interface in Triton kernels, with torch for products with float weights.

The residual is float32, and all else is in the deployment's dtype. Nothing here waits for the
device or looks at a step's values, so a step can be captured as a graph.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.base import ModelSetup
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.inputs import InputBuffers
from splitserve.backends.cuda.kernels import kv_pages, rows
from splitserve.backends.cuda.kernels.attention import Attention, Heads
from splitserve.backends.cuda.weights import DeviceWeights, Product
from splitserve.models.ops import HeadNorms, Linear, Norm, Quantized, Weight
from splitserve.models.sharding import shard_of


class Group(Protocol):
    """A tensor parallel group on devices. Each call is queued on the compute stream."""

    def all_reduce(self, values: Tensor) -> None: ...

    def all_gather(self, mine: Tensor) -> Tensor:
        """Every rank's `mine`, which are of one shape, along a new first axis."""

    def broadcast(self, values: Tensor) -> None:
        """From the group's first rank."""


@dataclass
class Rows:
    """Activations. An `addend` is left for the next norm, which adds it at no extra cost."""

    values: Tensor
    addend: Tensor | None = None

    def settled(self) -> Tensor:
        if self.addend is not None:
            self.values.add_(self.addend)
            self.addend = None
        return self.values


Function = Callable[[Rows], Rows]


class TritonOps:
    """Set `kv` once there is a pool, and `step` before each forward pass."""

    kv: Tensor  # [blocks, layers, heads, key or value, slots, head_dim]
    step: InputBuffers[Tensor]

    def __init__(
        self, setup: ModelSetup, device: Device, group: Group | None, sampled: Tensor
    ) -> None:
        model, shard = setup.model, setup.shard
        self._model, self._shard = model, shard
        self._device, self._group, self._sampled = device, group, sampled
        self.dtype: torch.dtype = getattr(torch, setup.dtype)
        self.weights = DeviceWeights(device, self.dtype)
        self._heads = Heads(
            count=len(shard.heads),
            group=model.group_size,
            skipped=shard.heads.start % model.group_size,
            size=model.head_dim,
            scale=model.attention_scale,
        )
        self.span_tokens = Attention(device, self._heads, self.dtype).span_tokens
        self._most_draws, self._cache_slot = setup.scheduler.max_logit_rows, setup.cache_slot
        self._turns = self._turn_table(setup.max_model_len)
        self._tokens: Tensor | None = None
        # Results live outside any graph's memory, which the graphs all share.
        self.stream = self._floats(setup.scheduler.max_num_batched_tokens, model.hidden_size)
        self.scores = self._floats(
            setup.scheduler.max_logit_rows if shard.samples else 0, model.vocab_size
        )

    def embedding(
        self, tokens: Weight, positions: Weight | None, projection: Linear | None = None
    ) -> Callable[[], Rows]:
        table = self._tokens = self.weights.load(self.dtype, tokens)
        learned = self.weights.optional(self.dtype, positions)

        def look_up(x: Tensor, added: Tensor | None) -> Tensor:
            where = self.step.token_ids, self.step.positions, self._sampled
            rows.embed(self._device, x, table, self._shard.vocab.start, added, *where)
            return self._summed(x)

        if projection is None:
            # The group sums its ranks' rows, so only one of them adds the positions.
            once = None if self._shard.tp_rank else learned
            return lambda: Rows(look_up(self._stream(), once))
        widen = self._linear(projection)

        def embed() -> Rows:
            x = self._stream()
            x.copy_(widen(Rows(look_up(table.new_empty(len(x), table.shape[1]), None))))
            return Rows(
                x, None if learned is None else learned.index_select(0, self.step.positions)
            )

        return embed

    def stage_input(self) -> Callable[[], Rows]:
        return lambda: Rows(self._stream())

    def norm(self, norm: Norm | None) -> Function:
        if norm is None:
            return lambda x: Rows(x.settled().to(self.dtype))
        return self._norm_into(norm, lambda x: torch.empty_like(x, dtype=self.dtype))

    def residual_norm(self, norm: Norm) -> Function:
        return self._norm_into(norm, lambda x: x)

    def projection(self, whole: Linear) -> Function:
        project = self._linear(whole)
        return lambda x: Rows(project(x).float())

    def attention(
        self,
        layer: int,
        query: Linear,
        key: Linear,
        value: Linear,
        head_norms: HeadNorms | None = None,
        window: int | None = None,
    ) -> Function:
        project = self._linear(query, key, value)
        attention = Attention(self._device, replace(self._heads, window=window or 0), self.dtype)
        group, index = self._cache_slot(layer)
        norms = None
        if head_norms:
            both = self.weights.load(torch.float32, head_norms.query, head_norms.key)
            norms = kv_pages.Norms(both, self._model.norm_eps)

        def attend(x: Rows) -> Rows:
            step, kv, qkv = self.step, self.kv[:, index], project(x)
            where = step.positions, step.blocks[group]
            kv_pages.rotate_and_store(self._device, qkv, kv, self._turns, *where, norms)
            return Rows(attention(qkv, kv, step.tables[group], step.singles, step.spans))

        return attend

    def activated(self, up: Linear, gate: Linear | None) -> Function:
        project = self._linear(up) if gate is None else self._linear(gate, up)
        activation, gated = self._model.activation, gate is not None
        return lambda x: Rows(rows.activate(self._device, project(x), activation, gated=gated))

    def residual(self, projection: Linear) -> Callable[[Rows, Rows], Rows]:
        project = self._linear(projection)
        return lambda residual, x: Rows(residual.settled(), self._summed(project(x)))

    def sampled_rows(self) -> Function:
        def select(x: Rows) -> Rows:
            chosen = self.step.logits_indices
            addend = None if x.addend is None else x.addend.index_select(0, chosen)
            return Rows(x.values.index_select(0, chosen), addend)

        return select

    def logits(self, head: Weight | Quantized | None) -> Function:
        if head is None:
            assert self._tokens is not None
            product: Product = partial(functional.linear, weight=self._tokens)
        else:
            product = self.weights.product([Linear(head)], self._most_draws)
        layout = self._shard.layout
        vocabs = [shard_of(self._model, layout, rank).vocab for rank in range(layout.tp)]
        padding = (0, max(map(len, vocabs)) - len(self._shard.vocab))

        def score(x: Rows) -> Rows:
            mine, whole = product(x.values), self.scores[: len(x.values)]
            gathered = mine[None]
            if self._group and len(mine):
                gathered = self._group.all_gather(functional.pad(mine, padding))
            if self._shard.samples:
                for part, vocab in zip(gathered, vocabs, strict=False):
                    whole[:, vocab.start : vocab.stop] = part[:, : len(vocab)]
            return Rows(whole)

        return score

    def _linear(self, *parts: Linear) -> Callable[[Rows], Tensor]:
        product = self.weights.product(parts, len(self.stream))
        return lambda x: product(x.values)

    def _norm_into(self, norm: Norm, place_for: Callable[[Tensor], Tensor]) -> Function:
        weight = self.weights.load(torch.float32, norm.weight)
        bias = self.weights.optional(torch.float32, norm.bias)
        settings = weight, bias, self._model.norm, self._model.norm_eps

        def normalise(x: Rows) -> Rows:
            out, addend, x.addend = place_for(x.values), x.addend, None
            rows.add_and_norm(self._device, out, x.values, addend, *settings)
            return Rows(out)

        return normalise

    def _stream(self) -> Tensor:
        return self.stream[: len(self.step.token_ids)]

    def _summed(self, x: Tensor) -> Tensor:
        if self._group:
            self._group.all_reduce(x)
        return x

    def _turn_table(self, positions: int) -> Tensor | None:
        if self._model.rope is None:
            return None
        frequencies = torch.tensor(self._model.rope.frequencies, device=self._device.place)
        angles = torch.arange(positions, device=self._device.place)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _floats(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._device.place)
