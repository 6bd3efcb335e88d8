"""Kernels that write KV pages: a step's new keys and values, and copies of whole pages.

A page is `[key or value][slot][head_dim]`. `kv_codes.py` describes a quantised one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels import kv_codes
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.tiles import parts, tile_of
from splitserve.backends.fusion import AcrossHeads
from splitserve.protocol.kv_pool import PoolShape


@triton.jit(do_not_specialize=["count"])
def _mean_squares(
    out: tl.tensor,
    qkv: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    END: tl.constexpr,
    QUERY_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    wait_for_last_kernel(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    x = tl.load(qkv + row * STRIDE + column, mask=(row < count) & (column < END), other=0.0)
    squares = x.to(tl.float32) * x.to(tl.float32)
    queries = tl.sum(tl.where(column < QUERIES, squares, 0.0), 1, keep_dims=True)
    keys = tl.sum(tl.where(column >= FIRST_KEY, squares, 0.0), 1, keep_dims=True)
    tl.store(out + 2 * row, queries / QUERY_WIDTH, mask=row < count)
    tl.store(out + 2 * row + 1, keys / KEY_WIDTH, mask=row < count)


def mean_squares(
    device: Device, qkv: Tensor, queries: int, keys: int, across: AcrossHeads
) -> Tensor:
    """This rank's part of each token's mean square of all its queries, and of all its keys."""
    (count, width), end = qkv.shape, queries + keys
    out, tile = qkv.new_empty(count, 2, dtype=torch.float32), tile_of(end, 4096, whole_rows=True)
    device.launch(
        _mean_squares,
        (parts(count, tile.rows),),
        *(out, qkv, count),
        STRIDE=width,
        QUERIES=queries,
        FIRST_KEY=queries + across.repeated_keys,
        END=end,
        QUERY_WIDTH=across.query_width,
        KEY_WIDTH=across.key_width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        OVERLAP=device.overlaps_kernels,
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["count", "blocks_stride"])
def _rotate_and_store(
    qkv: tl.tensor,
    kv: tl.tensor,
    cos_sin: tl.tensor,
    norms: tl.tensor,
    means: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    blocks_stride: tl.tensor,
    count: tl.tensor,
    EPSILON: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES: tl.constexpr,
    HADAMARD_STAGES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TABLE_HEADS: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    HALF: tl.constexpr = (HEAD_DIM + 1) // 2
    # A row here is one head of one token: the queries, then the keys, then the values.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token = row // (HEADS + 2 * KV_HEADS)
    head = row % (HEADS + 2 * KV_HEADS)
    column = tl.arange(0, COLUMNS)[None, :]
    is_value = head >= HEADS + KV_HEADS
    kv_head = tl.maximum(head - HEADS - tl.where(is_value, KV_HEADS, 0), 0)
    blocks += kv_head // TABLE_HEADS * blocks_stride
    block = tl.load(blocks + token, mask=token < count, other=-1)
    position = tl.load(positions + token, mask=token < count, other=0)
    has_low = (block >= 0) & (column < HALF)
    has_high = (block >= 0) & (column < HEAD_DIM - HALF)
    source = head - tl.where(is_value, KEYS_AS_VALUES * KV_HEADS, 0)
    at = qkv + (token.to(tl.int64) * STRIDE + source * HEAD_DIM) + column
    wait_for_last_kernel(OVERLAP)
    x = tl.load(at, mask=has_low, other=0.0).to(tl.float32)
    y = tl.load(at + HALF, mask=has_high, other=0.0).to(tl.float32)
    if norms is not None:
        is_key = (head >= HEADS).to(tl.int32)
        if means is None:
            mean = tl.sum(x * x + y * y, 1)[:, None] / HEAD_DIM
            weight = norms + is_key * HEAD_DIM + column
        else:
            mean = tl.load(means + 2 * token + is_key, mask=block >= 0, other=1.0)
            weight = norms + head * HEAD_DIM + column
        factor = tl.rsqrt(mean + EPSILON)
        if not VALUE_NORM:
            factor = tl.where(is_value, 1.0, factor)
        x *= factor * tl.load(weight, mask=has_low & ~is_value, other=1.0)
        y *= factor * tl.load(weight + HALF, mask=has_high & ~is_value, other=1.0)
    if cos_sin is not None:
        angle = cos_sin + position.to(tl.int64) * (2 * ANGLES) + column
        turns = has_low & ~is_value & (column < ANGLES)
        cos = tl.load(angle, mask=turns, other=1.0)
        sin = tl.load(angle + ANGLES, mask=turns, other=0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    if HADAMARD_STAGES is not None:
        mixed_x, mixed_y = kv_codes.hadamard(x, y, HADAMARD_STAGES)
        gain = tl.where(head < HEADS, 1 / (2 << HADAMARD_STAGES), 1.0)
        x, y = tl.where(is_value, x, mixed_x * gain), tl.where(is_value, y, mixed_y * gain)
    low = x.to(qkv.dtype.element_ty)
    high = y.to(qkv.dtype.element_ty)
    if (cos_sin is not None or norms is not None) or HADAMARD_STAGES is not None:
        tl.store(at, low, mask=has_low & (head < HEADS))
        tl.store(at + HALF, high, mask=has_high & (head < HEADS))
    page = kv + (block.to(tl.int64) * BLOCK_STRIDE + kv_head % TABLE_HEADS * PAGE_STRIDE)
    part, slot = is_value.to(tl.int32), position % BLOCK_SIZE
    if SCALES:
        CODE: tl.constexpr = kv.dtype.element_ty
        scale = kv_codes.scale_of(x, y, CODE)
        scales = kv_codes.scales_at(page, slot, SCALES, tl.int16)
        kv_codes.store_scale(scales + part, scale, (block >= 0) & (head >= HEADS))
        low, high = kv_codes.to_codes(x, scale, CODE), kv_codes.to_codes(y, scale, CODE)
    to = page + (part * BLOCK_SIZE + slot) * HEAD_DIM + column
    tl.store(to, low, mask=has_low & (head >= HEADS))
    tl.store(to + HALF, high, mask=has_high & (head >= HEADS))


class Heads(NamedTuple):
    """How a row of projections begins: with the queries, the keys, and any values."""

    queries: int
    keys: int  # 0 in a layer that reads another's pages
    keys_as_values: bool = False
    value_norm: bool = False


def rotate_and_store(
    device: Device,
    qkv: Tensor,
    kv: Tensor,
    cos_sin: Tensor | None,
    positions: Tensor,
    blocks: Tensor,
    norms: Tensor | None = None,
    norm_eps: float = 0.0,
    means: Tensor | None = None,
    heads: Heads | None = None,
) -> None:
    """Rotate the queries in place, and put the rotated keys and the values into one layer's `kv`.

    `kv` is `[blocks, heads, 2, block_size, head_dim]`, and `cos_sin` holds each position's cosines
    and then its sines, for as many pairs as turn. `blocks` has each token's block, or `NULL_BLOCK`
    for padding; with more keys than `kv` has heads, it has a row for each block table.
    `norms` has float32 weights for an RMS norm of each head: the queries', and then the keys'.
    With `means`, from `mean_squares`, the norm is across heads, and each has weights of its own.
    For int8 pages, queries and keys also take a Hadamard transform.
    With no `heads`, a row is nothing but queries and the keys and values of one table.
    """
    _, table_heads, _, block_size, head_dim = kv.shape
    heads = heads or Heads(qkv.shape[1] // head_dim - 2 * table_heads, table_heads)
    all_heads = heads.queries + 2 * heads.keys
    half, is_mixed = parts(head_dim, 2), kv.dtype == torch.int8 and head_dim % 2 == 0
    tile = tile_of(half, 1024, whole_rows=True)
    device.launch(
        _rotate_and_store,
        (parts(len(qkv) * all_heads, tile.rows),),
        *(qkv, kv, cos_sin, norms, means, positions, blocks, blocks.stride(0), len(qkv)),
        EPSILON=norm_eps,
        STRIDE=qkv.stride(0),
        BLOCK_STRIDE=kv.stride(0),
        PAGE_STRIDE=kv.stride(1),
        SCALES=kv_codes.scales_offset(kv),
        HADAMARD_STAGES=(half & -half).bit_length() - 1 if is_mixed else None,
        BLOCK_SIZE=block_size,
        HEADS=heads.queries,
        KV_HEADS=heads.keys,
        TABLE_HEADS=table_heads,
        KEYS_AS_VALUES=int(heads.keys_as_values),
        VALUE_NORM=heads.value_norm,
        HEAD_DIM=head_dim,
        ANGLES=0 if cos_sin is None else cos_sin.shape[1] // 2,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        OVERLAP=device.overlaps_kernels,
    )


@dataclass(frozen=True)
class PoolPages:
    """One end of a copy. An address serves, since a peer's pool is no tensor of ours."""

    address: int
    pool: PoolShape
    blocks: Tensor  # int32, on the device
    first_layer: int = 0
    first_head: int = 0


