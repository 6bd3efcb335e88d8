"""Handing matrices to the kernels, in the layouts that `csrc/kernels/formats.h` describes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cpu._native import (
    LONGEST_RUN,
    PANEL,
    STRIP,
    ZERO_POINT_BITS,
    DType,
    Packer,
)
from splitserve.models.weights import Dense, GroupQuantized, LinearWeights, can_stack

_PADDING = -1


class _Runs:
    """A quantised matrix's inputs, sorted by group and cut into runs of whole strips."""

    def __init__(self, groups: NDArray[np.int32]) -> None:
        ranked = np.argsort(groups, kind="stable")
        members = np.split(ranked, np.flatnonzero(np.diff(groups[ranked])) + 1)
        runs = [
            inputs[first : first + LONGEST_RUN]
            for inputs in members
            for first in range(0, len(inputs), LONGEST_RUN)
        ]
        self.groups = [groups[run[0]] for run in runs]
        self.lengths = [len(run) + -len(run) % STRIP for run in runs]
        order = np.full(sum(self.lengths), _PADDING)
        for run, first in zip(runs, np.cumsum([0, *self.lengths]), strict=False):
            order[first : first + len(run)] = run
        is_in_order = np.array_equal(order[: len(groups)], np.arange(len(groups)))
        self.order = None if is_in_order else order

    def codes(self, weight: GroupQuantized) -> NDArray[np.uint8]:
        return weight.codes if self.order is None else weight.codes.T[self.order].T

    def headers(self, weight: GroupQuantized) -> NDArray[np.uint32]:
        """A scale keeps 15 significant bits: all of a 16-bit float's."""
        bits = np.ascontiguousarray(weight.scales.T[self.groups], np.float32).view(np.uint32)
        rounded = (bits + (ZERO_POINT_BITS + 1) // 2) & ~np.uint32(ZERO_POINT_BITS)
        return np.ascontiguousarray(rounded | weight.zeros.T[self.groups].astype(np.uint32))


@lru_cache(4)  # thousands of experts have the same groups
def _runs_of(groups: bytes) -> _Runs:
    return _Runs(np.frombuffer(groups, np.int32))


def pack(packer: Packer, parts: Sequence[LinearWeights], gated: bool) -> list[int]:
    """As one matrix if their formats allow it, and otherwise one each. Returns their offsets."""
    if not can_stack(parts):
        return [packed for part in parts for packed in pack(packer, [part], gated=False)]
    match first := parts[0].matrix:
        case Dense():
            return [packer.pack([_floats(part) for part in parts], gated)]
        case GroupQuantized():
            runs = _runs_of(first.groups.astype(np.int32).tobytes())
            described = []
            for part in parts:
                assert isinstance(part.matrix, GroupQuantized)
                described.append((runs.codes(part.matrix), runs.headers(part.matrix), _bias(part)))
            order = [] if runs.order is None else runs.order.tolist()
            return [packer.pack_codes(described, gated, first.bits, runs.lengths, order)]


def by_head(weights: LinearWeights, heads: int, *, transpose: bool) -> LinearWeights:
    """A small matrix for each head, one under another, and each padded to whole panels."""
    assert isinstance(weights.matrix, Dense)
    assert weights.bias is None
    values = weights.matrix.values
    each = values.reshape(heads, -1, values.shape[1])
    each = each.swapaxes(1, 2) if transpose else each
    padded = np.pad(each, ((0, 0), (0, -each.shape[1] % PANEL), (0, 0)))
    return LinearWeights(Dense(padded.reshape(-1, each.shape[2])))


def _floats(part: LinearWeights) -> tuple[NDArray[Any], DType, NDArray[np.float32] | None]:
    """Weights cross as bits, since the buffer protocol has no bfloat16."""
    assert isinstance(part.matrix, Dense)
    values = part.matrix.values
    return values.view(f"u{values.itemsize}"), DType[values.dtype.name], _bias(part)


def _bias(part: LinearWeights) -> NDArray[np.float32] | None:
    return None if part.bias is None else np.ascontiguousarray(part.bias, np.float32)
