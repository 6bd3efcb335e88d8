"""Writing and reading the codes of quantised KV pages.

Such a page is in the order of an exact one, with a byte for each value: int8, or E4M3 held as
uint8. Then each slot has a 32-bit word, with its first bfloat16 scale in the low half.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.reference.pages import SMALLEST_SCALE
from splitserve.models.cache_groups import SCALE_BYTES

CODE_TYPES = {"int8": torch.int8, "fp8": torch.uint8}
_SMALLEST_SCALE, _SCALE_BYTES = tl.constexpr(SMALLEST_SCALE), tl.constexpr(SCALE_BYTES)


def scales_offset(kv: Tensor) -> int:
    """From a page's start, for `[blocks, heads, *page]`. 0 if it is exact."""
    size = math.prod(kv.shape[2:])
    return size + -size % SCALE_BYTES if kv.itemsize == 1 else 0


@triton.jit
def scales_at(
    page: tl.tensor, slot: tl.tensor, SCALES: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    return (page + (SCALES + slot * _SCALE_BYTES)).to(tl.pointer_type(TYPE))


@triton.jit
def hadamard(x: tl.tensor, y: tl.tensor, STAGES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of heads in two halves, as in `reference/pages.py`. Scores grow by `2 << STAGES`."""
    return _mix_runs(x + y, STAGES), _mix_runs(x - y, STAGES)


@triton.jit
def _mix_runs(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    is_low = tl.arange(0, 2)[None, :, None] == 0
    for stage in tl.static_range(STAGES):
        pairs = tl.reshape(x, [x.numel // (2 << stage), 2, 1 << stage])
        sums = tl.sum(pairs, 1, keep_dims=True)
        differences = tl.sum(tl.where(is_low, pairs, -pairs), 1, keep_dims=True)
        x = tl.reshape(tl.where(is_low, sums, differences), x.shape)
    return x


@triton.jit
def scale_of(x: tl.tensor, y: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """For the last axis of both, as a float32 that bfloat16 holds."""
    # Compared as integers, so that a NaN wins, and reaches the logits through its scale.
    bits = tl.maximum(_magnitude_bits(x), _magnitude_bits(y))
    largest = tl.max(bits, len(x.shape) - 1, keep_dims=True).to(tl.float32, bitcast=True)
    bits = _magnitude_bits(largest / (127.0 if tl.int8 == CODE else 448.0))
    bits = tl.minimum(bits, 0x7FC00000)
    scale = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def store_scale(to: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    tl.store(to, (scale.to(tl.int32, bitcast=True) >> 16).to(tl.int16), mask=mask)


@triton.jit
def to_codes(x: tl.tensor, scale: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Adding a large number rounds to its last place. Not every GPU converts to E4M3."""
    level = x / scale
    if tl.int8 == CODE:
        codes = (level + 12582912.0).to(tl.int32, bitcast=True)
    else:
        size = tl.abs(level)
        power = (_magnitude_bits(size) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 2.0**-6) * 2.0**20
        half = (((size + large) - large) * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True)
        codes = half.to(tl.int32) >> 7 | tl.where(level < 0, 0x80, 0)
    return codes.to(CODE)


@triton.jit
def from_codes(codes: tl.tensor, TYPE: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Exactly, in any float type. Exact pages pass through it too."""
    if codes.dtype != tl.uint8:
        values = codes
    elif HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True)
    else:
        bits = codes.to(tl.uint16)
        values = ((bits + (bits & 0x80)) << 7).to(tl.float16, bitcast=True) * 256.0
    return values.to(TYPE)
