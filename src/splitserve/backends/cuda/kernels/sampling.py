"""`Backend.sample` with no sorting.

The top-k limit is found by bisection. For top-p, take the token that wins with noise, and check
whether it stays. If not, no token that scores as low does either, so try again above it. The
noise is fixed, so this ends at exactly the defined token, and nearly always in the first round.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.rows import known_token
from splitserve.backends.cuda.kernels.tiles import parts, tile_of

NO_TOKEN = -2  # written for a row that has none

# One row's. `scale` is 1 / temperature, and 0 for greedy; `top_k` is 0 for no limit.
# `min_p_gap` is how far below the best a logit may be under min-p.
SAMPLING_PARAMS = np.dtype(
    [("scale", "f4"), ("top_p", "f4"), ("top_k", "i4"), ("key", "u4", 2), ("min_p_gap", "f4")]
)
# One row's penalties. `seen` bounds its (token, times in the output) pairs, each token once.
# `pending` is the last token as `known_token` takes it, or 0 if the pairs include that already.
PENALTY = np.dtype(
    [
        ("row", "i4"),
        ("seen", "i4", 2),
        ("pending", "i4"),
        ("repetition", "f4"),
        ("presence", "f4"),
        ("frequency", "f4"),
    ]
)

_NO_TOKEN = tl.constexpr(NO_TOKEN)


@triton.jit
def _load_float(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.float32, bitcast=True)


@triton.jit
def _penalised(score: tl.tensor, times: tl.tensor, params: tl.tensor) -> tl.tensor:
    repetition = _load_float(params + 4)
    score = tl.where(score > 0, score / repetition, score * repetition)
    cost = _load_float(params + 5) + _load_float(params + 6) * times
    return score - tl.where(times > 0, cost, 0.0)


@triton.jit
def _apply_penalties(
    logits: tl.tensor,
    penalties: tl.tensor,
    seen: tl.tensor,
    sampled: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    params = penalties + 7 * tl.program_id(0)
    scores = logits + tl.load(params).to(tl.int64) * VOCAB
    end = tl.load(params + 2)
    pending = tl.load(params + 3)
    last = tl.where(pending < 0, known_token(pending, sampled), -1)
    is_new = last >= 0
    for first in range(tl.load(params + 1), end, COLUMNS):
        pair = first + tl.arange(0, COLUMNS)
        token = tl.load(seen + 2 * pair, mask=pair < end, other=0)
        is_last = ((token == last) & (pair < end)).to(tl.int32)
        times = tl.load(seen + 2 * pair + 1, mask=pair < end, other=0) + is_last
        score = tl.load(scores + token, mask=pair < end, other=0.0)
        tl.store(scores + token, _penalised(score, times, params), mask=pair < end)
        is_new &= tl.sum(is_last, 0) == 0
    if is_new:
        tl.store(scores + last, _penalised(tl.load(scores + last), 1, params))


def apply_penalties(
    device: Device, logits: Tensor, penalties: Tensor, seen: Tensor, last: Tensor
) -> None:
    """`penalties` holds `PENALTY` records as int32s, and `last` the last step's tokens."""
    device.launch(
        _apply_penalties,
        (len(penalties),),
        *(logits, penalties, seen, last),
        VOCAB=logits.shape[1],
        COLUMNS=1024,
    )


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel(token: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    """`noise.gumbel` in float32, which needs care at both ends of the uniform's range."""
    bits = _mix(_mix(token.to(tl.uint32) ^ key_low) + key_high) >> 1
    u = (bits.to(tl.float32) + 0.5) * 4.656612873077393e-10
    rest = ((bits ^ 0x7FFFFFFF).to(tl.float32) + 0.5) * 4.656612873077393e-10
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(rest)))


