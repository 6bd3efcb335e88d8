"""The delta rule's causal convolution, which keeps its last inputs in the state's pages."""

import triton
import triton.language as tl

from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.state_pages import read_item, state_at


@triton.jit
def convolve(
    out: tl.tensor,
    projected: tl.tensor,
    taps: tl.tensor,
    spans: tl.tensor,
    pages: tl.tensor,
    block_stride: tl.tensor,
    tables: tl.tensor,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one key head of a span: its query, its key and its `GROUP` value heads.

    Only the program of a chunk's first span reads the earlier inputs, so it also replaces them.
    """
    start_next_kernel(OVERLAP)
    KEPT: tl.constexpr = TAPS - 1
    tl.static_assert(KEPT <= TOKENS)
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    WIDTH: tl.constexpr = HEADS * CHANNELS
    STRIDE: tl.constexpr = WIDTH + HEADS * GROUP * VALUE_DIM  # the gates come last
    head, within = tl.program_id(0), tl.arange(0, TOKENS)[:, None, None]
    part, column = tl.arange(0, PARTS)[None, :, None], tl.arange(0, COLUMNS)[None, None, :]
    is_value, value = part >= 2, (part - 2) * VALUE_DIM
    inside = (part < 2 + GROUP) & (column < tl.where(is_value, VALUE_DIM, KEY_DIM))
    values = 2 * HEADS * KEY_DIM + head * GROUP * VALUE_DIM + value
    channel = tl.where(is_value, values, (part * HEADS + head) * KEY_DIM) + column
    oldest = GROUP * KEY_DIM * VALUE_DIM + tl.where(is_value, 2 * KEY_DIM + value, part * KEY_DIM)
    pages += head * PAGE_STRIDE
    wait_for_last_kernel(OVERLAP)
    for index in tl.range(tl.program_id(1), tl.load(spans), tl.num_programs(1), disable_licm=True):
        row, tokens, start, table, snapshot, done = read_item(spans, index)
        inputs, own = projected + row * STRIDE, tables + table
        for first in tl.range(done, tl.minimum(done + SPAN, tokens), TOKENS, disable_licm=True):
            token = first + within
            x = tl.full([TOKENS, PARTS, COLUMNS], 0.0, tl.float32)
            for tap in tl.static_range(TAPS):
                source = token + (tap - KEPT)
                is_new = inside & (source >= 0) & (token < tokens)
                seen = tl.load(inputs + (source * STRIDE + channel), mask=is_new, other=0.0)
                seen = seen.to(tl.float32)
                if (first == 0) & (start > 0):
                    number = oldest + (source + KEPT) * CHANNELS
                    at = _inputs_at(pages, block_stride, own, number, column, inside, source, PAGE)
                    seen += tl.load(at, mask=inside & (source < 0), other=0.0)
                x += seen * tl.load(taps + tap * WIDTH + channel, mask=inside, other=0.0)
            x = x / (1 + tl.exp(-x))
            unit = tl.rsqrt(tl.sum(x * x, 2, keep_dims=True) + 1e-6)
            x *= tl.where(is_value, 1.0, unit * tl.where(part == 0, KEY_DIM**-0.5, 1.0))
            to = out + row * WIDTH + (token * WIDTH + channel)
            tl.store(to, x.to(out.dtype.element_ty), mask=inside & (token < tokens))
        # The snapshot's inputs go first, since the chunk's own overwrite the earlier ones.
        for is_own in range(tl.where(done > 0, 2, tl.where(snapshot > 0, 0, 1)), 2):
            source = tl.where(is_own == 1, tokens, snapshot) - KEPT + within
            is_kept = inside & (within < KEPT)
            at = inputs + (source * STRIDE + channel)
            last = tl.load(at, mask=is_kept & (source >= 0), other=0.0).to(tl.float32)
            number = oldest + (source + KEPT) * CHANNELS
            old = _inputs_at(pages, block_stride, own, number, column, inside, source, PAGE)
            is_old = is_kept & (source < tl.where(start > 0, 0, -KEPT))  # none at position 0
            last += tl.load(old, mask=is_old, other=0.0)
            tl.debug_barrier()  # another thread may still be reading what this one overwrites
            number, target = oldest + within * CHANNELS, own + (1 - is_own) * BLOCKS
            new = _inputs_at(
                pages, block_stride, target, number, column, inside, within - KEPT, PAGE
            )
            tl.store(new, last, mask=is_kept)


@triton.jit
def _inputs_at(
    pages: tl.tensor,
    block_stride: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    source: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """A state holds only the inputs whose `source` is before the chunk's first token."""
    return state_at(pages, block_stride, table, first + column, inside & (source < 0), PAGE)
