"""Symmetric 8-bit weights, with a scale for each output, rounded to the nearest."""

import numpy as np
from numpy.typing import NDArray

from splitserve.models.weights import GroupQuantized, WeightArray

_ZERO, _LARGEST = 128, 127
_BLOCK_ROWS = 64


def quantize(rows: WeightArray, inputs: range) -> GroupQuantized:
    """Takes whole rows even to keep only some `inputs`, so that every layout has the same codes."""
    codes = np.empty((len(inputs), len(rows)), np.uint8).T
    scales = np.empty((len(rows), 1), np.float32)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        values = rows[block].astype(np.float32)
        scales[block] = _held_by_16_bits(np.abs(values).max(axis=1, keepdims=True) / _LARGEST)
        with np.errstate(invalid="ignore"):  # a row that is not finite keeps that in its scale
            codes[block] = np.rint(values[:, inputs.start : inputs.stop] / scales[block]) + _ZERO
    zeros = np.full(scales.shape, _ZERO, np.int16)
    return GroupQuantized(8, codes, scales, zeros, np.zeros(len(inputs), np.int32))


def _held_by_16_bits(scales: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rounded up to bfloat16's 8 significant bits, and to float16's smallest step."""
    scales = np.maximum(scales, 2.0**-24)
    step = np.ldexp(np.float32(1), np.maximum(np.frexp(scales)[1] - 8, -24))
    return np.asarray(np.ceil(scales / step) * step, np.float32)
