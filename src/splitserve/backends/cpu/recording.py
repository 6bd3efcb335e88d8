"""A native program while it is recorded: its buffers, and the steps that many ops share.

A buffer is in use from when it is asked for until `free_all_but` leaves it out. Another op of its
shape then gets it. Ops replay in the order of their recording, so that holds for every step.
"""

from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from splitserve.backends.base import BackendSetup
from splitserve.backends.cpu._native import Matrix, Norm, OperandBuffer, Program, RowBuffer
from splitserve.backends.cpu.weights import MappedWeights

# Rows are float32. Operands are in the dtype and the layout in which a matmul reads them.
AnyBuffer: TypeAlias = RowBuffer | OperandBuffer
_BufferT = TypeVar("_BufferT", RowBuffer, OperandBuffer)


class Recording:
    def __init__(self, program: Program, setup: BackendSetup, weights: MappedWeights) -> None:
        self.program, self.setup, self.weights = program, setup, weights
        self._in_use: list[AnyBuffer] = []
        self._free: list[AnyBuffer] = []
        self._rotations: dict[tuple[tuple[float, ...], bool], RowBuffer] = {}

    def rows(self, width: int, per_logit_row: bool) -> RowBuffer:
        found = self._reuse(RowBuffer, width, per_logit_row)
        self._in_use.append(buffer := found or self.program.rows(width, per_logit_row))
        return buffer

    def operands(self, width: int, per_logit_row: bool) -> OperandBuffer:
        found = self._reuse(OperandBuffer, width, per_logit_row)
        self._in_use.append(buffer := found or self.program.operands(width, per_logit_row))
        return buffer

    def free_all_but(self, live: Iterable[AnyBuffer]) -> None:
        kept = set(live)
        self._free += [buffer for buffer in self._in_use if buffer not in kept]
        self._in_use = [buffer for buffer in self._in_use if buffer in kept]

    def _reuse(self, kind: type[_BufferT], width: int, per_logit_row: bool) -> _BufferT | None:
        """The last to be freed, which is the likeliest to be in the CPU's cache."""
        for each in reversed(self._free):
            if isinstance(each, kind) and (each.width, each.per_logit_row) == (
                width,
                per_logit_row,
            ):
                self._free.remove(each)
                return each
        return None

    def rotations(self, frequencies: tuple[float, ...], per_logit_row: bool = False) -> RowBuffer:
        """The step's cosines and sines, computed just before the first layer that needs them."""
        if (key := (frequencies, per_logit_row)) not in self._rotations:
            self._rotations[key] = self.program.rows(2 * len(frequencies), per_logit_row)
            self.program.find_rotations(frequencies, self._rotations[key])
        return self._rotations[key]

    def logit_rows(self, x: AnyBuffer) -> AnyBuffer:
        if x.per_logit_row:
            return x
        if isinstance(x, OperandBuffer):
            operands = self.operands(x.width, True)
            self.program.select_logit_operands(x, operands)
            return operands
        output = self.rows(x.width, True)
        self.program.select_logit_rows(x, output)
        return output

    def all_reduce(self, part: RowBuffer) -> RowBuffer:
        if (group := self.setup.collective) is not None:
            array = part.array()
            self.program.call(part, lambda rows: group.all_reduce(array[:rows]))
        return part

    def normalise(self, x: RowBuffer, norm: Norm) -> OperandBuffer:
        output = self.operands(x.width, x.per_logit_row)
        self.program.normalise(x, norm, output)
        return output

    def as_operand(self, x: AnyBuffer) -> OperandBuffer:
        """A norm with no weight only converts."""
        return x if isinstance(x, OperandBuffer) else self.normalise(x, Norm([], [], 0.0, False))

    def project(
        self,
        x: AnyBuffer,
        weights: Matrix,
        output: RowBuffer,
        *,
        add: bool = False,
        first_column: int = 0,
    ) -> None:
        self.program.project(self.operand_for(x, weights), weights, add, output, first_column)

    def project_all(self, x: AnyBuffer, parts: list[Matrix]) -> RowBuffer:
        """The matrices' results, side by side."""
        output = self.rows(sum(part.outputs for part in parts), x.per_logit_row)
        operand, column = self.as_operand(x), 0
        for part in parts:
            self.project(operand, part, output, first_column=column)
            column += part.outputs
        return output

    def operand_for(self, x: AnyBuffer, weights: Matrix) -> OperandBuffer:
        """With its columns in the order that the weights want."""
        operand = self.as_operand(x)
        if not weights.has_order:
            return operand
        reordered = self.operands(weights.inputs, x.per_logit_row)
        self.program.reorder(operand, weights, reordered)
        return reordered
