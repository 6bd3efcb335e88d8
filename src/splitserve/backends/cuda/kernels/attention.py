"""Paged attention, with the softmax computed online.

A program takes one KV head, and a *span* of consecutive tokens from one sequence. Its rows are
those tokens times the query heads that share the KV head, so each key is read once for all of them.
A decoding sequence has a span of one token, and too few of those to fill a GPU: several programs
then each take a part of its keys, and a second kernel merges what they found.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.tiles import parts, power_of_two, tile_of
from splitserve.models.ops import AttentionParams

# A span is four int32s: its first row, its tokens (0 for padding), the position of the first, and
# where its sequence's blocks begin in the tables.
SPAN_FIELDS = 4

_MAX_SPLITS = 32
_FEWEST_SPLIT_KEYS = 128
_PROGRAMS_PER_PROCESSOR = 8
_SMALLEST_DOT = 16


@triton.jit
def _attend(
    out: tl.tensor,
    log_sums: tl.tensor,
    qkv: tl.tensor,
    kv: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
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
    FEWEST_KEYS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    # A prompt's last spans have the most keys, so they start first.
    index = tl.num_programs(0) // KV_HEADS - 1 - tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    span = spans + 4 * index
    tokens = tl.load(span + 1)
    start = tl.load(span + 2)
    begin = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else 0
    share = tl.maximum((start + tokens - begin - 1) // tl.num_programs(1) + 1, FEWEST_KEYS)
    share = (share + KEYS - 1) // KEYS * KEYS
    begin += tl.program_id(1) * share
    end = tl.minimum(begin + share, start + tokens)

    row = tl.arange(0, ROWS)[:, None]
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP - SKIPPED
    live = (token < tokens) & (head >= 0) & (head < HEADS)
    step_row = (tl.load(span) + token).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    at = qkv + (step_row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + column
    q = tl.load(at, mask=live & (column < HEAD_DIM), other=0.0)
    if WIDEN:
        q = q.to(tl.float32)

    table = tables + tl.load(span + 3)
    page = kv + kv_head * (2 * BLOCK_SIZE * HEAD_DIM)
    best = tl.full([ROWS, 1], -1e30, tl.float32)  # finite, for rows that have seen no key yet
    total = tl.full([ROWS, 1], 0.0, tl.float32)
    mixed = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        block = tl.load(table + key // BLOCK_SIZE, mask=key < end, other=0).to(tl.int64)
        slots = page + (block * BLOCK_STRIDE + key % BLOCK_SIZE * HEAD_DIM)[:, None] + column
        # A slot past the end may hold NaN, which a weight of zero would not cancel.
        written = (key < end)[:, None] & (column < HEAD_DIM)
        k = tl.load(slots, mask=written, other=0.0).to(q.dtype)
        v = tl.load(slots + BLOCK_SIZE * HEAD_DIM, mask=written, other=0.0).to(q.dtype)
        age = start + token - key[None, :]
        visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
        # Without "ieee", float32 operands would be rounded to 10 bits.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1)[:, None])
        weights = tl.exp2(scores - new_best)
        shrink = tl.exp2(best - new_best)
        total = total * shrink + tl.sum(weights, 1)[:, None]
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink, input_precision="ieee")
        best = new_best

    if log_sums is None:
        to = step_row * HEADS + head
    else:
        to = ((index * HEADS + head) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
        tl.store(log_sums + to, best + tl.log2(total), mask=live)
    mixed = (mixed / total).to(out.dtype.element_ty)
    tl.store(out + to * HEAD_DIM + column, mixed, mask=live & (total != 0) & (column < HEAD_DIM))


@triton.jit(do_not_specialize=["count", "splits"])
def _merge(
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]  # one head of one span
    span = spans + 4 * (row // HEADS)
    live = tl.load(span + 1, mask=row < count * HEADS, other=0) > 0
    split = tl.arange(0, SPLITS)[None, :]
    part = row.to(tl.int64) * splits + split
    log_sum = tl.load(log_sums + part, mask=live & (split < splits), other=float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    column = tl.arange(0, COLUMNS)[None, :]
    found = (log_sum != float("-inf"))[:, :, None] & (column < HEAD_DIM)[:, None, :]
    at = partial + part[:, :, None] * HEAD_DIM + column[:, None, :]
    mixed = tl.sum(tl.load(at, mask=found, other=0.0) * weights[:, :, None], 1)
    mixed = (mixed / tl.sum(weights, 1)[:, None]).to(out.dtype.element_ty)
    to = tl.load(span, mask=live, other=0).to(tl.int64) * HEADS + row % HEADS
    tl.store(out + to * HEAD_DIM + column, mixed, mask=live & (column < HEAD_DIM))


@dataclass(frozen=True)
class _AttentionTiling:
    rows: int
    keys: int
    warps: int
    stages: int


class Attention:
    def __init__(self, device: Device, params: AttentionParams, dtype: torch.dtype) -> None:
        self._device, self._params = device, params
        self._num_heads, self._head_dim = len(params.heads), params.cache.head_dim
        self._columns = max(_SMALLEST_DOT, power_of_two(self._head_dim))
        fewest_rows = max(_SMALLEST_DOT, power_of_two(params.group_size))
        self._decode = self._tiling(fewest_rows, dtype)
        # A program's sums live in registers. float32 has no matrix units, and needs more of them.
        sums = 16384 if dtype.itemsize == 2 else 4096
        self._prefill = self._tiling(max(fewest_rows, min(128, sums // self._columns)), dtype)
        self.span_tokens = self._prefill.rows // params.group_size

    def __call__(
        self, qkv: Tensor, kv: Tensor, tables: Tensor, singles: Tensor, spans: Tensor
    ) -> Tensor:
        """`singles` are spans of one token, and `spans` have at most `span_tokens`.

        `kv` is one layer's, and holds these tokens already. A row in no span is left unwritten.
        """
        out = qkv.new_empty(len(qkv), self._num_heads * self._head_dim)
        if len(spans):
            self._launch(self._prefill, 1, out, None, qkv, kv, spans, tables)
        if len(singles):
            self._attend_in_parts(out, qkv, kv, singles, tables)
        return out

    def _attend_in_parts(
        self, out: Tensor, qkv: Tensor, kv: Tensor, spans: Tensor, tables: Tensor
    ) -> None:
        count = len(spans)
        # Not from the contexts' lengths, so that one graph serves them all.
        wanted = _PROGRAMS_PER_PROCESSOR * self._device.processors
        splits = max(1, min(_MAX_SPLITS, wanted // (count * kv.shape[1])))
        log_sums = qkv.new_empty(count * self._num_heads, splits, dtype=torch.float32)
        partial = log_sums.new_empty(*log_sums.shape, self._head_dim)
        self._launch(self._decode, splits, partial, log_sums, qkv, kv, spans, tables)
        rows = tile_of(_MAX_SPLITS * self._columns, 4096, whole_rows=True).rows
        self._device.launch(
            _merge,
            (parts(len(log_sums), rows),),
            *(out, partial, log_sums, spans, count, splits),
            HEADS=self._num_heads,
            HEAD_DIM=self._head_dim,
            ROWS=rows,
            SPLITS=_MAX_SPLITS,
            COLUMNS=self._columns,
        )

    def _launch(
        self,
        tiling: _AttentionTiling,
        splits: int,
        out: Tensor,
        log_sums: Tensor | None,
        qkv: Tensor,
        kv: Tensor,
        spans: Tensor,
        tables: Tensor,
    ) -> None:
        params = self._params
        _, kv_heads, _, block_size, _ = kv.shape
        self._device.launch(
            _attend,
            (len(spans) * kv_heads, splits),
            *(out, log_sums, qkv, kv, spans, tables),
            SCALE=params.scale * math.log2(math.e),
            WINDOW=params.cache.window or 0,
            BLOCK_STRIDE=kv.stride(0),
            BLOCK_SIZE=block_size,
            HEADS=self._num_heads,
            KV_HEADS=kv_heads,
            GROUP=params.group_size,
            SKIPPED=params.group_offset,
            HEAD_DIM=self._head_dim,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            COLUMNS=self._columns,
            FEWEST_KEYS=_FEWEST_SPLIT_KEYS,
            # The interpreter would multiply bfloat16's bit patterns as integers.
            WIDEN=self._device.interpreted and kv.dtype == torch.bfloat16,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def _tiling(self, rows: int, dtype: torch.dtype) -> _AttentionTiling:
        """As many keys at a time, and as many loads ahead, as shared memory holds."""
        row_bytes = self._columns * dtype.itemsize
        warps = 8 if rows * row_bytes >= 16384 else 4
        most_keys = max(_SMALLEST_DOT, min(64, 16384 // row_bytes))
        for keys, stages in ((most_keys, 3), (most_keys, 2)):
            if (rows + 2 * keys * stages) * row_bytes + 4 * rows * keys < self._device.shared_bytes:
                return _AttentionTiling(rows, keys, warps, stages)
        return _AttentionTiling(rows, max(_SMALLEST_DOT, most_keys // 2), warps, 2)
