"""Paged attention, with the softmax computed online.

A program takes one KV head of a work item; see `work_list.py`. Its rows are the item's tokens times
the query heads that share the KV head, so each key is read once for all of them. Decoding has a
small tile and is bound by bytes, and prefill has a large one and is bound by arithmetic.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from packaging.version import Version
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.sinks import add_sink
from splitserve.backends.cuda.kernels.tiles import parts, power_of_two
from splitserve.backends.cuda.work_list import (
    ITEM_FIELDS,
    MERGE_FIELDS,
    Split,
    WorkLists,
    WorkPlanner,
)
from splitserve.models.ops import AttentionParams

_ITEM_FIELDS, _MERGE_FIELDS = tl.constexpr(ITEM_FIELDS), tl.constexpr(MERGE_FIELDS)
_SMALLEST_DOT = 16
# Gluon changes between Triton's releases, so it is used only with those that it was checked on.
_HAS_KNOWN_GLUON = Version(triton.__version__).release[:2] <= (3, 9)


@triton.jit
def _attend_to_keys(
    q: tl.tensor,
    positions: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    table: tl.tensor,
    page: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For rows at `positions`, from `start` to `stop`: the best score, the weights' sum, and the
    weighted sum of the values from `begin` to `end`. Only a span's last tile may be partial."""
    column = tl.arange(0, q.shape[1])[None, :]
    best = tl.full([q.shape[0]], -1e30, tl.float32)  # finite, for rows that have seen no key yet
    total = tl.full([q.shape[0]], 0.0, tl.float32)
    mixed = tl.full(q.shape, 0.0, tl.float32)
    within = tl.arange(0, KEYS)
    # Read a tile early by hand. Triton would spend half of its pipeline's stages on the table.
    block = tl.load(table + (begin + within) // BLOCK_SIZE, mask=begin + within < end, other=0)
    for first in range(begin, end, KEYS):
        key = first + within
        slot = (key.to(tl.uint32) % BLOCK_SIZE * HEAD_DIM).to(tl.int64)
        slots = page + (block.to(tl.int64) * BLOCK_STRIDE + slot)[:, None] + column
        # A slot past the end may hold NaN, which a weight of zero would not cancel.
        written = (key < end)[:, None] & (column < HEAD_DIM)
        k = tl.load(slots, mask=written, other=0.0).to(q.dtype)
        v = tl.load(slots + BLOCK_SIZE * HEAD_DIM, mask=written, other=0.0).to(q.dtype)
        ahead = key + KEYS
        block = tl.load(table + ahead.to(tl.uint32) // BLOCK_SIZE, mask=ahead < end, other=0)
        # Without "ieee", float32 operands would be rounded to 10 bits.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        is_at_an_edge = first + KEYS > start + 1
        if WINDOW:
            is_at_an_edge |= first < stop - WINDOW
        if is_at_an_edge:
            age = (positions - first)[:, None] - within[None, :]
            visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_best[:, None])
        shrink = tl.exp2(best - new_best)
        total = total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
        best = new_best
    return best, total, mixed


@triton.jit
def _attend(
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    qkv: tl.tensor,
    kv: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SKIPPED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    kv_head = tl.program_id(0)
    page = kv + kv_head * (2 * BLOCK_SIZE * HEAD_DIM)
    for index in tl.range(tl.program_id(1), tl.load(items), tl.num_programs(1), disable_licm=True):
        item = items + _ITEM_FIELDS * (1 + index)
        first_row, tokens, start = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        table, begin, end = tables + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        first_slot, splits = tl.load(item + 6), tl.load(item + 7)
        token = tl.arange(0, ROWS) // GROUP
        head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP - SKIPPED
        live = (token < tokens) & (head >= 0) & (head < HEADS)
        column = tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] & (column < HEAD_DIM)
        row = (first_row + token).to(tl.int64)
        wait_for_last_kernel(OVERLAP)
        at = qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM)[:, None] + column
        q = tl.load(at, mask=inside, other=0.0)
        if WIDEN:
            q = q.to(tl.float32)
        best, total, mixed = _attend_to_keys(
            *(q, start + token, start, start + tokens, begin, end, table, page),
            *(SCALE, WINDOW, BLOCK_STRIDE, BLOCK_SIZE, HEAD_DIM, KEYS),
        )
        if sinks is not None:
            has_sink = live & (start + token >= begin) & (start + token < end)
            sink = tl.load(sinks + head, mask=has_sink, other=float("-inf"))
            best, total, shrink = add_sink(sink, best, total)
            mixed *= shrink[:, None]
        # A row may see none of a split span's keys.
        mixed *= tl.where(total == 0, 0.0, 1 / total)[:, None]
        if splits == 1:
            to = out + ((row * HEADS + head) * HEAD_DIM)[:, None] + column
            tl.store(to, mixed.to(out.dtype.element_ty), mask=inside)
        else:
            slot = (first_slot + token * splits) * HEADS + head
            tl.store(log_sums + slot, best + tl.log2(total), mask=live)
            tl.store(partials + (slot * HEAD_DIM)[:, None] + column, mixed, mask=inside)
    wait_for_last_kernel(OVERLAP)


