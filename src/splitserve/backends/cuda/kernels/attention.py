"""Paged attention, with the softmax computed online.

A program takes one KV head of a work item; see `work_list.py`. Its rows are the item's tokens times
the query heads that share the KV head, so each key is read once for all of them. Decoding has a
small tile and is bound by bytes, and prefill has a large one and is bound by arithmetic.

With `ROPE_DIM`, pages are latent: a slot is one vector, which is both key and value, and then a
rotary key. A query ends with a rotary part too. See `latent_attention.py`.

With `SCALES`, pages are quantised; see `kv_codes.py`. Codes are multiplied as they are, since a
key's scale can go into its score, and a value's into its weight.
"""

import math
from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels import kv_codes
from splitserve.backends.cuda.kernels.attention_tilings import AttentionTiling, attention_tilings
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.sinks import add_sink
from splitserve.backends.cuda.kernels.tiles import dot_size, parts, power_of_two
from splitserve.backends.cuda.work_list import (
    ITEM_FIELDS,
    MERGE_FIELDS,
    Split,
    WorkLists,
    WorkPlanner,
)
from splitserve.models.ops import AttentionParams

_ITEM_FIELDS, _MERGE_FIELDS = tl.constexpr(ITEM_FIELDS), tl.constexpr(MERGE_FIELDS)
_WEIGHT_GAIN = tl.constexpr(256.0)  # a weight times a scale would otherwise underflow float16


