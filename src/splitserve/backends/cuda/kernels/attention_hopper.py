"""Prefill attention for Hopper, in Gluon, the lower-level language that comes with Triton.

For plain pages in one block table, it gives the results of `attention._attend`. The difference is
the schedule, which Triton can't express: the matrix units multiply one tile's weights by its values
while the next tile's softmax is computed.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.sinks import add_sink
from splitserve.backends.cuda.work_list import ITEM_FIELDS

_ITEM_FIELDS = gl.constexpr(ITEM_FIELDS)
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # renamed


@gluon.jit
def _blocks_of(
    table: tl.tensor,
    key: tl.tensor,
    end: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    return gl.load(table + key.to(gl.uint32) // BLOCK_SIZE, mask=key < end, other=0)


@gluon.jit
def _start_copy(
    buffer: tl.tensor,
    pages: tl.tensor,
    block: tl.tensor,
    key: tl.tensor,
    end: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Keys from `end` on become zeros, since their slots may hold NaN."""
    slot = (key.to(gl.uint32) % BLOCK_SIZE * buffer.shape[1]).to(gl.int64)
    at = pages + (block.to(gl.int64) * BLOCK_STRIDE + slot)[:, None]
    _async_load(buffer, at, mask=(key < end)[:, None])


@gluon.jit
def _rows(
    item: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SKIPPED: tl.constexpr,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's token and head, whether it is in use, and its row in the step."""
    # Opaque to the compiler, which would otherwise keep all this in registers through the loop.
    first_row, tokens = gl.load(item, volatile=True), gl.load(item + 1, volatile=True)
    row = gl.minimum(tokens, 0) + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    token, head = row // GROUP, gl.program_id(0) * GROUP + row % GROUP - SKIPPED
    live = ((token < tokens) & (head >= 0) & (head < HEADS))[:, None]
    return token, head, live, (first_row + token).to(gl.int64)


@gluon.jit
def _softmax(
    scores: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    positions: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    KEYS: tl.constexpr = scores.shape[1]
    is_at_an_edge = first + KEYS > start + 1
    if WINDOW:
        is_at_an_edge |= first < stop - WINDOW
    if is_at_an_edge:
        within = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        age = (positions - first)[:, None] - within[None, :]
        visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
        scores = gl.where(visible, scores, float("-inf"))
    new_best = gl.maximum(best, gl.max(scores, 1) * SCALE)
    weights, shrink = gl.exp2(scores * SCALE - new_best[:, None]), gl.exp2(best - new_best)
    return weights, shrink, new_best, total * shrink + gl.sum(weights, 1)


@gluon.jit
def attend_on_hopper(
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
    QUERY_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SKIPPED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WARPS: tl.constexpr = ROWS // 16
    DTYPE: tl.constexpr = kv.dtype.element_ty
    COPIED: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0])
    SCORES: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, KEYS, 16])
    MIXED: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, HEAD_DIM, 16])
    WEIGHTS: tl.constexpr = gl.DotOperandLayout(0, MIXED, 2)
    SHARED: tl.constexpr = gl.NVMMASharedLayout(128, 16)
    MIXED_ROWS: tl.constexpr = gl.SliceLayout(1, MIXED)
    SCORE_ROWS: tl.constexpr = gl.SliceLayout(1, SCORES)

    start_next_kernel(OVERLAP)
    kv_head = gl.program_id(0)
    column = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, COPIED))[None, :]
    key_pages = kv + kv_head * (2 * BLOCK_SIZE * HEAD_DIM) + column
    value_pages = key_pages + BLOCK_SIZE * HEAD_DIM
    for index in range(gl.program_id(1), gl.load(items), gl.num_programs(1)):
        item = items + _ITEM_FIELDS * (1 + index)
        tokens, start = gl.load(item + 1), gl.load(item + 2)
        table, begin, end = tables + gl.load(item + 3), gl.load(item + 4), gl.load(item + 5)
        first_slot, splits = gl.load(item + 6), gl.load(item + 7)
        key = begin + gl.arange(0, KEYS, gl.SliceLayout(1, COPIED))
        block = _blocks_of(table, key, end, BLOCK_SIZE)
        next_block = _blocks_of(table, key + KEYS, end, BLOCK_SIZE)

        queries = gl.allocate_shared_memory(DTYPE, [ROWS, HEAD_DIM], SHARED)
        keys = gl.allocate_shared_memory(DTYPE, [2, KEYS, HEAD_DIM], SHARED)
        values = gl.allocate_shared_memory(DTYPE, [2, KEYS, HEAD_DIM], SHARED)
        token, head, live, step_row = _rows(item, HEADS, GROUP, SKIPPED, ROWS, COPIED)
        wait_for_last_kernel(OVERLAP)
        at = qkv + ((step_row * (QUERY_STRIDE // HEAD_DIM) + head) * HEAD_DIM)[:, None] + column
        _async_load(queries, at, mask=live)
        _start_copy(keys.index(0), key_pages, block, key, end, BLOCK_STRIDE, BLOCK_SIZE)
        async_copy.commit_group()
        _start_copy(values.index(0), value_pages, block, key, end, BLOCK_STRIDE, BLOCK_SIZE)
        key, block = key + KEYS, next_block
        _start_copy(keys.index(1), key_pages, block, key, end, BLOCK_STRIDE, BLOCK_SIZE)
        async_copy.commit_group()
        next_block = _blocks_of(table, key + KEYS, end, BLOCK_SIZE)

        positions = start + gl.arange(0, ROWS, SCORE_ROWS) // GROUP
        best = gl.full([ROWS], -1e30, gl.float32, SCORE_ROWS)
        total = gl.full([ROWS], 0.0, gl.float32, SCORE_ROWS)
        mixed = gl.full([ROWS, HEAD_DIM], 0.0, gl.float32, MIXED)
        blank = gl.full([ROWS, KEYS], 0.0, gl.float32, SCORES)
        async_copy.wait_group(1)
        hopper.fence_async_shared()
        scores = hopper.warpgroup_mma(queries, keys.index(0).permute((1, 0)), blank, use_acc=False)
        scores, shrink, best, total = _softmax(
            scores, best, total, positions, begin, start, start + tokens, SCALE, WINDOW
        )
        weights = gl.convert_layout(scores.to(DTYPE), WEIGHTS)

        # Each pass scores the tile at `first`, and adds the values of the tile before it.
        older = 0
        for first in range(begin + KEYS, end, KEYS):
            newer = 1 - older
            async_copy.wait_group(0)
            hopper.fence_async_shared()
            scoring = hopper.warpgroup_mma(
                queries, keys.index(newer).permute((1, 0)), blank, use_acc=False, is_async=True
            )
            _start_copy(values.index(newer), value_pages, block, key, end, BLOCK_STRIDE, BLOCK_SIZE)
            key, block = key + KEYS, next_block
            _start_copy(keys.index(older), key_pages, block, key, end, BLOCK_STRIDE, BLOCK_SIZE)
            async_copy.commit_group()
            next_block = _blocks_of(table, key + KEYS, end, BLOCK_SIZE)
            mixed *= gl.convert_layout(shrink, MIXED_ROWS)[:, None]
            mixing = hopper.warpgroup_mma(weights, values.index(older), mixed, is_async=True)
            scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
            scores, shrink, best, total = _softmax(
                scores, best, total, positions, first, start, start + tokens, SCALE, WINDOW
            )
            mixed, weights = hopper.warpgroup_mma_wait(0, deps=[mixing, weights])
            weights, older = gl.convert_layout(scores.to(DTYPE), WEIGHTS), newer

        async_copy.wait_group(0)
        hopper.fence_async_shared()
        mixed *= gl.convert_layout(shrink, MIXED_ROWS)[:, None]
        mixed = hopper.warpgroup_mma(weights, values.index(older), mixed)
        token, head, live, step_row = _rows(item, HEADS, GROUP, SKIPPED, ROWS, COPIED)
        if sinks is not None:
            has_sink = (
                (head >= 0) & (head < HEADS) & (start + token >= begin) & (start + token < end)
            )
            sink = gl.load(sinks + head, mask=has_sink, other=float("-inf"))
            best, total, shrink = add_sink(gl.convert_layout(sink, SCORE_ROWS), best, total)
            mixed *= gl.convert_layout(shrink, MIXED_ROWS)[:, None]
        # A row may see none of a split span's keys.
        mixed *= gl.convert_layout(gl.where(total == 0, 0.0, 1 / total), MIXED_ROWS)[:, None]
        if splits == 1:
            to = out + ((step_row * HEADS + head) * HEAD_DIM)[:, None] + column
            gl.store(to, gl.convert_layout(mixed.to(DTYPE), COPIED), mask=live)
        else:
            slot = ((first_slot + token * splits) * HEADS + head)[:, None]
            log_sum = gl.convert_layout(best + gl.log2(total), gl.SliceLayout(1, COPIED))
            gl.store(log_sums + slot, log_sum[:, None], mask=live)
            partial = partials + slot * HEAD_DIM + column
            gl.store(partial, gl.convert_layout(mixed, COPIED), mask=live)
    wait_for_last_kernel(OVERLAP)
