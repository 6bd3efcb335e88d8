"""Matmuls with packed weights. `packed_sums.py` has their inner loop.

Few tokens give too few programs to fill a GPU, so the inputs are then split between several, and
a second kernel adds their sums in a fixed order.

A long prompt is bound by arithmetic, where cuBLAS is hard to match. There the matrix is widened
for the one matmul, and let go.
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
from splitserve.backends.cuda.kernels.packed_sums import (
    centered,
    has_wgmma,
    matrix_arguments,
    packed_sums,
    scale_and_zero,
    takes_fours,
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
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    # Neighbouring programs take the same weights, so that all but one find them in the cache.
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    share = (slices - 1) // tl.num_programs(2) + 1
    begin = tl.program_id(2) * share
    wait_for_last_kernel(OVERLAP)
    sums = packed_sums(
        *(x + token.to(tl.int64) * inputs, token < count, inputs, output),
        *(begin, tl.minimum(begin + share, slices), codes, words, scales, unit_groups, outputs),
        *(GROUP_UNITS, BITS, UNIT, FOURS, INTERPRETED),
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
        scale, zero = scale_and_zero(unit, output, outputs, words, scales, unit_groups, GROUP_UNITS)
        weights = centered(packed, zero, BITS, part, tl.float32, False, False) * scale
        column = unit * UNIT + within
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


def tiling_for(
    device: Device, matrix: DeviceMatrix, count: int, dtype: torch.dtype
) -> MatmulTiling:
    # A program's sums live in registers. Without `wgmma` its inputs do too, and float32 has no
    # matrix units at all.
    tiles = _TOKEN_TILES[: 1 if dtype.itemsize == 4 else 3 if has_wgmma(device) else 2]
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
        self._arguments = matrix_arguments(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) == 0:
            return x.new_empty(0, self._matrix.outputs)
        if self._matrix.order is not None:
            x = reordered(self._device, x, self._matrix.order)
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
            FOURS=takes_fours(self._device, x.dtype),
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
        self._device.launch(_widen, grid, out, x.shape[1], **self._arguments, OUTPUTS=64)
        return out
