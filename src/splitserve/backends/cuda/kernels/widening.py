"""From a slice of packed codes to one unit of floats, in registers. `packing.py` has the layout.

Each function gives `[outputs, unit]`, which every `DTYPE` holds exactly. Under the interpreter it
is float32, since that would do bfloat16's arithmetic on the bit patterns.
"""

import triton
import triton.language as tl


@triton.jit
def _halves(
    pairs: tl.tensor, MASK: tl.constexpr, others: tl.tensor, INTERPRETED: tl.constexpr
) -> tl.tensor:
    """`half & MASK | other` for both halves of each int32, along a new last axis."""
    mask = tl.full([], MASK * 0x10001, tl.int32)
    if INTERPRETED:
        both = pairs & mask | others
        low, high = both.to(tl.int16), (both >> 16).to(tl.int16)
    else:  # one instruction, where the compiler would take four
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 both; lop3.b32 both, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, both; }",
            "=h,=h,r,r,r",
            [pairs, mask, others],
            (tl.int16, tl.int16),
            is_pure=True,
            pack=1,
        )
    return tl.join(low, high)


@triton.jit
def _permute(
    low: tl.tensor, high: tl.tensor, choices: tl.tensor, INTERPRETED: tl.constexpr
) -> tl.tensor:
    """Four of the eight bytes of `low` and `high`, by the lowest nibbles of `choices`."""
    if INTERPRETED:
        chosen = 0
        for byte in tl.static_range(4):
            choice = choices >> 4 * byte
            chosen |= (tl.where((choice & 4) == 0, low, high) >> (choice & 3) * 8 & 255) << 8 * byte
    else:
        chosen = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1
        )
    return chosen


@triton.jit
def _under_2_to_23(codes: tl.tensor, BYTE: tl.constexpr, INTERPRETED: tl.constexpr) -> tl.tensor:
    exponent = tl.full([], 0x4B000000, tl.int32)
    if INTERPRETED:  # the same, much sooner
        bits = codes >> 8 * BYTE & 255 | exponent
    else:
        bits = _permute(codes, exponent, tl.full([], 0x7440 + BYTE, tl.int32), False)
    return bits


@triton.jit
def _in_order(codes: tl.tensor, FOURS: tl.constexpr) -> tl.tensor:
    """Neither order moves anything on the GPU that it is for: each code stays in its thread."""
    OUTPUTS: tl.constexpr = codes.shape[0]
    WORDS: tl.constexpr = codes.shape[1]
    codes = codes.reshape(OUTPUTS, 4, WORDS // 4, 2, 2)
    codes = codes.permute(0, 2, 1, 3, 4) if FOURS else codes.permute(0, 2, 3, 1, 4)
    return codes.reshape(OUTPUTS, WORDS * 4)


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
    """That `PART` of each byte of the int32s `packed`, less `zero`, a column or a constant.

    Under the right exponent an integer reads as a power of two plus itself, which is much quicker
    than a conversion.
    """
    MASK: tl.constexpr = (1 << BITS) - 1
    WIDE: tl.constexpr = tl.float32 if tl.bfloat16 == DTYPE and BITS == 8 else DTYPE
    EXPONENT: tl.constexpr = (WIDE.exponent_bias + WIDE.fp_mantissa_width) << WIDE.fp_mantissa_width
    if tl.float32 == WIDE:
        four = packed if BITS == 8 else packed >> (PART * BITS) & MASK * 0x01010101
        codes = tl.join(
            tl.join(_under_2_to_23(four, 0, INTERPRETED), _under_2_to_23(four, 1, INTERPRETED)),
            tl.join(_under_2_to_23(four, 2, INTERPRETED), _under_2_to_23(four, 3, INTERPRETED)),
        )
    else:
        pairs = tl.join(packed >> (PART * BITS), packed >> (PART * BITS + 8))
        codes = _halves(pairs, MASK, tl.full([], EXPONENT * 0x10001, tl.int32), INTERPRETED)
    codes = _in_order(codes, FOURS).to(WIDE, bitcast=True)
    if isinstance(zero, tl.tensor):
        offset = (zero | EXPONENT).to(tl.int32 if tl.float32 == WIDE else tl.int16)
        offset = offset.to(WIDE, bitcast=True)
    else:  # only with a literal does Triton keep the codes in the threads that multiply them
        offset = tl.full([], (1 << WIDE.fp_mantissa_width) + zero, tl.float32)
    if INTERPRETED:
        return codes.to(tl.float32) - offset.to(tl.float32)
    return (codes - offset.to(WIDE)).to(DTYPE)


@triton.jit
def _pairs_at(packed: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """The even bytes and then the odd ones, each `SHIFT` bits up from the start of a half."""
    if SHIFT >= 8:
        pairs = tl.join(packed << SHIFT, packed << (SHIFT - 8))
    else:
        pairs = tl.join(packed << SHIFT, packed >> (8 - SHIFT))
    return pairs


@triton.jit
def small_floats(
    packed: tl.tensor,
    BITS: tl.constexpr,
    PART: tl.constexpr,
    DTYPE: tl.constexpr,
    FOURS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """E4M3, or twice E2M1. In a wider float's fields, a code is off only by a power of two."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    SHIFT: tl.constexpr = HALF.fp_mantissa_width - (3 if BITS == 8 else 1)
    GAIN: tl.constexpr = 2.0 ** (HALF.exponent_bias - (7 if BITS == 8 else 0))
    signs = _pairs_at(packed, 16 - BITS - PART * BITS) & -0x7FFF8000
    sizes = _pairs_at(packed, SHIFT - PART * BITS)
    codes = _in_order(_halves(sizes, ((1 << BITS - 1) - 1) << SHIFT, signs, INTERPRETED), FOURS)
    if INTERPRETED and tl.bfloat16 == DTYPE:  # it would lose the subnormals
        levels = (codes.to(tl.int32) << 16).to(tl.float32, bitcast=True) * GAIN
    else:
        levels = (codes.to(HALF, bitcast=True) * tl.full([], GAIN, HALF)).to(DTYPE)
    return levels


@triton.jit
def _entries(FORMAT: tl.constexpr, FIRST: tl.constexpr) -> tl.tensor:
    WORD: tl.constexpr = FORMAT.table >> 8 * FIRST & 0xFFFFFFFF
    return tl.full([], WORD - (WORD >> 31 << 32), tl.int32)


@triton.jit
def _four_entries(codes: tl.tensor, FORMAT: tl.constexpr, INTERPRETED: tl.constexpr) -> tl.tensor:
    low = _permute(_entries(FORMAT, 0), _entries(FORMAT, 4), codes & 0x7777, INTERPRETED)
    high = _permute(_entries(FORMAT, 8), _entries(FORMAT, 12), codes & 0x7777, INTERPRETED)
    return _permute(low, high, codes >> 1 & 0x4444 | 0x3210, INTERPRETED)


@triton.jit
def looked_up(
    packed: tl.tensor, FORMAT: tl.constexpr, PART: tl.constexpr, INTERPRETED: tl.constexpr
) -> tl.tensor:
    """Still int32s: each byte is the table's entry for that `PART` of it."""
    low = _four_entries(packed, FORMAT, INTERPRETED)
    high = _four_entries(packed >> 16, FORMAT, INTERPRETED)
    return _permute(low, high, tl.full([], 0x6420 + PART * 0x1111, tl.int32), INTERPRETED)
