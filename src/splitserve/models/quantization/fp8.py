"""FP8 (E4M3) weights, with a scale for each output, rounded to the nearest."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from splitserve.models.block_quantized import BlockQuantized, Factor
from splitserve.models.loader.stores import numpy_dtype
from splitserve.models.quantization.encodings import FP8
from splitserve.models.weights import WeightArray

_LARGEST = 448
_BLOCK_VALUES = 1 << 16  # rounded together, so that every pass over them is in the cache


def quantize(rows: WeightArray, inputs: range) -> BlockQuantized:
    """Takes whole rows even to keep only some `inputs`, so that every layout has the same codes."""
    codes = np.empty((len(rows), len(inputs)), np.uint8)
    scales = np.empty((len(rows), 1), np.float32)
    count = max(_BLOCK_VALUES // rows.shape[1], 1)
    for start in range(0, len(rows), count):
        block = slice(start, start + count)
        values = rows[block].astype(np.float32, order="C")
        scales[block] = np.maximum(np.abs(values).max(axis=1, keepdims=True) / _LARGEST, 2.0**-60)
        with np.errstate(invalid="ignore"):  # a row that is not finite keeps that in its scale
            bits = (values[:, inputs.start : inputs.stop] / scales[block]).view(np.uint32)
        # The low half matters only if it breaks a tie, so the high half's last bit stands for it.
        bits |= (bits & 0xFFFF) + 0xFFFF
        bits >>= 16
        np.take(_codes_by_high_half(), bits, out=codes[block], mode="clip")
    return BlockQuantized(FP8, codes[..., None], range(len(inputs)), (Factor(scales, len(inputs)),))


@cache
def _codes_by_high_half() -> NDArray[np.uint8]:
    """Looking a float32 up is quicker than ml_dtypes' conversion."""
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return values.astype(numpy_dtype("float8_e4m3fn")).view(np.uint8)
