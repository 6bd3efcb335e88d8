"""`Backend.sample` from rule 3 on, with no sorting.

`_summarise` spreads a row over many programs, and reduces each group of 64 tokens to a few numbers.
`_sample` takes a row in one program, and reads again only the groups that can change its answer.

For top-p, take the token that wins with noise, and check whether it stays. If not, no token that
scores as low does either, so try again above it. The noise is fixed, so this ends at exactly the
defined token, and nearly always in the first round.

Limits on scores are compared as `_ordered_bits`. A floor is the least that stays.

On a GPU a program has one row, and what belongs to the row is a scalar. The interpreter's time goes
by programs, so there one takes several short rows, as a last axis of every value.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.tiles import parts, power_of_two, tile_of

NO_TOKEN = -2  # written for a row that has none

SAMPLING_PARAMS = np.dtype(
    [
        ("scale", "f4"),  # 1 / temperature, and 0 for greedy
        ("top_p", "f4"),
        ("top_k", "i4"),  # 0 for no limit
        ("min_p_gap", "f4"),  # how far below the best a logit may be
        ("key", "u8"),
        ("repetition", "f4"),
        ("presence", "f4"),
        ("frequency", "f4"),
    ],
    align=True,
)
PARAMS_WORDS = tl.constexpr(SAMPLING_PARAMS.itemsize // 4)

# How far `noise_bound` can be above the noise, which is 3.16, with room for rounding.
NOISE_SLACK = tl.constexpr(3.2)

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_GROUP = tl.constexpr(64)
# A row's workspace has these for each group. 1 to 3 are scaled as if its best were the row's.
#   0  the `_ordered_bits` of its best score, or `_NAN`
#   1  its unnormalised probability
#   2  its largest score plus `noise_bound`
#   3  the `_ordered_bits` of the token that has that
#   4  room for a list of groups
_FIELDS = tl.constexpr(5)
_NAN = tl.constexpr(0x7FFFFFFF)
_LOWEST = tl.constexpr(-0x7F7FFFFF)  # of any finite score
_SMALL_TOP_K = tl.constexpr(128)  # leaves so few groups that only they are given noise


@triton.jit
def load_float(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def random_bits(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    key_low = tl.load(key).to(tl.uint32, bitcast=True)
    key_high = tl.load(key + 1).to(tl.uint32, bitcast=True)
    return _mix(_mix(token.to(tl.uint32) ^ key_low) + key_high) >> 1


@triton.jit
def gumbel(bits: tl.tensor) -> tl.tensor:
    """`noise.gumbel` in float32, which needs care at both ends of the uniform's range."""
    u = (bits.to(tl.float32) + 0.5) * 4.656612873077393e-10
    rest = ((bits ^ 0x7FFFFFFF).to(tl.float32) + 0.5) * 4.656612873077393e-10
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(rest)))


@triton.jit
def noise_bound(bits: tl.tensor) -> tl.tensor:
    """At least `gumbel`, and far cheaper: `-log(u)`, with a float's bits for its logarithm."""
    log_2 = (bits.to(tl.float32) + 0.5).to(tl.int32, bitcast=True) - ((127 + 31) << 23)
    return log_2.to(tl.float32) * (-0.6931471805599453 / (1 << 23))


