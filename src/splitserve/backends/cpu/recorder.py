"""The decoder's ops, as entries in a native program.

Calling the model once, on buffers rather than values, records its whole forward pass. Every layer
reuses the same few buffers, and the residual is updated in place.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.base import BackendSetup
from splitserve.backends.cpu._native import (
    Activation,
    DType,
    Matrix,
    OperandBuffer,
    Program,
    RowBuffer,
)
from splitserve.models.ops import Linear, Norm, Weight


class Recorder:
    """Implements `Ops`. Its activations are rows, or operands where a matmul reads them next."""

    def __init__(self, program: Program, setup: BackendSetup) -> None:
        self._program = program
        self._setup = setup
        self._model = setup.model
        self._shard = setup.shard
        self._token_table: Matrix | None = None
        # The role keeps apart buffers of one shape that are in use at the same time.
        self._rows = cache(lambda role, width, per_draw: program.rows(width, per_draw))
        self._operands = cache(lambda role, width, per_draw: program.operands(width, per_draw))
        self.first_residual = program.rows(setup.model.hidden_size, per_draw=False)

    def embedding(self, tokens: Weight, positions: Weight | None) -> Callable[[], RowBuffer]:
        table = self._token_table = self._pack(Linear(tokens))
        learned = None
        if positions is not None and self._shard.tp_rank == 0:
            learned = self._pack(Linear(positions))

        def record() -> RowBuffer:
            self._program.embed(table, self._shard.vocab.start, learned, self.first_residual)
            return self._summed(self.first_residual)

        return record

    def stage_input(self) -> Callable[[], RowBuffer]:
        return lambda: self.first_residual

    def norm(self, norm: Norm) -> Callable[[RowBuffer], OperandBuffer]:
        weight = norm.weight.astype(np.float32)
        bias = np.empty(0, np.float32) if norm.bias is None else norm.bias.astype(np.float32)
        epsilon, centre = self._model.norm_eps, self._model.norm == "layer"

        def record(x: RowBuffer) -> OperandBuffer:
            output = self._operands("normalised", x.width, x.per_draw)
            self._program.normalise(x, weight.tolist(), bias.tolist(), epsilon, centre, output)
            return output

        return record

    def attention(
        self, layer: int, query: Linear, key: Linear, value: Linear
    ) -> Callable[[OperandBuffer], OperandBuffer]:
        weights = self._pack(query, key, value)
        model, heads = self._model, self._shard.heads

        def record(x: OperandBuffer) -> OperandBuffer:
            projected = self._rows("projected", weights.outputs, False)
            output = self._operands("attended", len(heads) * model.head_dim, False)
            self._program.project(x, weights, add=False, output=projected)
            self._program.attend(
                projected,
                self._rotations,
                output,
                kv=self._setup.kv,
                layer=layer,
                heads=len(heads),
                head_dim=model.head_dim,
                group_size=model.group_size,
                group_offset=heads.start % model.group_size,
                scale=model.attention_scale,
            )
            return output

        return record

    def activated(
        self, up: Linear, gate: Linear | None
    ) -> Callable[[OperandBuffer], OperandBuffer]:
        weights = self._pack(up) if gate is None else self._pack(gate, up, gated=True)

        def record(x: OperandBuffer) -> OperandBuffer:
            output = self._operands("activated", weights.outputs, x.per_draw)
            self._program.activate(x, weights, Activation[self._model.activation], output)
            return output

        return record

    def residual(self, projection: Linear) -> Callable[[RowBuffer, OperandBuffer], RowBuffer]:
        weights = self._pack(projection)

        def record(residual: RowBuffer, x: OperandBuffer) -> RowBuffer:
            # One rank keeps the old residual, so the group's sum is the new one.
            self._program.project(x, weights, add=self._shard.tp_rank == 0, output=residual)
            return self._summed(residual)

        return record

    def sampled_rows(self) -> Callable[[RowBuffer], RowBuffer]:
        def record(x: RowBuffer) -> RowBuffer:
            output = self._rows("drawn", x.width, True)
            self._program.select_drawn(x, output)
            return output

        return record

    def logits(self, head: Weight | None) -> Callable[[OperandBuffer], RowBuffer]:
        weights = self._token_table if head is None else self._pack(Linear(head))
        assert weights is not None, "tied logits come after the embedding"

        def record(x: OperandBuffer) -> RowBuffer:
            output = self._rows("logits", weights.outputs, x.per_draw)
            self._program.project(x, weights, add=False, output=output)
            return self._gathered(output)

        return record

    @cached_property
    def _rotations(self) -> RowBuffer | None:
        """The step's cosines and sines, found just before the first layer needs them."""
        if self._model.rope is None:
            return None
        rotations = self._program.rows(self._model.head_dim, per_draw=False)
        self._program.find_rotations(self._model.rope.frequencies, rotations)
        return rotations

    def _summed(self, part: RowBuffer) -> RowBuffer:
        if (group := self._setup.collective) is not None:
            array = part.array()
            self._program.call(part, lambda rows: group.all_reduce(array[:rows]))
        return part

    def _gathered(self, part: RowBuffer) -> RowBuffer:
        if (group := self._setup.collective) is None:
            return part
        columns = part.array()
        if not self._shard.samples:
            self._program.call(part, lambda rows: group.gather(columns[:rows], None))
            return part
        whole = self._program.rows(self._model.vocab_size, part.per_draw)
        array = whole.array()
        self._program.call(part, lambda rows: group.gather(columns[:rows], array[:rows]))
        return whole

    def _pack(self, *parts: Linear, gated: bool = False) -> Matrix:
        return self._program.pack([_describe(part) for part in parts], gated)


def _describe(part: Linear) -> tuple[NDArray[Any], DType, NDArray[np.float32] | None]:
    """Weights cross as bits, since the buffer protocol has no bfloat16."""
    bits = part.weight.view(f"u{part.weight.itemsize}")
    bias = None if part.bias is None else np.ascontiguousarray(part.bias, np.float32)
    return bits, DType[part.weight.dtype.name], bias