@triton.jit
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None, None]
    column = tl.arange(0, COLUMNS)[None, None, :]
    for index in range(tl.program_id(1), tl.load(merges), tl.num_programs(1)):
        merge = merges + _MERGE_FIELDS * (1 + index)
        row, first_slot, splits = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
        best = tl.full([ROWS, 1, 1], -1e30, tl.float32)
        total = tl.full([ROWS, 1, 1], 0.0, tl.float32)
        mixed = tl.full([ROWS, 1, COLUMNS], 0.0, tl.float32)
        wait_for_last_kernel(OVERLAP)
        for first in range(0, splits, SPLITS):
            split = first + tl.arange(0, SPLITS)[None, :, None]
            slot, live = (first_slot + split) * HEADS + head, (split < splits) & (head < HEADS)
            log_sum = tl.load(log_sums + slot, mask=live, other=float("-inf"))
            at = partials + slot * HEAD_DIM + column
            values = tl.load(at, mask=live & (column < HEAD_DIM), other=0.0)
            new_best = tl.maximum(best, tl.max(log_sum, 1, keep_dims=True))
            weights, shrink = tl.exp2(log_sum - new_best), tl.exp2(best - new_best)
            total = total * shrink + tl.sum(weights, 1, keep_dims=True)
            mixed = mixed * shrink + tl.sum(values * weights, 1, keep_dims=True)
            best = new_best
        to = out + (row.to(tl.int64) * HEADS + head) * HEAD_DIM + column
        inside = (head < HEADS) & (column < HEAD_DIM)
        tl.store(to, (mixed / total).to(out.dtype.element_ty), mask=inside)
    wait_for_last_kernel(OVERLAP)


@dataclass(frozen=True, kw_only=True)
class AttentionTiling:
    rows: int
    keys: int
    warps: int
    stages: int
    programs_per_processor: int
    fewest_keys: int
    on_hopper: bool = False  # for the kernel in `attention_hopper.py`


