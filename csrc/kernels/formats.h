// Number formats and layout constants, the same for every instruction set.
//
// Functions here are `static`: were the linker to merge their copies, it might keep one compiled
// for instructions that this CPU lacks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace splitserve {

enum class Bf16 : uint16_t {};

// Weights and KV are laid out in 32-bit words. A word holds one float, or two bfloat16 values that
// are neighbours along the dimension being summed.
using Word [[gnu::may_alias]] = uint32_t;
template <class Stored>
constexpr int kPerWord = sizeof(Word) / sizeof(Stored);

constexpr int kLineBytes = 64;
constexpr int kLineWords = kLineBytes / sizeof(Word);
constexpr int kPanel = 32;  // output columns that are packed side by side
constexpr int kStrip = 16;  // values of one row that stay together in a matmul's input

// A panel of weights is rows of `kPanel` words, two cache lines each. The lines are dealt in turn
// to `kPlanes` planes, so that reading panel after panel makes that many streams in memory. One
// stream alone can't keep a core's share of the bandwidth busy.
constexpr int kPlanes = 4;
constexpr int kTurns = kPlanes * kLineWords / kPanel;  // rows in one round of dealing

// From the start of a panel in the first plane.
static constexpr size_t word_offset(size_t plane_words, size_t row, size_t column) {
  const size_t line = (row * kPanel + column) / kLineWords;
  return line % kPlanes * plane_words + line / kPlanes * kLineWords + column % kLineWords;
}

// Quantised weights are packed by *bands* of `kBand` columns, with a line's worth in each plane.
// The inputs are cut into *runs* of whole strips that share a scale. A column's run is a header
// word, and then its codes. The header is the float32 scale, with the zero point in its low bits.
constexpr int kBand = kPlanes * kLineWords;
constexpr int kLongestRun = 128;
constexpr uint32_t kZeroPointBits = 0x1FF;

// Where a word keeps its `index`-th code. Neighbours lie in opposite halves, as bfloat16 values do.
static constexpr int code_shift(int bits, int index) { return index % 2 * 16 + index / 2 * bits; }

template <class T, class U>
static constexpr T ceil_div(T value, U unit) {
  return (value + unit - 1) / unit;
}

template <class T, class U>
static constexpr T round_up(T value, U unit) {
  return ceil_div(value, unit) * unit;
}

static inline float to_float(float value) { return value; }
static inline float to_float(Bf16 value) {
  return __builtin_bit_cast(float, uint32_t(value) << 16);
}

// To the nearest value, with ties to even.
template <class Stored>
static inline Stored from_float(float value) {
  if constexpr (sizeof(Stored) == sizeof(float)) {
    return value;
  } else {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    const uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return Bf16((value == value ? rounded : 0x7FC00000) >> 16);
  }
}

}  // namespace splitserve