@triton.jit
def _ordered_bits(score: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _scaled(score: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """With the best at 0, no temperature is so small that the noise is lost in rounding."""
    return tl.where(score == best, 0.0, score - best) * scale


@triton.jit
def _top_k_floor(
    scores: tl.tensor,
    top_k: tl.tensor,
    best: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The least `_ordered_bits` that stays."""
    low = tl.full(top_k.shape, -0x7F800000, tl.int64)  # minus infinity
    high = tl.where(top_k > 0, _ordered_bits(best).to(tl.int64), low)
    while tl.max(high - low) > 0:
        middle = (low + high + 1) >> 1
        above = tl.full([top_k.shape[0], COLUMNS], 0, tl.int32)
        for first in range(0, VOCAB, COLUMNS):
            token = (first + tl.arange(0, COLUMNS))[None, :]
            score = tl.load(scores + token, mask=token < VOCAB, other=float("-inf"))
            above += (_ordered_bits(score) >= middle.to(tl.int32)).to(tl.int32)
        count = tl.sum(above, 1)[:, None]
        is_open = low < high
        low = tl.where(is_open & (count >= top_k), middle, low)
        high = tl.where(is_open & (count <= top_k), tl.maximum(middle - 1, low), high)
    return low.to(tl.int32)


@triton.jit
def _winner(
    scores: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The token that wins with noise, of those from `floor` up."""
    key_low = tl.load(keys).to(tl.uint32, bitcast=True)
    key_high = tl.load(keys + 1).to(tl.uint32, bitcast=True)
    leading = tl.full([floor.shape[0], COLUMNS], float("-inf"), tl.float32)
    leader = tl.full([floor.shape[0], COLUMNS], 0, tl.int32)
    for first in range(0, VOCAB, COLUMNS):
        token = (first + tl.arange(0, COLUMNS))[None, :]
        score = tl.load(scores + token, mask=token < VOCAB, other=float("-inf"))
        noisy = _scaled(score, best, scale) + gumbel(token, key_low, key_high)
        leads = (noisy > leading) & (_ordered_bits(score) >= floor)
        leading = tl.where(leads, noisy, leading)
        leader = tl.where(leads, token, leader)
    return tl.min(tl.where(leading == tl.max(leading, 1)[:, None], leader, VOCAB - 1), 1)[:, None]


@triton.jit
def _mass(
    scores: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The unnormalised probability of the tokens from `floor` up."""
    mass = tl.full([floor.shape[0], COLUMNS], 0.0, tl.float32)
    for first in range(0, VOCAB, COLUMNS):
        token = (first + tl.arange(0, COLUMNS))[None, :]
        score = tl.load(scores + token, mask=token < VOCAB, other=float("-inf"))
        mass += tl.where(_ordered_bits(score) >= floor, tl.exp(_scaled(score, best, scale)), 0.0)
    return tl.sum(mass, 1)[:, None]


@triton.jit(do_not_specialize=["count"])
def _sample(
    sampled: tl.tensor,
    logits: tl.tensor,
    sampling_params: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    place = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    row = tl.minimum(place, count - 1)
    scores = logits + row.to(tl.int64) * VOCAB
    leading = tl.full([ROWS, COLUMNS], float("-inf"), tl.float32)
    leader = tl.full([ROWS, COLUMNS], 0, tl.int32)
    for first in range(0, VOCAB, COLUMNS):
        token = (first + tl.arange(0, COLUMNS))[None, :]
        score = tl.load(scores + token, mask=token < VOCAB, other=float("-inf"))
        # NaN becomes an unbeatable score, for a token that wins every tie.
        leader = tl.where(score != score, _NO_TOKEN, tl.where(score > leading, token, leader))
        leading = tl.where(score != score, float("inf"), tl.maximum(score, leading))
    best = tl.max(leading, 1)[:, None]
    answer = tl.min(tl.where(leading == best, leader, VOCAB), 1)[:, None]
    answer = tl.where(best == float("-inf"), _NO_TOKEN, answer)

    params = sampling_params + 6 * row
    scale = _load_float(params)
    top_p = _load_float(params + 1)
    is_open = (scale > 0) & (answer >= 0)
    floor = _top_k_floor(scores, tl.where(is_open, tl.load(params + 2), 0), best, VOCAB, COLUMNS)
    min_p_gap = _load_float(params + 5)
    floor = tl.where(
        min_p_gap < float("inf"), tl.maximum(floor, _ordered_bits(best - min_p_gap)), floor
    )
    has_top_p = tl.max((is_open & (top_p < 1)).to(tl.int32)) > 0
    limit = top_p
    if has_top_p:
        limit *= _mass(scores, floor, best, scale, VOCAB, COLUMNS)
    while tl.max(is_open.to(tl.int32)) > 0:
        winner = _winner(scores, floor, best, scale, params + 3, VOCAB, COLUMNS)
        answer = tl.where(is_open, winner, answer)
        is_open &= top_p < 1
        if has_top_p:
            floor = _ordered_bits(tl.load(scores + winner)) + 1
            is_open &= _mass(scores, floor, best, scale, VOCAB, COLUMNS) >= limit
    tl.store(sampled + place, answer, mask=place < count)


def sample(device: Device, sampled: Tensor, logits: Tensor, sampling_params: Tensor) -> None:
    """`sampling_params` holds a `SAMPLING_PARAMS` record for each row of `logits`, as int32s."""
    count, vocab = logits.shape
    tile = tile_of(vocab, 8192)
    device.launch(
        _sample,
        (parts(count, tile.rows),),
        *(sampled, logits, sampling_params, count),
        VOCAB=vocab,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        num_warps=16,
    )
