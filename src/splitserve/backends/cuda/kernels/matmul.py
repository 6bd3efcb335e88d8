"""Matmuls with packed weights. `packed_sums.py` has their inner loop.

Few tokens give too few programs to fill a GPU, so the inputs are then split between several, and
a second kernel adds their sums in a fixed order.

A long prompt is bound by arithmetic, where cuBLAS is hard to match. There the matrix is widened
for the one matmul, and let go. With FP8 arithmetic it never is; `fp8.py` has that inner loop.
"""

from dataclasses import dataclass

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
from splitserve.backends.cuda.kernels.fp8 import fp8_sums, to_fp8
from splitserve.backends.cuda.kernels.packed_sums import (
    has_wgmma,
    matrix_arguments,
    packed_sums,
    takes_fours,
    widened_unit,
)
from splitserve.backends.cuda.kernels.tiles import parts, tile_of
from splitserve.backends.cuda.packing import DeviceMatrix

WIDENING_TOKENS = 1024  # from here on

_TOKEN_TILES = (16, 64, 128)
_MAX_SPLITS = 16
_FEWEST_SPLIT_SLICES = 2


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
    FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    # Neighbouring programs take the same weights, so that all but one find them in the cache.
    IN_FP8: tl.constexpr = x.dtype.element_ty == tl.uint8
    token_tile, output_tile = tl.program_id(0), tl.program_id(1)
    if IN_FP8:  # a long prompt's activations outgrow the cache too, so it goes 8 tiles at a time
        place = output_tile * tl.num_programs(0) + token_tile
        token_tile, output_tile = tl.swizzle2d(0, place, tl.num_programs(0), tl.num_programs(1), 8)
    token = token_tile * TOKENS + tl.arange(0, TOKENS)
    output = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    share = (slices - 1) // tl.num_programs(2) + 1
    begin = tl.program_id(2) * share
    wait_for_last_kernel(OVERLAP)
    rows, end = x + token.to(tl.int64) * inputs, tl.minimum(begin + share, slices)
    if IN_FP8:
        sums = fp8_sums(
            *(rows, token < count, inputs, output, begin, end, codes, words, unit_groups, outputs),
            *(GROUP_UNITS, UNIT, FORMAT, STAGES, INTERPRETED),
        )
    else:
        sums = packed_sums(
            *(rows, token < count, inputs, output, begin, end),
            *(codes, words, scales, unit_groups, outputs),
            *(GROUP_UNITS, BITS, UNIT, FORMAT, STAGES, FOURS, INTERPRETED),
        )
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
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = output[:, None].to(tl.int64)
    within = tl.arange(0, UNIT)[None, :]
    at = codes + (index.to(tl.int64) * outputs + row) * (UNIT // 4) + tl.arange(0, UNIT // 4)
    packed = tl.load(at, mask=row < outputs, other=0)
    for part in tl.static_range(8 // BITS):
        weights = widened_unit(
            *(packed, index, output, outputs, words, scales, unit_groups),
            *(GROUP_UNITS, BITS, part, FORMAT, False, INTERPRETED),
        )
        column = (index * (8 // BITS) + part) * UNIT + within
        inside = (row < outputs) & (column < inputs)
        tl.store(out + row * inputs + column, weights.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["count"])
def _reorder(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    places: tl.tensor,
    COPIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    wait_for_last_kernel(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    place = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    if experts is None:
        source = tl.load(order + place, mask=place < places, other=-1)
    else:
        expert = tl.load(experts + row, mask=row < count, other=-1)
        is_held = (expert >= 0) & (place < places)
        source = tl.load(order + expert * places + place, mask=is_held, other=-1)
    at = x + row // COPIES * inputs + source
    values = tl.load(at, mask=(row < count) & (source >= 0), other=0.0)
    tl.store(out + row * places + place, values, mask=(row < count) & (place < places))


def reordered(device: Device, x: Tensor, order: Tensor, experts: Tensor | None = None) -> Tensor:
    """With `experts`, a row for each of those, in the order that that expert has in `order`."""
    count, places = len(x) if experts is None else experts.numel(), order.shape[-1]
    out, tile = x.new_empty(count, places), tile_of(places, 1024)
    device.launch(
        _reorder,
        (parts(count, tile.rows), parts(places, tile.columns)),
        *(out, x, order, experts, count, x.shape[1], places),
        COPIES=count // len(x),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        OVERLAP=device.overlaps_kernels,
    )
    return out


@dataclass(frozen=True)
class MatmulTiling:
    tokens: int
    outputs: int
    warps: int
    stages: int
    programs_per_processor: int


def stages_for(matrix: DeviceMatrix, each: int) -> int:
    """Triton shares the stages between a load and the load that its address comes from."""
    return each if matrix.unit_groups is None else 2 * each - 1


def tiling_for(
    device: Device, matrix: DeviceMatrix, count: int, dtype: torch.dtype
) -> MatmulTiling:
    # A program's sums live in registers. Without `wgmma` its inputs do too, and float32 has no
    # matrix units at all.
    takes_wide_tiles = has_wgmma(device) or matrix.fp8_arithmetic
    tiles = _TOKEN_TILES[: 1 if dtype.itemsize == 4 else 3 if takes_wide_tiles else 2]
    tokens = next((tile for tile in tiles if count <= tile), tiles[-1])
    stages = stages_for(matrix, 4 if has_wgmma(device) or tokens < _TOKEN_TILES[-1] else 3)
    if tokens == _TOKEN_TILES[0]:  # each thread loads at least 16 bytes of codes
        outputs = max(64, 2048 // matrix.unit)
        if matrix.format and matrix.unit == 32 and dtype.itemsize == 2:
            outputs = 128  # or fetching scales would outweigh the work
        if dtype.itemsize == 4 and outputs == 128:  # with fewer warps it would spill
            return MatmulTiling(tokens, 256, 8, stages, 2)
        return MatmulTiling(tokens, outputs, 4, stages, 4)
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
        self._arguments = matrix_arguments(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) == 0:
            return x.new_empty(0, self._matrix.outputs)
        if self._matrix.order is not None:
            x = reordered(self._device, x, self._matrix.order)
        if self._matrix.fp8_arithmetic:
            return self._fused(to_fp8(self._device, x, self._matrix), x.dtype)
        if len(x) >= WIDENING_TOKENS:
            return functional.linear(x, self._widened(x), self._bias)
        return self._fused(x, x.dtype)

    def _fused(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        (count, inputs), (slices, outputs, _) = x.shape, self._matrix.codes.shape
        tiling = tiling_for(self._device, self._matrix, count, dtype)
        tiles = parts(count, tiling.tokens), parts(outputs, tiling.outputs)
        wanted = tiling.programs_per_processor * self._device.processors // (tiles[0] * tiles[1])
        splits = max(1, min(wanted, _MAX_SPLITS, slices // _FEWEST_SPLIT_SLICES))
        out = x.new_empty(count, outputs, dtype=dtype)
        sums = out if splits == 1 else x.new_empty(splits, count, outputs, dtype=torch.float32)
        self._device.launch(
            _multiply,
            (*tiles, splits),
            *(sums, x, self._bias if splits == 1 else None, count, inputs, slices),
            **self._arguments,
            STAGES=tiling.stages,
            TOKENS=tiling.tokens,
            OUTPUTS=tiling.outputs,
            FOURS=takes_fours(self._device, dtype),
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

    def _widened(self, x: Tensor) -> Tensor:
        slices, outputs, _ = self._matrix.codes.shape
        out = x.new_empty(outputs, x.shape[1])
        grid = slices, parts(outputs, 64)
        constants = {"OUTPUTS": 64, "INTERPRETED": self._device.interpreted}
        self._device.launch(_widen, grid, out, x.shape[1], **self._arguments, **constants)
        return out
