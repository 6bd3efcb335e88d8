"""The delta rule's recurrence. A program keeps some columns of one value head's `S` in registers.

`recur` goes a token at a time, as `ops.GatedDeltaRule` is written. A long chunk goes a span at a
time, in matmuls. With `g[i]` the log of the decay from the span's start through token `i`, `S` the
state at that start, and `D[i, j] = exp(g[i] - g[j])` for `j <= i`:

    T = inverse(I + strictly_lower(beta[:, None] * D * (K @ K.T))) * beta     `solve_spans`
    P = D * (Q @ K.T)
    U = T @ (V - exp(g)[:, None] * (K @ S))                                   `scan_spans`
    result = exp(g)[:, None] * (Q @ S) + P @ U
    S after token i = exp(g[i]) * S + K.T @ (D[i][:, None] * U)

Only the last three need `S`, so every span's `T` and `P` are computed side by side.
"""

import triton
import triton.language as tl

from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.state_pages import read_item, state_at


@triton.jit
def _gates(
    logits: tl.tensor,
    rates: tl.tensor,
    row: tl.tensor,
    is_live: tl.tensor,
    head: tl.tensor,
    VALUE_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Beta, and the log of the decay. `rates` has each head's `log_rate`, and then its bias."""
    at = logits + row * (2 * VALUE_HEADS) + head
    beta = tl.load(at, mask=is_live, other=0.0).to(tl.float32)
    x = tl.load(at + VALUE_HEADS, mask=is_live, other=0.0).to(tl.float32)
    x += tl.load(rates + VALUE_HEADS + head)
    softplus = tl.where(x > 20, x, tl.log(1 + tl.exp(x)))
    return 1 / (1 + tl.exp(-beta)), -tl.exp(tl.load(rates + head)) * softplus


@triton.jit
def _has_history(start: tl.tensor, key: tl.tensor, KEY_DIM: tl.constexpr) -> tl.tensor:
    """Which rows of `S` to read. At position 0 it is zeros, whatever the blocks hold."""
    return key < tl.where(start > 0, KEY_DIM, 0)


@triton.jit
def recur(
    out: tl.tensor,
    qkv: tl.tensor,
    logits: tl.tensor,
    rates: tl.tensor,
    items: tl.tensor,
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
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    WIDTH: tl.constexpr = HEADS * (2 * KEY_DIM + GROUP * VALUE_DIM)
    head, key = tl.program_id(1), tl.arange(0, KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    has_key, has_value = key < KEY_DIM, value < VALUE_DIM
    inside, number = has_key[:, None] & has_value, (head % GROUP * KEY_DIM + key) * VALUE_DIM
    pages += head // GROUP * PAGE_STRIDE
    wait_for_last_kernel(OVERLAP)
    for index in range(tl.program_id(2), tl.load(items), tl.num_programs(2)):
        first_row, tokens, start, table, snapshot, _ = read_item(items, index)
        own = state_at(pages, block_stride, tables + table, number, has_key, PAGE)[:, None] + value
        state = tl.load(own, mask=_has_history(start, key, KEY_DIM)[:, None] & has_value, other=0.0)
        for token in range(tokens):
            row = first_row + token
            at = qkv + row * WIDTH + head // GROUP * KEY_DIM + key
            q = tl.load(at, mask=has_key, other=0.0).to(tl.float32)[:, None]
            k = tl.load(at + HEADS * KEY_DIM, mask=has_key, other=0.0).to(tl.float32)[:, None]
            values = qkv + row * WIDTH + 2 * HEADS * KEY_DIM + head * VALUE_DIM + value
            v = tl.load(values, mask=has_value, other=0.0).to(tl.float32)
            beta, log_decay = _gates(logits, rates, row, token < tokens, head, HEADS * GROUP)
            state *= tl.exp(log_decay)
            state += k * (beta * (v - tl.sum(k * state, 0)))[None, :]
            result = tl.sum(q * state, 0)
            tl.store(out + (row * HEADS * GROUP + head) * VALUE_DIM + value, result, mask=has_value)
            if token + 1 == snapshot:
                to = state_at(pages, block_stride, tables + table + BLOCKS, number, has_key, PAGE)
                tl.store(to[:, None] + value, state, mask=inside)
        tl.store(own, state, mask=inside)


@triton.jit
def _times(left: tl.tensor, right: tl.tensor, sums: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    """`left` is rounded to the type of `right`, and the sums are float32."""
    if WIDEN:
        left, right = left.to(right.dtype).to(tl.float32), right.to(tl.float32)
    return tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")


@triton.jit
def solve_spans(
    matrices: tl.tensor,
    log_decays: tl.tensor,
    qkv: tl.tensor,
    logits: tl.tensor,
    rates: tl.tensor,
    spans: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    LEVELS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For each token and value head: its row of `T` and then of `P`, and its `g`."""
    start_next_kernel(OVERLAP)
    WIDTH: tl.constexpr = HEADS * (2 * KEY_DIM + GROUP * VALUE_DIM)
    head, within = tl.program_id(0), tl.arange(0, SPAN)
    i, j = within[:, None], within[None, :]
    wait_for_last_kernel(OVERLAP)
    count = tl.load(spans + 1)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        first_row, tokens, _start, _table, _snapshot, done = read_item(spans, index)
        row, is_live = first_row + done + within, done + within < tokens
        queries = qkv + (row * WIDTH + head // GROUP * KEY_DIM)[:, None]
        kk, qk = tl.full([SPAN, SPAN], 0.0, tl.float32), tl.full([SPAN, SPAN], 0.0, tl.float32)
        for first in range(0, KEY_DIM, KEYS):
            key = first + tl.arange(0, KEYS)[None, :]
            inside = is_live[:, None] & (key < KEY_DIM)
            q = tl.load(queries + key, mask=inside, other=0.0)
            k = tl.load(queries + HEADS * KEY_DIM + key, mask=inside, other=0.0)
            kk, qk = _times(k, tl.trans(k), kk, WIDEN), _times(q, tl.trans(k), qk, WIDEN)
        beta, log_decay = _gates(logits, rates, row, is_live, head, HEADS * GROUP)
        g = tl.cumsum(log_decay, 0)
        decay = tl.exp(tl.where(j <= i, g[:, None] - g[None, :], float("-inf")))
        lower = tl.where(j < i, beta[:, None] * decay * kk, 0.0)
        # Each level joins the inverses of pairs of diagonal blocks. A power series would be
        # shorter, but its terms grow huge and cancel when the keys are alike.
        inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
        for level in tl.static_range(1, LEVELS):
            corner = tl.where((i ^ j) >> level == 1, lower, 0.0)
            corner = tl.dot(inverse, corner, input_precision=PRECISION)
            inverse -= tl.dot(corner, inverse, input_precision=PRECISION)
        slot = row * (HEADS * GROUP) + head
        to = matrices + slot[:, None] * (2 * SPAN) + j
        tl.store(to, (inverse * beta[None, :]).to(qkv.dtype.element_ty), mask=is_live[:, None])
        tl.store(to + SPAN, (decay * qk).to(qkv.dtype.element_ty), mask=is_live[:, None])
        tl.store(log_decays + slot, g, mask=is_live)


@triton.jit
def _state_after(
    count: tl.tensor,
    state: tl.tensor,
    updates: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    last: tl.tensor,
    WIDEN: tl.constexpr,
) -> tl.tensor:
    """After the span's first `count` tokens. `last` is the `g` of the last of them."""
    decay = tl.exp(tl.where(tl.arange(0, g.shape[0]) < count, last - g, float("-inf")))
    return _times(updates * decay[None, :], k, state * tl.exp(last), WIDEN)


@triton.jit
def scan_spans(
    out: tl.tensor,
    qkv: tl.tensor,
    matrices: tl.tensor,
    log_decays: tl.tensor,
    items: tl.tensor,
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
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    WIDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """All is transposed, so that what is in registers is always a matmul's left side."""
    start_next_kernel(OVERLAP)
    WIDTH: tl.constexpr = HEADS * (2 * KEY_DIM + GROUP * VALUE_DIM)
    VALUE_HEADS: tl.constexpr = HEADS * GROUP
    head, within, key = tl.program_id(1), tl.arange(0, SPAN), tl.arange(0, KEYS)
    value = (tl.program_id(0) * VALUES + tl.arange(0, VALUES))[:, None]
    has_key, has_value = key < KEY_DIM, value < VALUE_DIM
    inside, number = has_key & has_value, (head % GROUP * KEY_DIM + key) * VALUE_DIM
    pages += head // GROUP * PAGE_STRIDE
    zeros = tl.full([VALUES, SPAN], 0.0, tl.float32)
    wait_for_last_kernel(OVERLAP)
    for index in tl.range(tl.program_id(2), tl.load(items), tl.num_programs(2), disable_licm=True):
        first_row, tokens, start, table, snapshot, _ = read_item(items, index)
        own = state_at(pages, block_stride, tables + table, number, has_key, PAGE)
        state = tl.load(own + value, mask=_has_history(start, key, KEY_DIM) & has_value, other=0.0)
        for done in tl.range(0, tokens, SPAN, disable_licm=True):
            count = tl.minimum(tokens - done, SPAN)
            is_live, first_slot = within < count, (first_row + done) * VALUE_HEADS + head
            rows, slot = qkv + (first_row + done) * WIDTH, within * VALUE_HEADS
            at = rows + head // GROUP * KEY_DIM + (within[:, None] * WIDTH + key)
            q = tl.load(at, mask=is_live[:, None] & has_key, other=0.0)
            k = tl.load(at + HEADS * KEY_DIM, mask=is_live[:, None] & has_key, other=0.0)
            values = rows + 2 * HEADS * KEY_DIM + head * VALUE_DIM
            has_result = has_value & is_live[None, :]
            v = tl.load(values + (within[None, :] * WIDTH + value), mask=has_result, other=0.0)
            both = matrices + first_slot * (2 * SPAN) + (slot[None, :] * 2 * SPAN + within[:, None])
            t = tl.load(both, mask=is_live[None, :], other=0.0)
            p = tl.load(both + SPAN, mask=is_live[None, :], other=0.0)
            g = tl.load(log_decays + first_slot + slot, mask=is_live, other=0.0)
            last = tl.load(log_decays + first_slot + (count - 1) * VALUE_HEADS)

            kept = tl.exp(g)[None, :]
            known = _times(state, tl.trans(k), zeros, WIDEN) * kept
            # Only a matmul's operands are loaded ahead, so `v` passes through one.
            same = tl.where(within[:, None] == within[None, :], 1.0, 0.0).to(v.dtype)
            updates = _times(_times(v, same, -known, WIDEN), t, zeros, WIDEN)
            result = _times(updates, p, _times(state, tl.trans(q), zeros, WIDEN) * kept, WIDEN)
            to = out + first_slot * VALUE_DIM + (slot[None, :] * VALUE_DIM + value)
            tl.store(to, result, mask=has_result)
            if (done < snapshot) & (snapshot <= done + SPAN):
                there = tl.load(log_decays + first_slot + (snapshot - done - 1) * VALUE_HEADS)
                taken = _state_after(snapshot - done, state, updates, k, g, there, WIDEN)
                copy = state_at(pages, block_stride, tables + table + BLOCKS, number, has_key, PAGE)
                tl.store(copy + value, taken, mask=inside)
            state = _state_after(count, state, updates, k, g, last, WIDEN)
        own = state_at(pages, block_stride, tables + table, number, has_key, PAGE)
        tl.store(own + value, state, mask=inside)
