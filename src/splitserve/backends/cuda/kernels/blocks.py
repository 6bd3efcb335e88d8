"""The levels and the scales of one unit of a matrix that has a `BlockFormat`."""

import triton
import triton.language as tl

from splitserve.backends.cuda.kernels.widening import centered, looked_up, small_floats


@triton.jit
def block_levels(
    packed: tl.tensor,
    index: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    BITS: tl.constexpr,
    PART: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """`[output, unit]`, of that `PART` of the slice `index`, whose codes are `packed`."""
    HIGH: tl.constexpr = FORMAT.high_bits
    ZERO: tl.constexpr = FORMAT.zero
    if FORMAT.is_float:
        levels = small_floats(packed, BITS, PART, DTYPE, FOURS, INTERPRETED)
    elif FORMAT.table != 0:
        entries = looked_up(packed, FORMAT, PART, INTERPRETED)
        levels = centered(entries, ZERO, 8, 0, DTYPE, FOURS, INTERPRETED)
    elif HIGH != 0:
        HALF: tl.constexpr = packed.shape[1] // 2
        at, word = words + 2 * index * outputs + output, tl.arange(0, 2 * HALF)[None, :]
        first = tl.load(at, mask=output < outputs, other=0)[:, None]
        second = tl.load(at + outputs, mask=output < outputs, other=0)[:, None]
        high = tl.where(word < HALF, first, second) >> (word % HALF * (8 // BITS) + PART) * HIGH
        LOW: tl.constexpr = ((1 << BITS) - 1) * 0x01010101
        codes = packed >> PART * BITS & LOW | high << BITS & ~LOW
        levels = centered(codes, ZERO, BITS + HIGH, 0, DTYPE, FOURS, INTERPRETED)
    else:
        levels = centered(packed, ZERO, BITS, PART, DTYPE, FOURS, INTERPRETED)
    return levels


@triton.jit
def _as_float(bits: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """From the lowest bits of int32s."""
    TYPE: tl.constexpr = FACTOR.dtype
    if TYPE == "float32":
        value = bits.to(tl.float32, bitcast=True)
    elif TYPE == "float16":
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "bfloat16":
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif TYPE == "int8":
        value = bits.to(tl.int8).to(tl.float32)
    elif TYPE == "float8_e4m3fn":  # a type that sm_80 lacks
        value = ((bits & 127) << 20 | bits >> 7 << 31).to(tl.float32, bitcast=True) * 2.0**120
    else:
        tl.static_assert(TYPE == "exponent")
        byte = bits & 255
        value = tl.maximum((byte - 1) << 23, 0x200000 << (byte & 1)).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _factor(
    index: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    unit_groups: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    FORMAT: tl.constexpr,
    IS_SECOND: tl.constexpr,
    IS_OFFSET: tl.constexpr,
) -> tl.tensor:
    FACTOR: tl.constexpr = FORMAT.subscale if IS_SECOND else FORMAT.scale
    PER_WORD: tl.constexpr = 32 // (FACTOR.bits * FACTOR.values)  # spans
    SPAN_UNITS: tl.constexpr = GROUP_UNITS * FACTOR.groups
    WORD_UNITS: tl.constexpr = SPAN_UNITS * PER_WORD
    if FACTOR.groups == 0:
        row, place = 0, 0
    elif unit_groups is not None:
        span = tl.load(unit_groups + index * PARTS + PART) // FACTOR.groups
        row, place = span // PER_WORD, span % PER_WORD
    else:
        unit = index * PARTS + PART
        # The parts of a slice share one load if they can.
        row = index // (WORD_UNITS // PARTS) if WORD_UNITS % PARTS == 0 else unit // WORD_UNITS
        # With a place that varies, Triton would pass the weights through shared memory.
        IS_FIXED: tl.constexpr = PER_WORD == 1 or PARTS % WORD_UNITS == 0
        place = (PART if IS_FIXED else unit) // SPAN_UNITS & PER_WORD - 1
    word = tl.load(words + (FACTOR.row + row) * outputs + output, mask=output < outputs, other=0)
    shift = (place * FACTOR.values + (1 if IS_OFFSET else 0)) * FACTOR.bits
    return _as_float(word[:, None] >> shift, FACTOR)


@triton.jit
def block_factors(
    index: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    unit_groups: tl.tensor,
    GROUP_UNITS: tl.constexpr,
    BITS: tl.constexpr,
    PART: tl.constexpr,
    FORMAT: tl.constexpr,
    IS_OFFSET: tl.constexpr = False,
) -> tl.tensor:
    """The scale, or the offset, of that `PART` of the slice `index`, as a column of float32."""
    value = _factor(
        *(index, output, outputs, words, unit_groups),
        *(GROUP_UNITS, 8 // BITS, PART, FORMAT, False, IS_OFFSET),
    )
    if FORMAT.subscale is not None:
        value *= _factor(
            *(index, output, outputs, words, unit_groups),
            *(GROUP_UNITS, 8 // BITS, PART, FORMAT, True, IS_OFFSET),
        )
    return value
