"""Matmuls with packed weights, laid out as `packing.py` says.

A program widens a unit of codes in its registers and multiplies it at once. The codes are the left
operand, which Hopper takes from registers, and which leaves the narrow side to a small batch.

The scale goes on a unit's sums, not on its weights. That rounds nothing, and is less work for a
small batch. It also makes Hopper finish each `wgmma` within its turn of the loop: if one is left
running, ptxas before 13.3 either serialises them all or overwrites the registers that it reads.

Few tokens give too few programs to fill a GPU, so the inputs are then split between several, and
a second kernel adds their sums in a fixed order.

A long prompt is bound by arithmetic, where cuBLAS is hard to match. There the matrix is widened
for the one matmul, and let go.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.tiles import parts, tile_of
from splitserve.backends.cuda.packing import ZERO_MASK, DeviceMatrix

WIDENING_TOKENS = 1024  # from here on

_ZERO_MASK = tl.constexpr(ZERO_MASK)
_TOKEN_TILES = (16, 64, 128)
_MAX_SPLITS = 16
_FEWEST_SPLIT_SLICES = 2


@triton.jit
def _scale_and_zero(
    unit: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    unit_groups: tl.tensor,
    GROUP_UNITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of one unit, as columns: float32 and int32."""
    group = unit // GROUP_UNITS if unit_groups is None else tl.load(unit_groups + unit)
    at = group * outputs + output
    word = tl.load(words + at, mask=output < outputs, other=0)
    if scales is None:
        scale = (word & ~_ZERO_MASK).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(scales + at, mask=output < outputs, other=0.0)
    return scale[:, None], (word & _ZERO_MASK)[:, None]


@triton.jit
def _halves(
    pairs: tl.tensor, MASK: tl.constexpr, EXPONENT: tl.constexpr, INTERPRETED: tl.constexpr
) -> tl.tensor:
    """`half & MASK | EXPONENT` for both halves of each int32, along a new last axis."""
    if INTERPRETED:
        return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)) & MASK | EXPONENT
    # one instruction, where the compiler would take four
    low, high = tl.inline_asm_elementwise(
        "{ .reg .b32 both; lop3.b32 both, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, both; }",
        "=h,=h,r,r,r",
        [pairs, tl.full([], MASK * 0x10001, tl.int32), tl.full([], EXPONENT * 0x10001, tl.int32)],
        (tl.int16, tl.int16),
        is_pure=True,
        pack=1,
    )
    return tl.join(low, high)


