"""The inner loop of every matmul with packed weights, laid out as `packing.py` says.

A program widens a unit of codes in its registers and multiplies it at once. The codes are the left
operand, which Hopper takes from registers, and which leaves the narrow side to a small batch.

The scale goes on a unit's sums, not on its weights. That rounds nothing, and is less work for a
small batch. It also makes Hopper finish each `wgmma` within its turn of the loop: if one is left
running, ptxas before 13.3 either serialises them all or overwrites the registers that it reads.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.packing import ZERO_MASK, DeviceMatrix

_ZERO_MASK = tl.constexpr(ZERO_MASK)


@triton.jit
def scale_and_zero(
    unit: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    unit_groups: tl.tensor,
    GROUP_UNITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of one unit, as columns: float32 and int32."""
    group = unit // GROUP_UNITS if unit_groups is None else tl.load(unit_groups + unit)
    at = group * outputs + output
    word = tl.load(words + at, mask=output < outputs, other=0)
    if scales is None:
        scale = (word & ~_ZERO_MASK).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(scales + at, mask=output < outputs, other=0.0)
    return scale[:, None], (word & _ZERO_MASK)[:, None]


@triton.jit
def _halves(
    pairs: tl.tensor, MASK: tl.constexpr, EXPONENT: tl.constexpr, INTERPRETED: tl.constexpr
) -> tl.tensor:
    """`half & MASK | EXPONENT` for both halves of each int32, along a new last axis."""
    if INTERPRETED:
        return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)) & MASK | EXPONENT
    # one instruction, where the compiler would take four
    low, high = tl.inline_asm_elementwise(
        "{ .reg .b32 both; lop3.b32 both, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, both; }",
        "=h,=h,r,r,r",
        [pairs, tl.full([], MASK * 0x10001, tl.int32), tl.full([], EXPONENT * 0x10001, tl.int32)],
        (tl.int16, tl.int16),
        is_pure=True,
        pack=1,
    )
    return tl.join(low, high)


@triton.jit
def centered(
    packed: tl.tensor,
    zero: tl.tensor,
    BITS: tl.constexpr,
    PART: tl.constexpr,
    DTYPE: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """`[outputs, unit]`: that `PART` of each byte of the int32s `packed`, less `zero`.

    Every `DTYPE` holds the result exactly. Under the right exponent an integer reads as a power of
    two plus itself, which is much quicker than a conversion.
    """
    MASK: tl.constexpr = (1 << BITS) - 1
    pairs = tl.join(packed >> (PART * BITS), packed >> (PART * BITS + 8))
    if tl.float32 == DTYPE or (tl.bfloat16 == DTYPE and BITS == 8):
        codes = tl.join(pairs, pairs >> 16) & MASK | 0x4B000000
        offset = (zero | 0x4B000000).to(tl.float32, bitcast=True)
    else:
        EXPONENT: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
        codes = _halves(pairs, MASK, EXPONENT, INTERPRETED)
        offset = (zero | EXPONENT).to(tl.int16).to(DTYPE, bitcast=True)
    # Neither order moves anything on the GPU that it is for: each code stays in its thread.
    codes = codes.reshape(packed.shape[0], 4, packed.shape[1] // 4, 2, 2)
    codes = codes.permute(0, 2, 1, 3, 4) if FOURS else codes.permute(0, 2, 3, 1, 4)
    codes = codes.reshape(packed.shape[0], packed.shape[1] * 4).to(offset.dtype, bitcast=True)
    if INTERPRETED:  # it would do bfloat16's arithmetic on the bit patterns
        return codes.to(tl.float32) - offset.to(tl.float32)
    return (codes - offset).to(DTYPE)


@triton.jit
def packed_sums(
    rows: tl.tensor,
    live: tl.tensor,
    inputs: tl.tensor,
    output: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    unit_groups: tl.tensor,
    outputs: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """`[output, rows]`, over the slices from `begin` to `end`. `rows` points at each token."""
    PARTS: tl.constexpr = 8 // BITS
    ONE_GROUP: tl.constexpr = unit_groups is None and GROUP_UNITS % PARTS == 0  # in each slice
    OUTPUTS: tl.constexpr = output.shape[0]
    TOKENS: tl.constexpr = rows.shape[0]
    within = tl.arange(0, UNIT)
    tile = codes + output[:, None] * (UNIT // 4) + tl.arange(0, UNIT // 4)[None, :]
    sums = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
    for index in range(begin, end):
        at = tile + tl.cast(index, tl.int64) * outputs * (UNIT // 4)
        packed = tl.load(at, mask=(output < outputs)[:, None], other=0)
        for part in tl.static_range(PARTS):
            unit = index * PARTS + part
            column = (unit * UNIT + within)[:, None]
            inside = live[None, :] & (column < inputs)
            values = tl.load(rows[None, :] + column, mask=inside, other=0.0)
            if FOURS:  # the inputs in the order that the codes will have
                values = values.reshape(UNIT // 16, 2, 4, 2, TOKENS).permute(0, 2, 1, 3, 4)
                values = values.reshape(UNIT, TOKENS)
            if part == 0 or not ONE_GROUP:
                scale, zero = scale_and_zero(
                    unit, output, outputs, words, scales, unit_groups, GROUP_UNITS
                )
                unscaled = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
            weights = centered(packed, zero, BITS, part, values.dtype, FOURS, INTERPRETED)
            unscaled = tl.dot(weights, values.to(weights.dtype), unscaled, input_precision="ieee")
            if part == PARTS - 1 or not ONE_GROUP:
                sums += unscaled * scale
    return sums


def has_wgmma(device: Device) -> bool:
    """Or its successor. Only those GPUs have so much shared memory."""
    return device.shared_bytes > 200 << 10


def takes_fours(device: Device, dtype: torch.dtype) -> bool:
    """Before Hopper, Triton gives a thread four neighbouring inputs, and not two pairs."""
    return dtype.itemsize == 2 and not has_wgmma(device)


def matrix_arguments(matrix: DeviceMatrix) -> dict[str, Any]:
    return {
        "codes": matrix.codes.view(torch.int32),
        "words": matrix.words,
        "scales": matrix.scales,
        "unit_groups": matrix.unit_groups,
        "outputs": matrix.outputs,
        "GROUP_UNITS": matrix.group_units,
        "BITS": matrix.bits,
        "UNIT": matrix.unit,
    }
