// Quantised rows times a band of quantised weights, with integer instructions. Compiled once for
// each instruction set; the table is the only name that leaves the object file.
//
// A run of weights is unpacked into registers and stays there while all the rows pass. So one loop
// serves every number of rows, and a row's sums can't depend on the others.
#include "codes.h"

namespace splitserve {
namespace {

// For each column, the sum of its bytes times a row's. The bytes are below `2 ** Bits`.
template <int Bits>
class Dot;

#if defined(SPLITSERVE_AVX512)
constexpr int kHeldVectors = 16;  // of weights
constexpr int kChains = 8;        // sums in progress, to cover the instruction's latency

template <int Bits>
class Dot {
 public:
  INLINE void start(uint32_t first) { sum_ = splat(first); }

  INLINE void add(Words bytes, Words four, int) {
#if defined(__AVX512VNNI__)
    Words sum = sum_;  // GCC would copy it around the intrinsic
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(bytes), "v"(four));
    sum_ = sum;
#else
    sum_ = (Words)_mm512_dpbusd_epi32((__m512i)sum_, (__m512i)bytes, (__m512i)four);
#endif
  }

  INLINE Words total() const { return sum_; }

 private:
  Words sum_;
};
#elif defined(SPLITSERVE_AVX2)
constexpr int kHeldVectors = 8;
constexpr int kChains = 1;

// `vpmaddubsw` gives sums of two products in 16 bits, which are widened before they can overflow.
// Whole bytes would overflow at once, so they lose their zero of 128 and give the row their sign.
template <int Bits>
class Dot {
 public:
  INLINE void start(uint32_t first) { sum_ = splat(Bits == 8 ? kIntegerOriginBits : first); }

  INLINE void add(Words bytes, Words four, int step) {
    __m256i left = (__m256i)bytes, right = (__m256i)four;
    if constexpr (Bits == 8) {
      const __m256i levels = (__m256i)(bytes ^ 0x80808080);
      left = _mm256_abs_epi8(levels);
      right = _mm256_sign_epi8(right, levels);
    }
    const __m256i pairs = _mm256_maddubs_epi16(left, right);
    if (step > 0 && step % kStepsIn16Bits == 0) sum_ = total();
    pairs_ = step % kStepsIn16Bits ? _mm256_add_epi16(pairs_, pairs) : pairs;
    asm("" : "+x"(pairs_), "+x"(sum_));  // or GCC puts off the additions, and spills their terms
  }

  INLINE Words total() const {
    return sum_ + (Words)_mm256_madd_epi16(pairs_, _mm256_set1_epi16(1));
  }

 private:
  static constexpr int kStepsIn16Bits = max(1, 128 >> Bits);

  Words sum_;
  __m256i pairs_;
};
#else
constexpr int kHeldVectors = 8;
constexpr int kChains = 1;

template <int Bits>
class Dot {
 public:
  INLINE void start(uint32_t first) { sum_ = splat(first); }

  INLINE void add(Words bytes, Words four, int) {
    const Shorts even = (Shorts)(bytes & 0x00FF00FF) * ((Shorts)(four << 8) >> 8);
    const Shorts odd = (Shorts)(bytes >> 8 & 0x00FF00FF) * ((Shorts)four >> 8);
    sum_ += Bits < 8 ? add_halves(even + odd) : add_halves(even) + add_halves(odd);
  }

  INLINE Words total() const { return sum_; }

 private:
  using Shorts [[gnu::vector_size(4 * kLanes)]] = int16_t;

  INLINE static Words add_halves(Shorts x) {
    return (Words)(((Ints)((Words)x << 16) >> 16) + ((Ints)x >> 16));
  }

  Words sum_;
};
#endif

// One run of some of a band's columns, in registers.
template <Codes C, int Run, bool HasOffsets>
struct HeldRun {
  static constexpr int kSteps = Run / kStepInputs;
  static constexpr int kVectors = kHeldVectors / kSteps;
  static constexpr int kByteBits = C == Codes::kTable        ? 8
                                   : C == Codes::kSmallTable ? 5
                                                             : code_bits(C);