def attention_tilings(
    device: Device, params: AttentionParams, dtype: torch.dtype
) -> tuple[AttentionTiling, AttentionTiling]:
    """For decoding and for prefill."""
    columns = _tile_size(params.cache.head_dim)
    row_bytes, fewest_rows = columns * dtype.itemsize, _tile_size(params.group_size)

    def fitted(rows: int, most_keys: int) -> dict[str, Any]:
        """As many keys at a time as shared memory holds, with the next tile loading meanwhile."""
        warps = 8 if rows * row_bytes >= 16384 else 4
        buffers = 3 if device.capability >= 90 else 2  # of three stages; the third is for `wgmma`
        for keys in (most_keys, most_keys // 2):
            if (rows + 2 * keys * buffers) * row_bytes + 4 * rows * keys < device.shared_bytes:
                break
        return {"rows": rows, "keys": _tile_size(keys), "warps": warps, "stages": 3}

    # A program's sums live in registers. float32 has no matrix units, and needs more of them.
    sums = 16384 if dtype.itemsize == 2 else 4096
    keys = _tile_size(min(128 // dtype.itemsize, 16384 // row_bytes))
    decode = AttentionTiling(**fitted(fewest_rows, keys), programs_per_processor=6, fewest_keys=128)
    prefill = AttentionTiling(
        **fitted(max(fewest_rows, min(128, sums // columns)), keys),
        programs_per_processor=2,
        fewest_keys=1024,
    )
    is_usual = dtype.itemsize == 2 and params.cache.head_dim in (64, 128) and prefill.rows == 128
    if device.capability == 90 and is_usual and _HAS_KNOWN_GLUON:
        prefill = replace(prefill, keys=128, warps=8, on_hopper=True)
    return decode, prefill


def _tile_size(least: int) -> int:
    return max(_SMALLEST_DOT, power_of_two(least))


class Attention:
    def __init__(
        self,
        device: Device,
        params: AttentionParams,
        dtype: torch.dtype,
        tilings: tuple[AttentionTiling, AttentionTiling] | None = None,
    ) -> None:
        self._device, self._params = device, params
        self._heads, self._head_dim = len(params.heads), params.cache.head_dim
        self._kv_heads = parts(params.group_offset + self._heads, params.group_size)
        self._decode, self._prefill = tilings or attention_tilings(device, params, dtype)
        splits = self._split(self._decode), self._split(self._prefill)
        self.planner = WorkPlanner(*splits, params.cache.window)

    def __call__(
        self,
        qkv: Tensor,
        kv: Tensor,
        tables: Tensor,
        work: WorkLists[Tensor],
        *,
        prefill: bool,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`kv` is one layer's, and holds these tokens already. A row in no item is left unwritten.

        `prefill` says whether that list may have items.
        """
        tokens, planner = len(qkv), self.planner
        out = qkv.new_empty(tokens, self._heads * self._head_dim)
        slots = planner.decode.max_slots + prefill * planner.prefill.max_slots
        log_sums = qkv.new_empty(slots, self._heads, dtype=torch.float32)
        results = out, log_sums.new_empty(slots, self._heads, self._head_dim), log_sums
        launch = partial(self._launch, results, qkv, kv, tables, sinks)
        # Each grid suits the usual step of this size. Its programs take any further items in turn.
        if prefill:
            spans = parts(tokens, planner.prefill.span_tokens)
            launch(self._prefill, work.prefill, spans + planner.prefill.items)
        launch(self._decode, work.decode, max(0 if prefill else tokens, planner.decode.items))
        columns = power_of_two(self._head_dim)
        rows = min(power_of_two(self._heads), max(1, 256 // columns))
        row_tiles = parts(self._heads, rows)
        self._device.launch(
            _merge,
            (row_tiles, min(tokens, parts(8 * self._device.processors, row_tiles))),
            *(*results, work.merges),
            HEADS=self._heads,
            HEAD_DIM=self._head_dim,
            ROWS=rows,
            SPLITS=16,
            COLUMNS=columns,
            OVERLAP=self._device.overlaps_kernels,
            num_warps=2,
        )
        return out

    def _split(self, tiling: AttentionTiling) -> Split:
        programs = tiling.programs_per_processor * self._device.processors
        return Split(
            span_tokens=tiling.rows // self._params.group_size,
            tile_keys=tiling.keys,
            fewest_keys=tiling.fewest_keys,
            items=max(1, programs // self._kv_heads),
        )

    def _launch(
        self,
        results: tuple[Tensor, Tensor, Tensor],
        qkv: Tensor,
        kv: Tensor,
        tables: Tensor,
        sinks: Tensor | None,
        tiling: AttentionTiling,
        items: Tensor,
        programs: int,
    ) -> None:
        params = self._params
        if tiling.on_hopper:
            from splitserve.backends.cuda.kernels.attention_hopper import attend_on_hopper

            kernel, constants = attend_on_hopper, {}
        else:
            # The interpreter would multiply bfloat16's bit patterns as integers.
            widen = self._device.interpreted and kv.dtype == torch.bfloat16
            kernel, constants = _attend, {"COLUMNS": _tile_size(self._head_dim), "WIDEN": widen}
        self._device.launch(
            kernel,
            (self._kv_heads, programs),
            *(*results, qkv, kv, items, tables, sinks),
            SCALE=params.scale * math.log2(math.e),
            WINDOW=params.cache.window or 0,
            BLOCK_STRIDE=kv.stride(0),
            BLOCK_SIZE=kv.shape[3],
            HEADS=self._heads,
            KV_HEADS=self._kv_heads,
            GROUP=params.group_size,
            SKIPPED=params.group_offset,
            HEAD_DIM=self._head_dim,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            **constants,
            OVERLAP=self._device.overlaps_kernels,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