@triton.jit
def _attend_to_keys(
    q: tl.tensor,
    q_rope: tl.tensor,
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
    ROPE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    SCALES: tl.constexpr,
    HAS_FP8: tl.constexpr,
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
        slot = (key.to(tl.uint32) % BLOCK_SIZE * (HEAD_DIM + ROPE_DIM)).to(tl.int64)
        slots = page + (block.to(tl.int64) * BLOCK_STRIDE + slot)[:, None]
        # A slot past the end may hold NaN, which a weight of zero would not cancel.
        written = (key < end)[:, None] & (column < HEAD_DIM)
        k = kv_codes.from_codes(tl.load(slots + column, mask=written, other=0), q.dtype, HAS_FP8)
        if ROPE_DIM:
            angle = tl.arange(0, q_rope.shape[1])[None, :]
            turns = (key < end)[:, None] & (angle < ROPE_DIM)
            k_rope = tl.load(slots + HEAD_DIM + angle, mask=turns, other=0)
            v, k_rope = k, kv_codes.from_codes(k_rope, q.dtype, HAS_FP8)
        else:
            v = tl.load(slots + column + BLOCK_SIZE * HEAD_DIM, mask=written, other=0)
            v = kv_codes.from_codes(v, q.dtype, HAS_FP8)
        if SCALES:
            own = page + block.to(tl.int64) * BLOCK_STRIDE
            at = kv_codes.scales_at(own, key % BLOCK_SIZE, SCALES, tl.int32)
            words = tl.load(at, mask=key < end, other=0x3F803F80)[None, :]  # or two ones
            key_scale = (words << 16).to(tl.float32, bitcast=True)
            other_scale = (words >> 16 << 16).to(tl.float32, bitcast=True)
        ahead = key + KEYS
        block = tl.load(table + ahead.to(tl.uint32) // BLOCK_SIZE, mask=ahead < end, other=0)
        # Without "ieee", float32 operands would be rounded to 10 bits.
        # The small matmul is first, since Triton has both warp groups compute all of the first.
        scores = tl.dot(q_rope, tl.trans(k_rope), input_precision="ieee") if ROPE_DIM else None
        if SCALES and ROPE_DIM:
            scores *= other_scale / key_scale
        scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
        if SCALES:
            scores *= key_scale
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
        if SCALES:
            weights *= (key_scale if ROPE_DIM else other_scale) * _WEIGHT_GAIN
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
        best = new_best
    return best, total, mixed / _WEIGHT_GAIN if SCALES else mixed


@triton.jit
def _rows(
    first_row: tl.tensor,
    tokens: tl.tensor,
    row: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SKIPPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's token and head, whether it is in use, and its row in the step."""
    token, head = row // GROUP, tl.program_id(0) * GROUP + row % GROUP - SKIPPED
    live = (token < tokens) & (head >= 0) & (head < HEADS)
    return token, head, live, (first_row + token).to(tl.int64)


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    qkv: tl.tensor,
    kv: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SKIPPED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TABLE_HEADS: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_COLUMNS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    WIDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    kv_head = tl.program_id(0)
    page = kv + kv_head % TABLE_HEADS * PAGE_STRIDE
    tables += kv_head // TABLE_HEADS * table_stride
    for index in tl.range(tl.program_id(1), tl.load(items), tl.num_programs(1), disable_licm=True):
        item = items + _ITEM_FIELDS * (1 + index)
        first_row, tokens, start = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        table, begin, end = tables + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        first_slot, splits = tl.load(item + 6), tl.load(item + 7)
        token, head, live, row = _rows(first_row, tokens, tl.arange(0, ROWS), HEADS, GROUP, SKIPPED)
        column = tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] & (column < HEAD_DIM)
        wait_for_last_kernel(OVERLAP)
        at = qkv + (row * QUERY_STRIDE + head * (HEAD_DIM + ROPE_DIM))[:, None]
        q, q_rope = tl.load(at + column, mask=inside, other=0.0), None
        if WIDEN:
            q = q.to(tl.float32)
        if ROPE_DIM:
            angle = tl.arange(0, ROPE_COLUMNS)[None, :]
            turns = live[:, None] & (angle < ROPE_DIM)
            q_rope = tl.load(at + HEAD_DIM + angle, mask=turns, other=0.0).to(q.dtype)
        best, total, mixed = _attend_to_keys(
            *(q, q_rope, start + token, start, start + tokens, begin, end, table, page),
            *(SCALE, WINDOW, BLOCK_STRIDE, BLOCK_SIZE, HEAD_DIM, ROPE_DIM, KEYS, SCALES, HAS_FP8),
        )
        if COLUMNS > 128:
            # Found again, in a way that is opaque to the compiler: the loop has no spare registers.
            first_row, tokens = tl.load(item, volatile=True), tl.load(item + 1, volatile=True)
            again = tl.minimum(tokens, 0) + tl.arange(0, ROWS)
            token, head, live, row = _rows(first_row, tokens, again, HEADS, GROUP, SKIPPED)
            inside = live[:, None] & (column < HEAD_DIM)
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


class Attention:
    def __init__(
        self,
        device: Device,
        params: AttentionParams,
        dtype: torch.dtype,
        tilings: tuple[AttentionTiling, AttentionTiling] | None = None,
        *,
        table_count: int = 1,
        rope_dim: int = 0,
    ) -> None:
        """The KV heads are spread evenly, and in order, over `table_count` block tables."""
        self._device, self._params, self._rope_dim = device, params, rope_dim
        self.table_count = table_count
        self._heads, self._head_dim = len(params.heads), params.cache.head_dim
        self._kv_heads = parts(params.group_offset + self._heads, params.group_size)
        self._decode, self._prefill = tilings or attention_tilings(device, params, dtype, rope_dim)
        if table_count > 1 and self._prefill.on_hopper:  # that kernel reads one table
            self._prefill = replace(self._prefill, keys=self._decode.keys, on_hopper=False)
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

        A row of `qkv` begins with the queries. `tables` has a row for each table, if they are
        several. `prefill` says whether that list may have items.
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
            num_warps=max(2, columns // 128),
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
            widen = self._device.interpreted and qkv.dtype == torch.bfloat16
            kernel, constants = _attend, {"COLUMNS": dot_size(self._head_dim), "WIDEN": widen}
            constants |= {"ROPE_DIM": self._rope_dim, "ROPE_COLUMNS": dot_size(self._rope_dim)}
            stride = tables.stride(0) if self.table_count > 1 else 0
            constants |= {"TABLE_HEADS": kv.shape[1], "table_stride": stride}
            constants |= {"PAGE_STRIDE": kv.stride(1), "SCALES": kv_codes.scales_offset(kv)}
            constants |= {"HAS_FP8": self._device.capability >= 89}
        self._device.launch(
            kernel,
            (self._kv_heads, programs),
            *(*results, qkv, kv, items, tables, sinks),
            SCALE=params.scale * math.log2(math.e),
            WINDOW=params.cache.window or 0,
            QUERY_STRIDE=qkv.stride(0),
            BLOCK_STRIDE=kv.stride(0),
            BLOCK_SIZE=kv.shape[3],
            HEADS=self._heads,
            GROUP=params.group_size,
            SKIPPED=params.group_offset,
            HEAD_DIM=self._head_dim,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            **constants,
            OVERLAP=self._device.overlaps_kernels,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            # With no limit, ptxas aims lower for a tile of few rows, and spills.
            maxnreg=255 if self._head_dim > 256 and tiling.warps <= 8 else None,
        )
