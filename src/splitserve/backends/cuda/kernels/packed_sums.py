"""The inner loop of every matmul with packed weights, laid out as `packing.py` says.

A program widens a unit of codes in its registers and multiplies it at once. The codes are the left
operand, which Hopper takes from registers, and which leaves the narrow side to a small batch.

The scale goes on a unit's sums, not on its weights. That rounds nothing, and is less work for a
small batch. It also makes Hopper finish each `wgmma` within its turn of the loop: if one is left
running, ptxas before 13.3 either serialises them all or overwrites the registers that it reads.

A format with offsets is the exception, and so are short blocks with many tokens, where the sums
outnumber the weights. There each weight is computed in float32 and then rounded.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.blocks import block_factors, block_levels
from splitserve.backends.cuda.kernels.widening import centered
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
def widened_unit(
    packed: tl.tensor,
    index: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    unit_groups: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    BITS: tl.constexpr,
    PART: tl.constexpr,
    FORMAT: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """`[output, unit]` in float32: the weights of that `PART` of the slice `index`."""
    if FORMAT is None:
        scale, zero = scale_and_zero(
            index * (8 // BITS) + PART, output, outputs, words, scales, unit_groups, GROUP_UNITS
        )
        weights = centered(packed, zero, BITS, PART, tl.float32, FOURS, INTERPRETED) * scale
    else:
        weights = block_levels(
            *(packed, index, output, outputs, words),
            *(BITS, PART, FORMAT, tl.float32, FOURS, INTERPRETED),
        )
        weights *= block_factors(
            *(index, output, outputs, words, unit_groups),
            *(GROUP_UNITS, BITS, PART, FORMAT),
        )
        if FORMAT.has_offsets:
            weights += block_factors(
                *(index, output, outputs, words, unit_groups),
                *(GROUP_UNITS, BITS, PART, FORMAT, True),
            )
    return weights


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
    FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """`[output, rows]`, over the slices from `begin` to `end`. `rows` points at each token."""
    PARTS: tl.constexpr = 8 // BITS
    ONE_GROUP: tl.constexpr = unit_groups is None and GROUP_UNITS % PARTS == 0  # in each slice
    OUTPUTS: tl.constexpr = output.shape[0]
    TOKENS: tl.constexpr = rows.shape[0]
    ON_WEIGHTS: tl.constexpr = FORMAT is not None and (
        FORMAT.has_offsets or (PARTS > 1 and TOKENS > 2 * UNIT)
    )
    within = tl.arange(0, UNIT)
    tile = codes + output[:, None] * (UNIT // 4) + tl.arange(0, UNIT // 4)[None, :]
    sums = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
    # Unless a loop names its stages, Triton loads ahead only what goes into a product.
    for index in tl.range(begin, end, num_stages=None if FORMAT is None else STAGES):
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
            if part == 0 or not (ONE_GROUP or ON_WEIGHTS):
                unscaled = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
            if FORMAT is None:
                if part == 0 or not ONE_GROUP:
                    scale, zero = scale_and_zero(
                        unit, output, outputs, words, scales, unit_groups, GROUP_UNITS
                    )
                weights = centered(packed, zero, BITS, part, values.dtype, FOURS, INTERPRETED)
            elif ON_WEIGHTS:
                weights = widened_unit(
                    *(packed, index, output, outputs, words, scales, unit_groups),
                    *(GROUP_UNITS, BITS, part, FORMAT, FOURS, INTERPRETED),
                ).to(tl.float32 if INTERPRETED else values.dtype)
            else:
                scale = block_factors(
                    *(index, output, outputs, words, unit_groups),
                    *(GROUP_UNITS, BITS, part, FORMAT),
                )
                weights = block_levels(
                    *(packed, index, output, outputs, words),
                    *(BITS, part, FORMAT, values.dtype, FOURS, INTERPRETED),
                )
            unscaled = tl.dot(weights, values.to(weights.dtype), unscaled, input_precision="ieee")
            if part == PARTS - 1 or not (ONE_GROUP or ON_WEIGHTS):
                sums += unscaled if ON_WEIGHTS else unscaled * scale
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
        "FORMAT": matrix.format,
    }
