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

// A quantised page ends with a word for each token: two bfloat16 scales. See `cache_groups.py`.
enum class KVFormat { kExact, kInt8, kFp8 };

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

// A quantised weight is `level * scale + offset`. Its *code* is its level plus the matrix's zero,
// or else a place in a table of those, or an FP8 level. A small table's entries are below 32. A
// large table's zero is 128, as is that of 8-bit codes.
enum class Codes { kNone, k2, k3, k4, k5, k6, k8, kSmallTable, kTable, kFp8 };

static constexpr int code_bits(Codes codes) {
  return codes < Codes::k8 ? int(codes) + 1 : codes == Codes::k8 || codes == Codes::kFp8 ? 8 : 4;
}

// Codes are packed by *bands* of `kBand` columns, with a line's worth in each plane. A column has a
// word in each line, and a *block* of inputs takes as many lines as a code has bits.
//
// A *step* is four inputs, one in each byte of a word. A code is split into a low and a high field,
// whose lines follow each other. A field of `w` bits has step `s` in its line `s % w`, from bit
// `s / w * w` of each byte. In FP8 alone, a step's line is `[input][column]`.
constexpr int kBand = kPlanes * kLineWords;
constexpr int kCodeBlock = 32;
constexpr int kStepInputs = 4;
constexpr int kLongestRun = 128;  // a *run* is inputs that share a scale and an offset

static constexpr int low_field_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

enum class FactorType { kFloat32 = 1, kFloat16, kBfloat16, kInt8, kFp8 };

static constexpr size_t size_of(FactorType type) {
  return type == FactorType::kFloat32 ? 4 : type < FactorType::kInt8 ? 2 : 1;
}

// A number for each column and each span of inputs.
struct Factor {
  const std::byte* values;  // `[band][spans][kBand]`, or null
  FactorType type;
  int spans;
  int first_span, span;  // inputs in the first, and in each of the others
};

// Scales and offsets are each a product. A coarse span ends only where a fine one does.
struct Factors {
  Factor coarse, fine;
};

// A band's sums are `[panel][kBlockRows][kPanel]`, and stay in the first-level cache.
constexpr int kBlockRows = 72;

static constexpr unsigned band_offset(unsigned row, unsigned column) {
  return (column / kPanel * kBlockRows + row) * kPanel + column % kPanel;
}

// An integer that is added to this float's bits is added to its value, which saves a conversion.
constexpr float kIntegerOrigin = 0x1.8p23f;
constexpr uint32_t kIntegerOriginBits = __builtin_bit_cast(uint32_t, kIntegerOrigin);

// A run of one row's activations, `values * scale`, as the integer kernels read it.
template <int Run>
struct QuantizedRun {
  int8_t values[Run];
  uint32_t start;  // of a sum: `kIntegerOriginBits`, less what the weights' zero will add
  float scale;
  float total;  // of the activations, which an offset multiplies
};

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
