// From a quantised weight's code to its *level*, the code less its zero point.
//
// Levels are whole numbers of at most 256, so bfloat16 holds them exactly. The scale is applied to
// a run's sum, and no weight is ever rounded.
#pragma once

#include "vectors.h"

namespace splitserve {
namespace {

// What a widener's result must be multiplied by to give the level: a power of two.
template <class T, int Bits>
constexpr float kLevelUnit = 1;

template <class T, int Bits>
INLINE Floats scales_of(Words headers) {
  return (Floats)(headers & ~kZeroPointBits) * kLevelUnit<T, Bits>;
}

// Widens a vector of columns' codes into what multiplies operands of type `T`.
template <class T, int Bits>
class Levels;

template <int Bits>
class Levels<float, Bits> {
 public:
  static constexpr int kSteps = 32 / Bits;  // words of levels in a word of codes

  Levels() = default;
  INLINE explicit Levels(Words headers) {
    const Words zeros = headers & kZeroPointBits;
    // Added and not ORed, as the zero point may be one more than the largest code.
    UNROLL for (int field = 0; field < kSteps / 2; ++field) {
      origins_[field] = (Floats)((zeros << field * Bits) + carrier(field));
    }
  }

  INLINE Floats at(Words codes, int step) const {
    const int field = step / 2;
    const Words half = step % 2 ? codes >> 16 : codes;
    const uint32_t mask = ((1u << Bits) - 1) << field * Bits;
    return (Floats)((half & mask) | carrier(field)) - origins_[field];
  }

 private:
  // The power of two in whose mantissa this field counts in ones, so that it needs no shift.
  static constexpr uint32_t carrier(int field) { return uint32_t(127 + 23 - field * Bits) << 23; }

  Floats origins_[kSteps / 2];
};

#if defined(SPLITSERVE_AVX2)
template <>
constexpr float kLevelUnit<float, 4> = 0x1p-24f;

// These levels fit a byte, so one subtraction serves four of them, and takes a single register.
template <>
class Levels<float, 4> {
 public:
  static constexpr int kSteps = 8;

  Levels() = default;
  INLINE explicit Levels(Words headers) : zeros_((headers & kZeroPointBits) * 0x01010101) {}

  INLINE Floats at(Words codes, int step) const {
    const int shift = code_shift(4, step);
    return widen_byte(subtract_bytes((codes >> shift % 8) & 0x0F0F0F0F, zeros_), shift / 8);
  }

 private:
  Words zeros_;  // in each byte
};
#endif

template <>
class Levels<Bf16, 8> {
 public:
  static constexpr int kSteps = 2;

  Levels() = default;
  INLINE explicit Levels(Words headers) : wide_(headers) {}

  INLINE Words at(Words codes, int step) const {
    return (Words)wide_.at(codes, 2 * step) >> 16 | (Words)wide_.at(codes, 2 * step + 1);
  }

 private:
  Levels<float, 8> wide_;
};

#if defined(SPLITSERVE_AVX512BF16)
// There are only 32 levels, so one permutation looks up a whole vector of them.
template <>
class Levels<Bf16, 4> {
 public:
  static constexpr int kSteps = 4;

  Levels() = default;
  INLINE explicit Levels(Words headers) {
    const Words lift = 16 - (headers & kZeroPointBits), twice = lift | lift << 8;
    lifts_ = twice | twice << 16;
  }

  INLINE Words at(Words codes, int step) const {
    const Words bytes = ((step % 2 ? codes >> 4 : codes) & 0x0F0F0F0F) + lifts_;
    return look_up_halves(load<Words>(kTable.levels), step / 2 ? bytes >> 8 : bytes);
  }

 private:
  struct Table {
    uint16_t levels[32];
  };
  static constexpr Table kTable = [] {
    Table table{};
    for (int i = 0; i < 32; ++i) table.levels[i] = __builtin_bit_cast(uint32_t, i - 16.f) >> 16;
    return table;
  }();

  Words lifts_;  // in each byte, what makes a code into its level's place in the table
};
#endif

}  // namespace
}  // namespace splitserve