@triton.jit(
    do_not_specialize=[
        *("source_first", "source_layers", "source_heads"),
        *("target_first", "target_layers", "target_heads"),
        *("pages", "layers", "heads"),
    ]
)
def _copy_pages(
    source: tl.int64,
    source_blocks: tl.tensor,
    source_first: tl.tensor,
    source_layers: tl.tensor,
    source_heads: tl.tensor,
    target: tl.int64,
    target_blocks: tl.tensor,
    target_first: tl.tensor,
    target_layers: tl.tensor,
    target_heads: tl.tensor,
    pages: tl.tensor,
    layers: tl.tensor,
    heads: tl.tensor,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    source_words = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16)
    target_words = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16)
    for first in range(tl.program_id(0) * ROWS, pages, tl.num_programs(0) * ROWS):
        page = (first + tl.arange(0, ROWS))[:, None]
        index = page // (layers * heads)
        layer = page // heads % layers
        head = page % heads
        block = tl.load(source_blocks + index, mask=page < pages, other=0).to(tl.int64)
        there = (block * source_layers + layer) * source_heads + head + source_first
        block = tl.load(target_blocks + index, mask=page < pages, other=0).to(tl.int64)
        here = (block * target_layers + layer) * target_heads + head + target_first
        for start in range(0, WORDS, COLUMNS):
            column = (start + tl.arange(0, COLUMNS))[None, :]
            inside = (page < pages) & (column < WORDS)
            words = tl.load(source_words + there * WORDS + column, mask=inside)
            tl.store(target_words + here * WORDS + column, words, mask=inside)


def copy_pages(
    device: Device, source: PoolPages, target: PoolPages, shape: PoolShape, *, bus: bool
) -> None:
    """Pack, unpack, swap and transfer are all this: copy `shape` pages from one pool to another.

    `bus` says that one of them is in host memory. A few programs fill the bus, and the rest of the
    GPU is left to the step that is running.
    """

    def described(end: PoolPages) -> tuple[int, Tensor, int, int, int]:
        assert end.address % 16 == 0
        first = end.first_layer * end.pool.heads + end.first_head
        return end.address, end.blocks, first, end.pool.layers, end.pool.heads

    pages, words = shape.blocks * shape.layers * shape.heads, shape.page_bytes // 4
    tile = tile_of(words, 8192)
    programs = parts(device.processors, 8) if bus else 4 * device.processors
    device.launch(
        _copy_pages,
        (max(1, min(programs, parts(pages, tile.rows))),),
        *(*described(source), *described(target), pages, shape.layers, shape.heads),
        WORDS=words,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        num_warps=8,
    )
