"""The inner loop of the experts' matmuls with float weights, the router's among them."""

import triton
import triton.language as tl

from splitserve.backends.cuda.kernels.dense import _prefetch


@triton.jit
def prefetch_rows(
    weights: tl.tensor, begin: tl.tensor, INPUTS: tl.constexpr, LINES: tl.constexpr
) -> None:
    if LINES:
        column = tl.minimum(begin + 64 * tl.arange(0, LINES), INPUTS - 1)
        _prefetch(weights[:, None] + column[None, :])


@triton.jit
def float_sums(
    rows: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    begin: tl.tensor,
    SPAN: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """`[weights, rows]`, over `SPAN` inputs from `begin`. Each of the two points at its rows."""
    # Hopper's left operand has at least 64 rows, and its right one is best the wider.
    TOKENS_LEFT: tl.constexpr = rows.shape[0] >= 64 and rows.shape[0] <= weights.shape[0]
    IS_EVEN: tl.constexpr = INPUTS % SPAN == 0 and SPAN % COLUMNS == 0
    if TOKENS_LEFT:
        sums = tl.full([rows.shape[0], weights.shape[0]], 0.0, tl.float32)
    else:
        sums = tl.full([weights.shape[0], rows.shape[0]], 0.0, tl.float32)
    for first in range(0, SPAN, COLUMNS):
        column = (begin + first + tl.arange(0, COLUMNS))[None, :]
        if IS_EVEN:
            x = tl.load(rows[:, None] + column, mask=live[:, None], other=0.0)
            w = tl.load(weights[:, None] + column)
        else:
            x = tl.load(rows[:, None] + column, mask=live[:, None] & (column < INPUTS), other=0.0)
            w = tl.load(weights[:, None] + column, mask=column < INPUTS, other=0.0)
        if INTERPRETED:  # it would multiply bfloat16's bit patterns as integers
            x, w = x.to(tl.float32), w.to(tl.float32)
        if TOKENS_LEFT:
            sums = tl.dot(x, tl.trans(w), sums, input_precision="ieee")
        else:
            sums = tl.dot(w, tl.trans(x), sums, input_precision="ieee")
    if TOKENS_LEFT:
        sums = tl.trans(sums)
    return sums
