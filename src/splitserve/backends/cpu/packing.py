"""Handing matrices to the kernels, in the layouts that `csrc/kernels/formats.h` describes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cpu import _native
from splitserve.backends.cpu._native import PANEL, DType, FactorType, Packer
from splitserve.backends.cpu.codes import as_blocks, level_coding
from splitserve.models.block_quantized import BlockQuantized, Factor
from splitserve.models.weights import Dense, LinearWeights, can_stack


def pack(packer: Packer, parts: Sequence[LinearWeights], gated: bool) -> list[int]:
    """As one matrix if their formats allow it, and otherwise one each. Returns their offsets."""
    if not can_stack(parts):
        return [packed for part in parts for packed in pack(packer, [part], gated=False)]
    if isinstance(parts[0].matrix, Dense):
        return [packer.pack([_floats(part) for part in parts], gated)]
    matrices, order = as_blocks([part.matrix for part in parts])
    first = matrices[0]
    _, block_size, block_bytes, fields, levels = first.encoding
    bit_fields = [_native.BitField(*field) for field in fields]
    encoding = _native.Encoding(
        block_size, block_bytes, bit_fields, first.inputs.start, *level_coding(levels)
    )
    described = [
        (
            matrix.blocks.reshape(matrix.outputs, -1),
            [each and _bits(each.values) for each in _factors(matrix)],
            _bias(part),
        )
        for matrix, part in zip(matrices, parts, strict=True)
    ]
    forms = [each and (FactorType[each.values.dtype.name], each.span) for each in _factors(first)]
    return [packer.pack_codes(described, gated, encoding, len(first.inputs), forms, order)]


def _factors(matrix: BlockQuantized) -> list[Factor | None]:
    """The coarse and the fine factor of the scales, and then of the offsets."""
    return [*(None, *matrix.scales)[-2:], *(None, None, *matrix.offsets)[-2:]]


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
    assert isinstance(part.matrix, Dense)
    return _bits(part.matrix.values), DType[part.matrix.values.dtype.name], _bias(part)


def _bits(values: NDArray[Any]) -> NDArray[Any]:
    """Numbers cross as bits, since the buffer protocol has no bfloat16."""
    return values.view(f"u{values.itemsize}")


def _bias(part: LinearWeights) -> NDArray[np.float32] | None:
    return None if part.bias is None else np.ascontiguousarray(part.bias, np.float32)