  template <int Rows>
  INLINE void multiply(const QuantizedRun<Run>* rows, float* sums) const {
    Dot<kByteBits> dots[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      const uint32_t start = HasOffsets ? kIntegerOriginBits : rows[r].start;
      UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v].start(start);
    }
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Words four = splat(load<uint32_t>(rows[r].values + step * kStepInputs));
        UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v].add(bytes[step][v], four, step);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(rows[r].scale), origin = scale * -kIntegerOrigin;
      const Floats total = splat(rows[r].total);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* to = sums + band_offset(r, v * kLanes);
        const Floats product = multiply_add((Floats)dots[r][v].total(), scale, origin);
        const Floats sum = multiply_add(product, scales[v], load(to));
        store(to, HasOffsets ? multiply_add(total, offsets[v], sum) : sum);
      }
    }
  }

  Words bytes[kSteps][kVectors];
  Floats scales[kVectors], offsets[kVectors];
};

template <Codes C, int Run, bool HasOffsets>
[[gnu::noinline, gnu::flatten]] void multiply_runs(const Matrix& weights, int band,
                                                   const QuantizedRun<Run>* runs, int rows,
                                                   float* sums) {
  using Held = HeldRun<C, Run, HasOffsets>;
  constexpr int kRows = ceil_div(kChains, Held::kVectors * (HasOffsets ? 2 : 1));
  constexpr int kInputsAhead = 16 / code_bits(C) * kCodeBlock;  // about 16 lines of each plane
  const BandCodes<C> codes(weights, band);
  BandFactors scales(weights.scales, band), offsets(weights.offsets, band);
  // Where there are offsets they take in the zero too, which saves each row a load.
  const Floats minus_zero = splat(kIsAvx2 && Held::kByteBits == 8 ? 0.f : -weights.zero);
  for (int input = 0, depth = weights.depth; input < depth; input += Run, runs += rows) {
    scales.move_to(input);
    if constexpr (HasOffsets) offsets.move_to(input);
#pragma GCC unroll 1
    for (unsigned column = 0; column < kBand; column += Held::kVectors * kLanes) {
      Held held;
      with_constant<kCodeBlock / Run>(input % kCodeBlock / Run + 1, [&]<int Part>() {
        UNROLL for (int v = 0; v < Held::kVectors; ++v) {
          const unsigned c = column + v * kLanes;
          const Word* block = codes.block(input, c);
          UNROLL for (int line = Part - 1; line < codes.kBits; line += kCodeBlock / Run) {
            if (c % kLineWords == 0) codes.prefetch_line(block, line, kInputsAhead);
          }
          UNROLL for (int step = 0; step < Held::kSteps; ++step) {
            held.bytes[step][v] = codes.bytes(block, c, (Part - 1) * Held::kSteps + step);
          }
          held.scales[v] = scales.at(c);
          held.offsets[v] = multiply_add(held.scales[v], minus_zero, offsets.at(c));
        }
      });
      float* to = sums + band_offset(0, column);
      const QuantizedRun<Run>*row = runs, *end = runs + rows;
      if constexpr (kRows > 1) {
        for (; end - row >= kRows; row += kRows, to += kRows * kPanel) {
          held.template multiply<kRows>(row, to);
        }
      }
#pragma GCC unroll 1
      for (; row < end; ++row, to += kPanel) held.template multiply<1>(row, to);
    }
  }
}

void multiply_band(const Matrix& weights, int band, const void* runs, int rows, float* sums) {
  with_codes<Codes::kTable>(weights.codes, [&]<Codes C>() {
    with_constant<2>(min(weights.run, kCodeBlock) / kStrip, [&]<int Strips>() {
      constexpr int kRun = Strips * kStrip;
      const auto multiply = weights.offsets.fine.values ? multiply_runs<C, kRun, true>
                                                        : multiply_runs<C, kRun, false>;
      multiply(weights, band, static_cast<const QuantizedRun<kRun>*>(runs), rows, sums);
    });
  });
}

}  // namespace

constinit const IntegerKernels SPLITSERVE_KERNELS{multiply_band};

}  // namespace splitserve