@triton.jit
def _ordered_bits(score: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score_of(bits: tl.tensor) -> tl.tensor:
    size = tl.abs(bits).to(tl.float32, bitcast=True)
    return tl.where(bits < 0, -size, size)


@triton.jit
def _scaled(score: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """With the best at 0, no temperature is so small that the noise is lost in rounding."""
    return tl.where(score == best, 0.0, score - best) * scale


@triton.jit
def _program_rows(program: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Spare places repeat the last row, and so write what it writes."""
    return program if ROWS == 1 else tl.minimum(program * ROWS + tl.arange(0, ROWS), count - 1)


@triton.jit
def _most(of_rows: tl.tensor) -> tl.tensor:
    return of_rows.to(tl.int32) if len(of_rows.shape) == 0 else tl.max(of_rows.to(tl.int32), 0)


@triton.jit
def _new_axis(SIZE: tl.constexpr, before: tl.tensor) -> tl.tensor:
    index = tl.arange(0, SIZE)
    for _ in tl.static_range(len(before.shape)):
        index = tl.expand_dims(index, -1)
    return index


@triton.jit
def _has_noisy_summary(params: tl.tensor) -> tl.tensor:
    top_k = tl.load(params + 2)
    return (load_float(params) > 0) & ((top_k == 0) | (top_k > _SMALL_TOP_K))


@triton.jit
def _load_groups(scores: tl.tensor, group: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """Tokens and their scores. The first axis runs within a group."""
    token = _new_axis(_GROUP, group) + group * _GROUP
    return token, tl.load(scores + token, mask=token < VOCAB, other=float("-inf"))


@triton.jit(do_not_specialize=["count"])
def _summarise(
    workspace: tl.tensor,
    logits: tl.tensor,
    sampling_params: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = _program_rows(tl.program_id(1), count, ROWS)
    group = tl.program_id(0) * AT_ONCE + _new_axis(AT_ONCE, row)
    token, score = _load_groups(logits + row.to(tl.int64) * VOCAB, group, VOCAB)
    bits = tl.where(score != score, _NAN, _ordered_bits(score))
    top = tl.max(bits, 0)
    summary = workspace + row * (_FIELDS * GROUPS) + group
    tl.store(summary, top)
    params = sampling_params + PARAMS_WORDS * row
    if _most(_has_noisy_summary(params)) > 0:
        scaled = _scaled(score, _score_of(top), load_float(params))
        tl.store(summary + GROUPS, tl.sum(tl.exp(scaled), 0).to(tl.int32, bitcast=True))
        noisy = scaled + noise_bound(random_bits(token, params + 4))
        leading = tl.max(noisy, 0)
        tl.store(summary + 2 * GROUPS, leading.to(tl.int32, bitcast=True))
        tl.store(summary + 3 * GROUPS, tl.max(tl.where(noisy == leading, bits, -_NAN), 0))


@triton.jit
def _list_groups(listed: tl.tensor, tops: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Write the groups that reach `floor`, in order, and return how many there are."""
    ends = tl.cumsum((tops >= floor).to(tl.int32), 0)
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(listed + ends - 1, _new_axis(tops.shape[0], floor), mask=tops >= floor)
    tl.debug_barrier()
    return tl.sum((tops >= floor).to(tl.int32), 0)


@triton.jit
def _load_listed(
    scores: tl.tensor, listed: tl.tensor, length: tl.tensor, place: tl.tensor, VOCAB: tl.constexpr
) -> tl.tuple:
    return _load_groups(scores, tl.load(listed + place, mask=place < length, other=VOCAB), VOCAB)


@triton.jit
def _top_k_bound(tops: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A floor that `top_k` groups reach, and so as many tokens. Its top 16 bits are enough."""
    bound = tl.zeros_like(top_k) - 0x8000
    for bit in range(16):
        trial = bound + (0x8000 >> bit)
        bound = tl.where(tl.sum(((tops >> 16) >= trial).to(tl.int32), 0) >= top_k, trial, bound)
    return bound << 16


@triton.jit
def _count_from_eighths(
    scores: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    floor: tl.tensor,
    shift: tl.tensor,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """For each `i` below 8, the number of tokens from `floor + (i << shift)` up."""
    tl.static_assert(VOCAB < 255 * AT_ONCE * _GROUP)
    place = _new_axis(AT_ONCE, floor) + tl.zeros_like(floor)
    counters = tl.zeros_like(_new_axis(_GROUP, place) + place).to(tl.int64)  # a byte for each `i`
    for first in range(0, _most(length), AT_ONCE):
        bits = _ordered_bits(_load_listed(scores, listed, length, first + place, VOCAB)[1])
        above = bits.to(tl.uint32, bitcast=True) - floor.to(tl.uint32, bitcast=True)
        eighth = tl.minimum(above >> shift.to(tl.uint32), 7).to(tl.int64)
        counters += tl.where(bits >= floor, 0x0101010101010101 >> (56 - 8 * eighth), 0)
    even = tl.sum(counters & 0x00FF00FF00FF00FF, 0)
    odd = tl.sum((counters >> 8) & 0x00FF00FF00FF00FF, 0)
    i = _new_axis(8, place)
    return tl.sum(((tl.where(i % 2 == 0, even, odd) >> (i // 2 * 16)) & 0xFFFF).to(tl.int32), 1)


@triton.jit
def _top_k_floor(
    scores: tl.tensor,
    listed: tl.tensor,
    tops: tl.tensor,
    floor: tl.tensor,
    top_k: tl.tensor,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """Raise `floor` until it leaves only the top k and their ties, three bits at a time."""
    is_open = top_k > 0
    floor = tl.where(is_open, tl.maximum(floor, _top_k_bound(tops, top_k)), floor)
    length = _list_groups(listed, tops, floor)
    span = tl.max(tops, 0).to(tl.int64) - floor
    shift = tl.sum(((span >> _new_axis(32, span)) >= 8).to(tl.int32), 0)
    while _most(is_open) > 0:
        counts = _count_from_eighths(scores, listed, length, floor, shift, VOCAB, AT_ONCE)
        eighth = tl.maximum(tl.sum((counts >= top_k).to(tl.int32), 0) - 1, 0)
        left = tl.sum(tl.where(_new_axis(8, eighth) == eighth, counts, 0), 0)
        floor = tl.where(is_open, (floor + (eighth.to(tl.int64) << shift)).to(tl.int32), floor)
        is_open &= (left > top_k) & (shift > 0)
        shift = tl.maximum(shift - 3, 0)
    return floor


@triton.jit
def _winner(
    scores: tl.tensor,
    listed: tl.tensor,
    tops: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    params: tl.tensor,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """The token that wins with noise, of those from `floor` up."""
    length = _list_groups(listed, tops, floor)
    place = _new_axis(AT_ONCE, floor) + tl.zeros_like(floor)
    leader = tl.zeros_like(_new_axis(_GROUP, place) + place)
    leading = tl.full(leader.shape, float("-inf"), tl.float32)
    for first in range(0, _most(length), AT_ONCE):
        token, score = _load_listed(scores, listed, length, first + place, VOCAB)
        noisy = _scaled(score, best, load_float(params)) + gumbel(random_bits(token, params + 4))
        leads = (noisy > leading) & (_ordered_bits(score) >= floor)
        leading = tl.where(leads, noisy, leading)
        leader = tl.where(leads, token, leader)
    is_first = leading == tl.max(tl.max(leading, 0), 0)
    return tl.min(tl.min(tl.where(is_first, leader, VOCAB - 1), 0), 0)


@triton.jit
def _mass(
    scores: tl.tensor,
    listed: tl.tensor,
    tops: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """The unnormalised probability of the tokens from `floor` up."""
    length = _list_groups(listed, tops, floor)
    place = _new_axis(AT_ONCE, floor) + tl.zeros_like(floor)
    mass = tl.zeros_like(_new_axis(_GROUP, place) + place).to(tl.float32)
    for first in range(0, _most(length), AT_ONCE):
        score = _load_listed(scores, listed, length, first + place, VOCAB)[1]
        mass += tl.where(_ordered_bits(score) >= floor, tl.exp(_scaled(score, best, scale)), 0.0)
    return tl.sum(tl.sum(mass, 0), 0)


@triton.jit
def _sample_with_noise(
    scores: tl.tensor,
    summary: tl.tensor,
    listed: tl.tensor,
    tops: tl.tensor,
    top: tl.tensor,
    params: tl.tensor,
    is_open: tl.tensor,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """The token of each row that `is_open`."""
    GROUPS: tl.constexpr = tops.shape[0]
    best, scale, top_p = _score_of(top), load_float(params), load_float(params + 1)
    gap = load_float(params + 3)
    floor = tl.where(gap < float("inf"), tl.maximum(_ordered_bits(best - gap), _LOWEST), _LOWEST)
    top_k = tl.where(is_open, tl.load(params + 2), 0)
    if _most(top_k) > 0:
        floor = _top_k_floor(scores, listed, tops, floor, top_k, VOCAB, AT_ONCE)

    is_summarised = _has_noisy_summary(params)
    has_summary = tops >= tl.where(is_summarised, _LOWEST, _NAN)
    offset = _scaled(_score_of(tops), best, scale)
    masses = tl.load(summary + GROUPS, mask=has_summary, other=0).to(tl.float32, bitcast=True)
    noisy = tl.load(summary + 2 * GROUPS, mask=has_summary, other=0).to(tl.float32, bitcast=True)
    noisy = tl.where(has_summary, noisy + offset, float("inf"))
    leaders = tl.load(summary + 3 * GROUPS, mask=has_summary, other=-_NAN)
    total = tl.sum(tl.where(has_summary, masses * tl.exp(offset), 0.0), 0)
    is_cut = is_open & (top_p < 1) & ((floor > _LOWEST) | (is_summarised == 0))
    if _most(is_cut) > 0:
        left = _mass(scores, listed, tops, floor, best, scale, VOCAB, AT_ONCE)
        total = tl.where(is_cut, left, total)

    answer = tl.zeros_like(top)
    while _most(is_open) > 0:
        # A group can't win if it is far behind a leader that stays, or behind the best, at 0.
        to_beat = tl.max(tl.where(leaders >= floor, noisy, 0.0), 0) - NOISE_SLACK
        in_reach = tl.where(noisy >= to_beat, tops, -_NAN)
        winner = _winner(scores, listed, in_reach, floor, best, params, VOCAB, (AT_ONCE + 3) // 4)
        answer = tl.where(is_open, winner, answer)
        floor = _ordered_bits(tl.load(scores + winner)) + 1
        is_open &= (top_p < 1) & (floor <= top)
        if _most(is_open) > 0:
            above = _mass(scores, listed, tops, floor, best, scale, VOCAB, AT_ONCE)
            is_open &= above >= top_p * total
    return answer


@triton.jit(do_not_specialize=["count"])
def _sample(
    sampled: tl.tensor,
    workspace: tl.tensor,
    logits: tl.tensor,
    sampling_params: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = _program_rows(tl.program_id(0), count, ROWS)
    scores, params = logits + row.to(tl.int64) * VOCAB, sampling_params + PARAMS_WORDS * row
    group, own = _new_axis(GROUPS, row), workspace + row * (_FIELDS * GROUPS)
    tops = tl.load(own + group, mask=group < (VOCAB + _GROUP - 1) // _GROUP, other=_LOWEST - 1)
    top = tl.max(tops, 0)
    has_token = (top >= _LOWEST) & (top != _NAN)

    token, score = _load_groups(scores, tl.min(tl.where(tops == top, group, GROUPS), 0), VOCAB)
    answer = tl.min(tl.where(_ordered_bits(score) == top, token, VOCAB - 1), 0)
    is_random = has_token & (load_float(params) > 0)
    if _most(is_random) > 0:
        drawn = _sample_with_noise(
            scores, own + group, own + 4 * GROUPS, tops, top, params, is_random, VOCAB, AT_ONCE
        )
        answer = tl.where(is_random, drawn, answer)
    tl.store(sampled + row, tl.where(has_token, answer, _NO_TOKEN))


def new_workspace(device: Device, max_rows: int, vocab_size: int) -> Tensor:
    least = 1 if device.interpreted else 512  # a group for each thread
    groups = max(power_of_two(parts(vocab_size, _GROUP.value)), least)
    return torch.zeros(max_rows, _FIELDS.value, groups, dtype=torch.int32, device=device.place)


def sample(
    device: Device, sampled: Tensor, workspace: Tensor, logits: Tensor, sampling_params: Tensor
) -> None:
    """`sampling_params` holds a `SAMPLING_PARAMS` record for each row of `logits`, as int32s."""
    (count, vocab), groups = logits.shape, workspace.shape[2]
    rows = min(tile_of(groups, 512).rows, power_of_two(count))
    arguments = (workspace, logits, sampling_params, count)
    sizes = {"VOCAB": vocab, "GROUPS": groups, "ROWS": rows}
    at_once = min(groups, 64)
    grid = (parts(vocab, at_once * _GROUP.value), parts(count, rows))
    device.launch(_summarise, grid, *arguments, **sizes, AT_ONCE=at_once, num_warps=8)
    at_once = min(groups, 128)
    device.launch(_sample, grid[1:], sampled, *arguments, **sizes, AT_ONCE=at_once, num_warps=16)
