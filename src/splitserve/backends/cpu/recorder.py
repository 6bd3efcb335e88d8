"""The decoder's ops, as entries in a native program.

Calling the model once, on buffers rather than values, records its whole forward pass. Every layer
reuses the same few buffers, and the residual is updated in place. Once the last layer has stored
its KV, only the rows that draw a token go on.
"""

from collections.abc import Callable
from functools import cache, cached_property

from splitserve.backends.base import BackendSetup
from splitserve.backends.cpu import _native
from splitserve.backends.cpu._native import Activation, OperandBuffer, Program, RowBuffer
from splitserve.backends.cpu.weights import MappedMatrix, MappedWeights
from splitserve.models.ops import HeadNorms, Linear, Norm, Quantized, Weight


class Recorder:
    """Implements `Ops`. Its activations are rows, or operands where a matmul reads them next.

    It reads no weight that it is given. Each op takes the entry that `WeightPacker` made for the
    same call, so a rank that maps packed weights needs no checkpoint.
    """

    def __init__(self, program: Program, setup: BackendSetup, weights: MappedWeights) -> None:
        self._weights = weights
        self._program = program
        self._setup = setup
        self._model = setup.model
        self._shard = setup.shard
        self._token_table: MappedMatrix | None = None
        # The role keeps apart buffers of one shape that are in use at the same time.
        self._rows = cache(lambda role, width, per_logit_row: program.rows(width, per_logit_row))
        self._operands = cache(
            lambda role, width, per_logit_row: program.operands(width, per_logit_row)
        )
        self.first_residual = program.rows(setup.model.hidden_size, per_logit_row=False)

    def embedding(
        self, tokens: Weight, positions: Weight | None, projection: Linear | None = None
    ) -> Callable[[], RowBuffer]:
        matrices = self._weights.take("embedding").matrices
        table = self._token_table = matrices["tokens"]
        widening = matrices.get("projection")
        learned = matrices["positions"].matrix if "positions" in matrices else None
        program, first_token, residual = self._program, self._shard.vocab.start, self.first_residual
        width = table.matrix.inputs

        def record() -> RowBuffer:
            if widening is None:
                program.embed(table.matrix, first_token, learned, residual)
            else:
                narrow = self._rows("embedded", width, False)
                program.embed(table.matrix, first_token, None, narrow)
                if learned is not None:
                    program.embed(None, 0, learned, residual)
                operand = self._normalising(self._describe([], []))(narrow)
                self._project(operand, widening, residual, add=learned is not None)
            return self._summed(residual)

        return record

    def stage_input(self) -> Callable[[], RowBuffer]:
        return lambda: self.first_residual

    def norm(self, norm: Norm | None) -> Callable[[RowBuffer], OperandBuffer]:
        return self._normalising(self._take_norm())

    def _normalising(self, described: _native.Norm) -> Callable[[RowBuffer], OperandBuffer]:
        def record(x: RowBuffer) -> OperandBuffer:
            output = self._operands("normalised", x.width, x.per_logit_row)
            self._program.normalise(x, described, output)
            return output

        return record

    def residual_norm(self, norm: Norm) -> Callable[[RowBuffer], RowBuffer]:
        described = self._take_norm()

        def record(x: RowBuffer) -> RowBuffer:
            self._program.normalise_in_place(x, described)
            return x

        return record

    def projection(self, whole: Linear) -> Callable[[OperandBuffer], RowBuffer]:
        weights = self._weights.take("projection").matrices["whole"]

        def record(x: OperandBuffer) -> RowBuffer:
            output = self._rows("projection", weights.matrix.outputs, x.per_logit_row)
            self._project(x, weights, output)
            return output

        return record

    def attention(
        self,
        layer: int,
        query: Linear,
        key: Linear,
        value: Linear,
        head_norms: HeadNorms | None = None,
        window: int | None = None,
    ) -> Callable[[OperandBuffer], OperandBuffer]:
        entry = self._weights.take("attention")
        parts = list(entry.matrices.values())
        model, heads = self._model, self._shard.heads
        slot = self._setup.cache_slot(layer)
        is_last = self._shard.layers[layer] == model.num_layers - 1

        def record(x: OperandBuffer) -> OperandBuffer:
            projected = self._rows("projected", sum(part.matrix.outputs for part in parts), False)
            output = self._operands("attended", len(heads) * model.head_dim, is_last)
            column = 0
            for part in parts:
                self._project(x, part, projected, first_column=column)
                column += part.matrix.outputs
            self._program.attend(
                projected,
                self._rotations,
                output,
                kv=self._setup.kv,
                layer=slot.layer,
                cache_group=slot.group,
                heads=len(heads),
                head_dim=model.head_dim,
                group_size=model.group_size,
                group_offset=heads.start % model.group_size,
                scale=model.attention_scale,
                query_norm=entry.vector("query_norm"),
                key_norm=entry.vector("key_norm"),
                norm_epsilon=model.norm_eps,
            )
            return output

        return record

    def activated(
        self, up: Linear, gate: Linear | None
    ) -> Callable[[OperandBuffer], OperandBuffer]:
        matrices = self._weights.take("activated").matrices
        lone_gate, weights = matrices.get("gate"), matrices["up"]
        activation, width = Activation[self._model.activation], weights.matrix.outputs

        def record(x: OperandBuffer) -> OperandBuffer:
            gates = None
            if lone_gate is not None:
                gates = self._rows("gates", width, x.per_logit_row)
                self._project(x, lone_gate, gates)
            output = self._operands("activated", width, x.per_logit_row)
            self._program.activate(
                self._ordered(x, weights), weights.matrix, activation, gates, output
            )
            return output

        return record

    def residual(self, projection: Linear) -> Callable[[RowBuffer, OperandBuffer], RowBuffer]:
        weights = self._weights.take("residual").matrices["projection"]

        def record(residual: RowBuffer, x: OperandBuffer) -> RowBuffer:
            if x.per_logit_row:
                residual = self._drawn(residual)
            # One rank keeps the old residual, so the group's sum is the new one.
            self._project(x, weights, residual, add=self._shard.tp_rank == 0)
            return self._summed(residual)

        return record

    def sampled_rows(self) -> Callable[[RowBuffer], RowBuffer]:
        return self._drawn

    def logits(self, head: Weight | Quantized | None) -> Callable[[OperandBuffer], RowBuffer]:
        weights = self._weights.take("logits").matrices.get("head", self._token_table)
        assert weights is not None, "tied logits come after the embedding"

        def record(x: OperandBuffer) -> RowBuffer:
            output = self._rows("logits", weights.matrix.outputs, x.per_logit_row)
            self._project(x, weights, output)
            return self._gathered(output)

        return record

    @cached_property
    def _rotations(self) -> RowBuffer | None:
        """The step's cosines and sines, found just before the first layer needs them."""
        if self._model.rope is None:
            return None
        rotations = self._program.rows(self._model.head_dim, per_logit_row=False)
        self._program.find_rotations(self._model.rope.frequencies, rotations)
        return rotations

    def _drawn(self, x: RowBuffer) -> RowBuffer:
        if x.per_logit_row:
            return x
        output = self._rows("drawn", x.width, True)
        self._program.select_logit_rows(x, output)
        return output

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
        whole = self._program.rows(self._model.vocab_size, part.per_logit_row)
        array = whole.array()
        self._program.call(part, lambda rows: group.gather(columns[:rows], array[:rows]))
        return whole

    def _project(
        self,
        x: OperandBuffer,
        weights: MappedMatrix,
        output: RowBuffer,
        *,
        add: bool = False,
        first_column: int = 0,
    ) -> None:
        self._program.project(self._ordered(x, weights), weights.matrix, add, output, first_column)

    def _ordered(self, x: OperandBuffer, weights: MappedMatrix) -> OperandBuffer:
        if weights.order is None:
            return x
        ordered = self._operands("ordered", len(weights.order), x.per_logit_row)
        self._program.reorder(x, weights.order, ordered)
        return ordered

    def _take_norm(self) -> _native.Norm:
        entry = self._weights.take("norm")
        return self._describe(entry.vector("weight"), entry.vector("bias"))

    def _describe(self, weight: list[float], bias: list[float]) -> _native.Norm:
        return _native.Norm(weight, bias, self._model.norm_eps, self._model.norm == "layer")