@triton.jit
def _centered(
    packed: tl.tensor,
    zero: tl.tensor,
    BITS: tl.constexpr,
    PART: tl.constexpr,
    DTYPE: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """`[outputs, unit]`: that `PART` of each byte of the int32s `packed`, less `zero`.

    Every `DTYPE` holds the result exactly. Under the right exponent an integer reads as a power of
    two plus itself, which is much quicker than a conversion.
    """
    MASK: tl.constexpr = (1 << BITS) - 1
    pairs = tl.join(packed >> (PART * BITS), packed >> (PART * BITS + 8))
    if tl.float32 == DTYPE or (tl.bfloat16 == DTYPE and BITS == 8):
        codes = tl.join(pairs, pairs >> 16) & MASK | 0x4B000000
        offset = (zero | 0x4B000000).to(tl.float32, bitcast=True)
    else:
        EXPONENT: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
        codes = _halves(pairs, MASK, EXPONENT, INTERPRETED)
        offset = (zero | EXPONENT).to(tl.int16).to(DTYPE, bitcast=True)
    # Neither order moves anything on the GPU that it is for: each code stays in its thread.
    codes = codes.reshape(packed.shape[0], 4, packed.shape[1] // 4, 2, 2)
    codes = codes.permute(0, 2, 1, 3, 4) if FOURS else codes.permute(0, 2, 3, 1, 4)
    codes = codes.reshape(packed.shape[0], packed.shape[1] * 4).to(offset.dtype, bitcast=True)
    if INTERPRETED:  # it would do bfloat16's arithmetic on the bit patterns
        return codes.to(tl.float32) - offset.to(tl.float32)
    return (codes - offset).to(DTYPE)


@triton.jit(do_not_specialize=["count"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    slices: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    unit_groups: tl.tensor,
    outputs: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    PARTS: tl.constexpr = 8 // BITS
    ONE_GROUP: tl.constexpr = unit_groups is None and GROUP_UNITS % PARTS == 0  # in each slice
    # Neighbouring programs take the same weights, so that all but one find them in the cache.
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    share = (slices - 1) // tl.num_programs(2) + 1
    begin = tl.program_id(2) * share
    within = tl.arange(0, UNIT)
    tile = codes + output[:, None] * (UNIT // 4) + tl.arange(0, UNIT // 4)[None, :]
    rows = x + token[None, :].to(tl.int64) * inputs
    sums = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
    wait_for_last_kernel(OVERLAP)
    for index in range(begin, tl.minimum(begin + share, slices)):
        at = tile + tl.cast(index, tl.int64) * outputs * (UNIT // 4)
        packed = tl.load(at, mask=(output < outputs)[:, None], other=0)
        for part in tl.static_range(PARTS):
            unit = index * PARTS + part
            column = (unit * UNIT + within)[:, None]
            inside = (token < count)[None, :] & (column < inputs)
            values = tl.load(rows + column, mask=inside, other=0.0)
            if FOURS:  # the inputs in the order that the codes will have
                values = values.reshape(UNIT // 16, 2, 4, 2, TOKENS).permute(0, 2, 1, 3, 4)
                values = values.reshape(UNIT, TOKENS)
            if part == 0 or not ONE_GROUP:
                scale, zero = _scale_and_zero(
                    unit, output, outputs, words, scales, unit_groups, GROUP_UNITS
                )
                unscaled = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
            weights = _centered(packed, zero, BITS, part, values.dtype, FOURS, INTERPRETED)
            unscaled = tl.dot(weights, values.to(weights.dtype), unscaled, input_precision="ieee")
            if part == PARTS - 1 or not ONE_GROUP:
                sums += unscaled * scale
    if bias is not None:
        sums += tl.load(bias + output, mask=output < outputs, other=0.0).to(tl.float32)[:, None]
    to = out + (tl.program_id(2) * count + token[None, :]).to(tl.int64) * outputs + output[:, None]
    inside = (token < count)[None, :] & (output < outputs)[:, None]
    tl.store(to, sums.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["count", "splits"])
def _add_splits(
    out: tl.tensor,
    partial: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    outputs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    wait_for_last_kernel(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < count) & (column < outputs)
    sums = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for split in range(splits):
        sums += tl.load(partial + (split * count + row) * outputs + column, mask=inside, other=0.0)
    if bias is not None:
        sums += tl.load(bias + column, mask=column < outputs, other=0.0).to(tl.float32)
    tl.store(out + row * outputs + column, sums.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _widen(
    out: tl.tensor,
    inputs: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    unit_groups: tl.tensor,
    outputs: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = output[:, None].to(tl.int64)
    within = tl.arange(0, UNIT)[None, :]
    at = codes + (index.to(tl.int64) * outputs + row) * (UNIT // 4) + tl.arange(0, UNIT // 4)
    packed = tl.load(at, mask=row < outputs, other=0)
    for part in tl.static_range(8 // BITS):
        unit = index * (8 // BITS) + part
        scale, zero = _scale_and_zero(
            unit, output, outputs, words, scales, unit_groups, GROUP_UNITS
        )
        weights = _centered(packed, zero, BITS, part, tl.float32, False, False) * scale
        column = unit * UNIT + within
        inside = (row < outputs) & (column < inputs)
        tl.store(out + row * inputs + column, weights.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["count"])
def _reorder(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    places: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    wait_for_last_kernel(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    place = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    source = tl.load(order + place, mask=place < places, other=-1)
    values = tl.load(x + row * inputs + source, mask=(row < count) & (source >= 0), other=0.0)
    tl.store(out + row * places + place, values, mask=(row < count) & (place < places))


@dataclass(frozen=True)
class MatmulTiling:
    tokens: int
    outputs: int
    warps: int
    stages: int
    programs_per_processor: int


def _has_wgmma(device: Device) -> bool:
    """Or its successor. Only those GPUs have so much shared memory."""
    return device.shared_bytes > 200 << 10


def tiling_for(
    device: Device, matrix: DeviceMatrix, count: int, dtype: torch.dtype
) -> MatmulTiling:
    # A program's sums live in registers. Without `wgmma` its inputs do too, and float32 has no
    # matrix units at all.
    tiles = _TOKEN_TILES[: 1 if dtype.itemsize == 4 else 3 if _has_wgmma(device) else 2]
    tokens = next((tile for tile in tiles if count <= tile), tiles[-1])
    # Triton shares the stages between a load and the load that its address comes from.
    stages = 4 if matrix.unit_groups is None else 7
    if tokens == _TOKEN_TILES[0]:  # each thread loads at least 16 bytes of codes
        return MatmulTiling(tokens, max(64, 2048 // matrix.unit), 4, stages, 4)
    if tokens < _TOKEN_TILES[-1]:
        return MatmulTiling(tokens, 64, 4, stages, 2)
    return MatmulTiling(tokens, 128, 8, stages, 1)


def warm_up_counts(most: int) -> list[int]:
    """Matmuls of these many tokens launch every kernel that one of up to `most` can."""
    edges = (1, *(tile + 1 for tile in _TOKEN_TILES[:-1]), WIDENING_TOKENS - 1, WIDENING_TOKENS)
    return sorted({min(count, most) for count in edges})


class PackedMatmul:
    """`x -> x @ matrix.T + bias`, for a contiguous `x`."""

    def __init__(self, device: Device, matrix: DeviceMatrix, bias: Tensor | None) -> None:
        self._device, self._matrix, self._bias = device, matrix, bias
        self.inputs = matrix.inputs
        self._arguments: dict[str, Any] = {
            "codes": matrix.codes.view(torch.int32),
            "words": matrix.words,
            "scales": matrix.scales,
            "unit_groups": matrix.unit_groups,
            "outputs": matrix.outputs,
            "GROUP_UNITS": matrix.group_units,
            "BITS": matrix.bits,
            "UNIT": matrix.unit,
        }

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) == 0:
            return x.new_empty(0, self._matrix.outputs)
        if self._matrix.order is not None:
            x = self._reordered(x, self._matrix.order)
        if len(x) >= WIDENING_TOKENS:
            return functional.linear(x, self._widened(x), self._bias)
        return self._fused(x)

    def _fused(self, x: Tensor) -> Tensor:
        (count, inputs), (slices, outputs, _) = x.shape, self._matrix.codes.shape
        tiling = tiling_for(self._device, self._matrix, count, x.dtype)
        tiles = parts(count, tiling.tokens), parts(outputs, tiling.outputs)
        wanted = tiling.programs_per_processor * self._device.processors // (tiles[0] * tiles[1])
        splits = max(1, min(wanted, _MAX_SPLITS, slices // _FEWEST_SPLIT_SLICES))
        out = x.new_empty(count, outputs)
        sums = out if splits == 1 else x.new_empty(splits, count, outputs, dtype=torch.float32)
        self._device.launch(
            _multiply,
            (*tiles, splits),
            *(sums, x, self._bias if splits == 1 else None, count, inputs, slices),
            **self._arguments,
            TOKENS=tiling.tokens,
            OUTPUTS=tiling.outputs,
            # Before Hopper, Triton gives a thread four neighbouring inputs, and not two pairs.
            FOURS=x.dtype.itemsize == 2 and not _has_wgmma(self._device),
            INTERPRETED=self._device.interpreted,
            OVERLAP=self._device.overlaps_kernels,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            tile = tile_of(outputs, 512)
            self._device.launch(
                _add_splits,
                (parts(count, tile.rows), parts(outputs, tile.columns)),
                *(out, sums, self._bias, count, splits, outputs),
                ROWS=tile.rows,
                COLUMNS=tile.columns,
                OVERLAP=self._device.overlaps_kernels,
            )
        return out

    def _reordered(self, x: Tensor, order: Tensor) -> Tensor:
        out, tile = x.new_empty(len(x), len(order)), tile_of(len(order), 1024)
        self._device.launch(
            _reorder,
            (parts(len(x), tile.rows), parts(len(order), tile.columns)),
            *(out, x, order, *x.shape, len(order)),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            OVERLAP=self._device.overlaps_kernels,
        )
        return out

    def _widened(self, x: Tensor) -> Tensor:
        slices, outputs, _ = self._matrix.codes.shape
        out = x.new_empty(outputs, x.shape[1])
        grid = slices, parts(outputs, 64)
        self._device.launch(_widen, grid, out, x.shape[1], **self._arguments, OUTPUTS=64)
        return out
