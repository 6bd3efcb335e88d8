"""FP8 arithmetic: rounding activations to E4M3, and the inner loop of their matmuls.

Each token has a scale for each unit of the weights, which is at most 128 inputs and lies within one
span of the weights' scales. It is a power of two, so scaling rounds nothing. The matrix units keep
fewer bits than float32 when they add FP8 products, so each unit's sums are added outside them.

A token's row is bytes: its codes, in the order of the weights', and from the row's end backwards,
its float32 scales.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.blocks import block_factors
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.backends.cuda.packing import DeviceMatrix

LEAST_RANGE = 2.0**-100  # of a unit, so that one of zeros has a scale too

_LEAST_RANGE = tl.constexpr(LEAST_RANGE)
_VALUES_AT_ONCE = 2048


def has_fp8(device: Device, dtype: torch.dtype) -> bool:
    """float32 asks for exact products, so it never does."""
    return device.capability >= 89 and dtype.itemsize == 2


@triton.jit
def _e4m3_codes(values: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # its own conversion rounds wrongly
        bits = (values * 2.0**-120).to(tl.int32, bitcast=True)
        codes = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 & 127 | bits >> 24 & 128
    else:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return codes.to(tl.uint8)


@triton.jit
def _scale_at(rows: tl.tensor, row_bytes: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return (rows + row_bytes).to(tl.pointer_type(tl.float32)) - 1 - unit


@triton.jit(do_not_specialize=["count"])
def _round_to_fp8(
    out: tl.tensor,
    x: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
    INTERPRETED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    each = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row, unit = (each // UNITS).to(tl.int64), each % UNITS
    column = unit[:, None] * UNIT + tl.arange(0, UNIT)[None, :]
    live = (row < count)[:, None]
    wait_for_last_kernel(OVERLAP)
    values = tl.load(x + row[:, None] * INPUTS + column, mask=live & (column < INPUTS), other=0.0)
    values = values.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values), 1), _LEAST_RANGE)
    # The largest comes to between 128 and 256, and E4M3 goes up to 448.
    scale = (largest.to(tl.int32, bitcast=True) & 0x7F800000) - (7 << 23)
    inverse = ((254 << 23) - scale).to(tl.float32, bitcast=True)
    codes = _e4m3_codes(values * inverse[:, None], INTERPRETED)
    codes = codes.reshape(TILE, UNIT // 16, 2, 4, 2).permute(0, 3, 1, 4, 2).reshape(TILE, UNIT)
    rows = out + row * ROW_BYTES
    tl.store(rows[:, None] + column, codes, mask=live)
    tl.store(_scale_at(rows, ROW_BYTES, unit), scale.to(tl.float32, bitcast=True), mask=row < count)


def to_fp8(device: Device, x: Tensor, matrix: DeviceMatrix) -> Tensor:
    """The rows that `fp8_sums` takes, from an `x` that is in the matrix's order already."""
    units, unit = matrix.codes.shape[-3], matrix.unit
    row_bytes, tile = parts(units * (unit + 4), 128) * 128, _VALUES_AT_ONCE // unit
    out = x.new_empty(len(x), row_bytes, dtype=torch.uint8)
    device.launch(
        _round_to_fp8,
        (parts(len(x) * units, tile),),
        *(out, x, len(x)),
        INPUTS=x.shape[1],
        UNITS=units,
        ROW_BYTES=row_bytes,
        UNIT=unit,
        TILE=tile,
        INTERPRETED=device.interpreted,
        OVERLAP=device.overlaps_kernels,
    )
    return out


@triton.jit
def _operand(codes: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        bits = codes.to(tl.int32)
        values = ((bits & 127) << 20 | bits >> 7 << 31).to(tl.float32, bitcast=True) * 2.0**120
    else:
        values = codes
    return values


@triton.jit
def fp8_sums(
    rows: tl.tensor,
    live: tl.tensor,
    row_bytes: tl.tensor,
    output: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    unit_groups: tl.tensor,
    outputs: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    UNIT: tl.constexpr,
    FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """As `packed_sums`, for rows from `to_fp8`. Neither operand is widened."""
    BY_ROW: tl.constexpr = FORMAT.scale.groups == 0 and FORMAT.subscale is None
    BYTES: tl.constexpr = tl.pointer_type(tl.uint8 if INTERPRETED else tl.float8e4nv)
    within = tl.arange(0, UNIT)
    # An output past the end is never stored, so it may read another's weights.
    weights = codes.to(BYTES) + tl.minimum(output, outputs - 1)[:, None] * UNIT + within[None, :]
    values = rows.to(BYTES)[:, None] + within[None, :]
    # A thread has a few rows of the sums and a quarter of their columns, and needs their scales.
    TOKENS_LEFT: tl.constexpr = rows.shape[0] > 64
    if TOKENS_LEFT:
        sums = tl.full([rows.shape[0], output.shape[0]], 0.0, tl.float32)
    else:
        sums = tl.full([output.shape[0], rows.shape[0]], 0.0, tl.float32)
    for index in tl.range(begin, end, num_stages=STAGES):
        w = _operand(tl.load(weights + tl.cast(index, tl.int64) * outputs * UNIT), INTERPRETED)
        x = _operand(tl.load(values + index * UNIT, mask=live[:, None], other=0.0), INTERPRETED)
        products = tl.dot(x, tl.trans(w)) if TOKENS_LEFT else tl.dot(w, tl.trans(x))
        if not BY_ROW:
            own = block_factors(
                *(index, output, outputs, words, unit_groups), *(GROUP_UNITS, 8, 0, FORMAT)
            )
            products *= tl.trans(own) if TOKENS_LEFT else own
        scale = tl.load(_scale_at(rows, row_bytes, index), mask=live, other=0.0)
        sums += products * (scale[:, None] if TOKENS_LEFT else scale[None, :])
    if TOKENS_LEFT:
        sums = tl.trans(sums)
    if BY_ROW:
        sums *= block_factors(0, output, outputs, words, None, 1, 8, 0, FORMAT)
    return sums
