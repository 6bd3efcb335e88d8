"""Looking tokens up in a table, of floats or packed."""

import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.packed_sums import matrix_arguments, widened_unit
from splitserve.backends.cuda.kernels.rows import known_token
from splitserve.backends.cuda.kernels.tiles import parts, tile_of
from splitserve.backends.cuda.packing import DeviceMatrix

_PACKED_ROWS = 32


@triton.jit(do_not_specialize=["count"])
def _embed(
    out: tl.tensor,
    table: tl.tensor,
    learned: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    sampled: tl.tensor,
    count: tl.tensor,
    SCALE: tl.constexpr,
    FIRST_TOKEN: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < count) & (column < WIDTH)
    token = known_token(tl.load(token_ids + row, mask=row < count, other=0), sampled)
    entry = (token - FIRST_TOKEN).to(tl.int64)
    mine = inside & (entry >= 0) & (entry < TOKENS)
    x = tl.load(table + entry * WIDTH + column, mask=mine, other=0.0).to(tl.float32) * SCALE
    if learned is not None:
        position = tl.load(positions + row, mask=row < count, other=0).to(tl.int64)
        x += tl.load(learned + position * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, x, mask=inside)


@triton.jit(do_not_specialize=["count"])
def _embed_packed(
    out: tl.tensor,
    order: tl.tensor,
    learned: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    sampled: tl.tensor,
    count: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    unit_groups: tl.tensor,
    outputs: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE: tl.constexpr,
    FIRST_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    row, index = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64), tl.program_id(1)
    entry = known_token(tl.load(token_ids + row, mask=row < count, other=0), sampled) - FIRST_TOKEN
    is_mine = (entry >= 0) & (entry < outputs)
    entry = tl.where(is_mine, entry, 0)
    at = (index.to(tl.int64) * outputs + entry[:, None]) * (UNIT // 4) + tl.arange(0, UNIT // 4)
    packed = tl.load(codes + at)
    for part in tl.static_range(8 // BITS):
        x = widened_unit(
            *(packed, index, entry, outputs, words, scales, unit_groups),
            *(GROUP_UNITS, BITS, part, FORMAT, False, INTERPRETED),
        )
        x = tl.where(is_mine[:, None], x * SCALE, 0.0)
        column = (index * (8 // BITS) + part) * UNIT + tl.arange(0, UNIT)[None, :]
        if order is not None:
            column = tl.load(order + column)
        inside = (row < count)[:, None] & (column >= 0) & (column < WIDTH)
        if learned is not None:
            position = tl.load(positions + row, mask=row < count, other=0).to(tl.int64)[:, None]
            x += tl.load(learned + position * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        tl.store(out + row[:, None] * WIDTH + column, x, mask=inside)


def embed(
    device: Device,
    out: Tensor,
    table: Tensor | DeviceMatrix,
    first_token: int,
    learned: Tensor | None,
    token_ids: Tensor,
    positions: Tensor,
    sampled: Tensor,
    scale: float = 1.0,
) -> None:
    """`table` begins at `first_token`. A token outside it gives zeros."""
    count, width = out.shape
    if isinstance(table, DeviceMatrix):
        device.launch(
            _embed_packed,
            (parts(count, _PACKED_ROWS), len(table.codes)),
            *(out, table.order, learned, token_ids, positions, sampled, count),
            **matrix_arguments(table),
            SCALE=scale,
            FIRST_TOKEN=first_token,
            WIDTH=width,
            ROWS=_PACKED_ROWS,
            INTERPRETED=device.interpreted,
        )
        return
    tile = tile_of(width, 2048)
    device.launch(
        _embed,
        (parts(count, tile.rows), parts(width, tile.columns)),
        *(out, table, learned, token_ids, positions, sampled, count),
        SCALE=scale,
        FIRST_TOKEN=first_token,
        TOKENS=len(table),
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
    )
