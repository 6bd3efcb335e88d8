"""Matmuls with packed weights, laid out as `packing.py` says.

A program widens a unit of weights in its registers and multiplies it at once. The weights are the
left operand, which Hopper takes from registers, and which leaves the narrow side to a small batch.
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
from splitserve.backends.cuda.kernels.tiles import parts, tile_of
from splitserve.backends.cuda.packing import ZERO_MASK, DeviceMatrix

WIDENING_TOKENS = 1024  # from here on

_ZERO_MASK = tl.constexpr(ZERO_MASK)
_TOKEN_TILES = (16, 64, 128)
_MAX_SPLITS = 16
_FEWEST_SPLIT_SLICES = 2


@triton.jit
def _unit_weights(
    packed: tl.tensor,
    unit: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    unit_groups: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    BITS: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    """Float32 `[outputs, unit]`, from that `PART` of each of the bytes `packed`."""
    group = unit // GROUP_UNITS if unit_groups is None else tl.load(unit_groups + unit)
    at = group * outputs + output
    word = tl.load(words + at, mask=output < outputs, other=0)
    if scales is None:
        scale = (word & ~_ZERO_MASK).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(scales + at, mask=output < outputs, other=0.0)
    # Under this exponent an integer reads as 2**23 plus itself. A conversion is much slower.
    code = packed.to(tl.int32) >> (PART * BITS) & ((1 << BITS) - 1) | 0x4B000000
    zero = (word & _ZERO_MASK | 0x4B000000).to(tl.float32, bitcast=True)
    return (code.to(tl.float32, bitcast=True) - zero[:, None]) * scale[:, None]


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
    WIDEN: tl.constexpr,
) -> None:
    # Neighbouring programs take the same weights, so that all but one find them in the cache.
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    share = (slices - 1) // tl.num_programs(2) + 1
    begin = tl.program_id(2) * share
    within = tl.arange(0, UNIT)
    tile = codes + output[:, None] * UNIT + within[None, :]
    rows = x + token[None, :].to(tl.int64) * inputs
    sums = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
    for index in range(begin, tl.minimum(begin + share, slices)):
        at = tile + tl.cast(index, tl.int64) * outputs * UNIT
        packed = tl.load(at, mask=(output < outputs)[:, None], other=0)
        for part in tl.static_range(8 // BITS):
            unit = index * (8 // BITS) + part
            column = (unit * UNIT + within)[:, None]
            inside = (token < count)[None, :] & (column < inputs)
            values = tl.load(rows + column, mask=inside, other=0.0)
            if WIDEN:
                values = values.to(tl.float32)
            weights = _unit_weights(
                packed, unit, output, outputs, words, scales, unit_groups, GROUP_UNITS, BITS, part
            )
            sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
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
) -> None:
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
    at = codes + (index.to(tl.int64) * outputs + row) * UNIT + within
    packed = tl.load(at, mask=row < outputs, other=0)
    for part in tl.static_range(8 // BITS):
        unit = index * (8 // BITS) + part
        weights = _unit_weights(
            packed, unit, output, outputs, words, scales, unit_groups, GROUP_UNITS, BITS, part
        )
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
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    place = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    source = tl.load(order + place, mask=place < places, other=-1)
    values = tl.load(x + row * inputs + source, mask=(row < count) & (source >= 0), other=0.0)
    tl.store(out + row * places + place, values, mask=(row < count) & (place < places))


@dataclass(frozen=True)
class _MatmulTiling:
    tokens: int
    outputs: int
    warps: int
    stages: int
    programs_per_processor: int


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
            "codes": matrix.codes,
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
        tiling = self._tiling(count, x.dtype)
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
            # The interpreter would multiply bfloat16's bit patterns as integers.
            WIDEN=self._device.interpreted and x.dtype == torch.bfloat16,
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
            )
        return out

    def _tiling(self, count: int, dtype: torch.dtype) -> _MatmulTiling:
        # A program's sums live in registers. float32 has no matrix units, and needs more of them.
        tiles = _TOKEN_TILES if dtype.itemsize == 2 else _TOKEN_TILES[:1]
        tokens = next((tile for tile in tiles if count <= tile), tiles[-1])
        if tokens < _TOKEN_TILES[-1]:
            return _MatmulTiling(tokens, 64, 4, 4, 4 if tokens == _TOKEN_TILES[0] else 2)
        return _MatmulTiling(tokens, 128, 8, 3 if self._device.shared_bytes > 1 << 17 else 2, 1)

    def _reordered(self, x: Tensor, order: Tensor) -> Tensor:
        out, tile = x.new_empty(len(x), len(order)), tile_of(len(order), 1024)
        self._device.launch(
            _reorder,
            (parts(len(x), tile.rows), parts(len(order), tile.columns)),
            *(out, x, order, *x.shape, len(order)),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
        )
        return out

    def _widened(self, x: Tensor) -> Tensor:
        slices, outputs, _ = self._matrix.codes.shape
        out = x.new_empty(outputs, x.shape[1])
        grid = slices, parts(outputs, 64)
        self._device.launch(_widen, grid, out, x.shape[1], **self._arguments, OUTPUTS=64)
        return out
