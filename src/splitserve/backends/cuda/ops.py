"""The ops interface in Triton kernels, with torch for the matrix products.

The residual is float32, and all else is in the deployment's dtype. Nothing here waits for the
device or looks at a step's values, so a step can be captured as a graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.base import ModelSetup
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.inputs import Fields
from splitserve.backends.cuda.kernels import cells, rows
from splitserve.backends.cuda.kernels.attention import Attention, Heads
from splitserve.models.ops import Linear, Norm, Weight
from splitserve.spec.geometry import shard_of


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
        return self.values if self.addend is None else self.values.add_(self.addend)


Function = Callable[[Rows], Rows]


class TritonOps:
    """Set `kv` once there is a pool, and `step` before each forward pass."""

    kv: Tensor  # [blocks, layers, heads, key or value, slots, head_dim]
    step: Fields[Tensor]

    def __init__(
        self, setup: ModelSetup, device: Device, group: Group | None, sampled: Tensor
    ) -> None:
        model, shard = setup.model, setup.shard
        self._model, self._shard = model, shard
        self._device, self._group, self._sampled = device, group, sampled
        self.dtype: torch.dtype = getattr(torch, setup.dtype)
        heads = Heads(
            count=len(shard.heads),
            group=model.group_size,
            skipped=shard.heads.start % model.group_size,
            size=model.head_dim,
            scale=model.attention_scale,
        )
        self.attend = Attention(device, heads, self.dtype)
        self._turns = self._turn_table(setup.max_model_len)
        self._tokens: Tensor | None = None
        # Results live outside any graph's memory, which the graphs all share.
        self.stream = self._floats(setup.max_step_tokens, model.hidden_size)
        self.scores = self._floats(setup.max_step_chunks if shard.samples else 0, model.vocab_size)

    def embedding(self, tokens: Weight, positions: Weight | None) -> Callable[[], Rows]:
        table = self._tokens = self._load(self.dtype, tokens)
        # The group sums its ranks' rows, so only one of them adds the positions.
        learned = self._optional(self.dtype, None if self._shard.tp_rank else positions)
        first = self._shard.vocab.start

        def embed() -> Rows:
            step, x = self.step, self.stream[: len(self.step.token_ids)]
            where = step.token_ids, step.positions, self._sampled
            rows.embed(self._device, x, table, first, learned, *where)
            return Rows(self._summed(x))

        return embed

    def stage_input(self) -> Callable[[], Rows]:
        return lambda: Rows(self.stream[: len(self.step.token_ids)])

    def norm(self, norm: Norm) -> Function:
        weight = self._load(torch.float32, norm.weight)
        bias = self._optional(torch.float32, norm.bias)
        settings = self._model.norm, self._model.norm_eps, self.dtype

        def normalise(x: Rows) -> Rows:
            addend, x.addend = x.addend, None
            return Rows(rows.add_and_norm(self._device, x.values, addend, weight, bias, *settings))

        return normalise

    def attention(self, layer: int, query: Linear, key: Linear, value: Linear) -> Function:
        project = self._linear(query, key, value)

        def attend(x: Rows) -> Rows:
            step, kv, qkv = self.step, self.kv[:, layer], project(x)
            cells.rotate_and_store(self._device, qkv, kv, self._turns, step.positions, step.blocks)
            return Rows(self.attend(qkv, kv, step.tables, step.singles, step.spans))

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
            chosen = self.step.drawing_rows
            addend = None if x.addend is None else x.addend.index_select(0, chosen)
            return Rows(x.values.index_select(0, chosen), addend)

        return select

    def logits(self, head: Weight | None) -> Function:
        table = self._tokens if head is None else self._load(self.dtype, head)
        assert table is not None
        layout = self._shard.layout
        vocabs = [shard_of(self._model, layout, rank).vocab for rank in range(layout.tp)]
        padding = (0, max(map(len, vocabs)) - len(table))

        def score(x: Rows) -> Rows:
            mine, whole = functional.linear(x.values, table), self.scores[: len(x.values)]
            gathered = mine[None]
            if self._group and len(mine):
                gathered = self._group.all_gather(functional.pad(mine, padding))
            if self._shard.samples:
                for part, vocab in zip(gathered, vocabs, strict=False):
                    whole[:, vocab.start : vocab.stop] = part[:, : len(vocab)]
            return Rows(whole)

        return score

    def _linear(self, *parts: Linear) -> Callable[[Rows], Tensor]:
        """One product for them all, with their outputs side by side."""
        weight = self._load(self.dtype, *(part.weight for part in parts))
        bias = None
        if any(part.bias is not None for part in parts):
            biases = (np.zeros(len(p.weight)) if p.bias is None else p.bias for p in parts)
            bias = self._load(self.dtype, *biases)
        return lambda x: functional.linear(x.values, weight, bias)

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

    def _optional(self, dtype: torch.dtype, weight: Weight | None) -> Tensor | None:
        return None if weight is None else self._load(dtype, weight)

    def _load(self, dtype: torch.dtype, *parts: Weight) -> Tensor:
        """One under another. They go straight to their places, so the device holds no spare."""
        sizes = [len(part) for part in parts]
        shape = (sum(sizes), *parts[0].shape[1:])
        whole = torch.empty(shape, dtype=dtype, device=self._device.place)
        for place, part in zip(whole.split(sizes), parts, strict=True):  # type: ignore[no-untyped-call]
            copy = np.array(part, order="C")  # torch takes no read-only array
            if copy.dtype.name == "bfloat16":  # nor numpy's bfloat16
                place.copy_(torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16))
            else:
                place.copy_(torch.from_numpy(copy))
        return whole
