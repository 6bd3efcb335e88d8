// Reading a band of quantised weights (`formats.h`): its codes, and their scales and offsets.
#pragma once

#include "kernels.h"
#include "narrow.h"

namespace splitserve {
namespace {

constexpr int kFactorsAheadBytes = 512;

// Calls `body.operator()<codes>()`, for codes from the first kind to `Last`.
template <Codes Last, class Body>
INLINE void with_codes(Codes codes, const Body& body) {
  with_constant<int(Last)>(int(codes), [&]<int C>() { body.template operator()<Codes(C)>(); });
}

template <Codes C>
class BandCodes {
 public:
  INLINE BandCodes(const Matrix& weights, int band)
      : plane_(weights.plane_words),
        first_(weights.words + size_t(band) * ceil_div(weights.depth, kCodeBlock) * kBlockWords),
        table_(load<Words>(weights.table)) {}

  // The first line of the block that has this input, in the plane that has this column.
  INLINE const Word* block(unsigned input, unsigned column) const {
    return first_ + column / kLineWords * plane_ + input / kCodeBlock * kBlockWords;
  }

  INLINE void prefetch_line(const Word* block, int line, int inputs_ahead) const {
    prefetch(block + inputs_ahead / kCodeBlock * kBlockWords + line * kLineWords);
  }

  // A byte for each of a step's inputs: its level plus the matrix's zero.
  INLINE Words bytes(const Word* block, unsigned column, unsigned step) const {
    constexpr int kLow = low_field_bits(kBits);
    const Word* words = block + column % kLineWords;
    Words codes = field<kLow>(words, step, 0);
    if constexpr (kBits > kLow) codes |= field<kBits - kLow>(words + kLow * kLineWords, step, kLow);
    return C == Codes::kSmallTable || C == Codes::kTable ? look_up_bytes(table_, codes) : codes;
  }

  static constexpr int kBits = code_bits(C);

 private:
  static constexpr int kBlockWords = kBits * kLineWords;

  template <int Width>
  INLINE static Words field(const Word* words, unsigned step, int to_bit) {
    const Words word = load<Words>(words + step % Width * kLineWords);
    const int shift = int(step / Width * Width) - to_bit;
    return (shift < 0 ? word << -shift : word >> shift) & ((1u << Width) - 1) * 0x01010101
                                                              << to_bit;
  }

  size_t plane_;
  const Word* first_;
  Words table_;
};

// The scales, or the offsets, of a band's columns, as its inputs pass.
class BandFactors {
 public:
  INLINE BandFactors(const Factors& factors, int band)
      : coarse_(factors.coarse, band), fine_(factors.fine, band) {
    if (!factors.fine.values) __builtin_memset(values_, 0, sizeof values_);
  }

  // Call it with the first input of each run, in order.
  INLINE void move_to(int input) {
    if (input >= fine_.end) read(input);
  }

  INLINE Floats at(int column) const { return load(values_ + column); }

 private:
  struct Reader {
    INLINE Reader(const Factor& factor, int band)
        : factor(factor),
          next(factor.values + size_t(band) * factor.spans * kBand * size_of(factor.type)),
          end(factor.values ? 0 : __INT_MAX__),
          following_end(factor.first_span) {}

    template <class Put>
    INLINE void read(const Put& put) {
      with_constant<int(FactorType::kFp8)>(int(factor.type), [&]<int Type>() {
        constexpr int kSize = size_of(FactorType(Type));
        const std::byte* from = next;
        UNROLL for (int c = 0; c < kBand; c += kLanes) {
          if (c * kSize % kLineBytes == 0) prefetch(from + c * kSize + kFactorsAheadBytes);
          put(c, widen<FactorType(Type)>(from + c * kSize));
        }
        next = from + kBand * kSize;
      });
      end = following_end;
      following_end += factor.span;
    }

    const Factor& factor;
    const std::byte* next;
    int end, following_end;  // of the span that was read last, and of the one after it
  };

  [[gnu::noinline, gnu::flatten]] void read(int input) {
    if (input >= coarse_.end) coarse_.read([&](int c, Floats x) { store(coarse_values_ + c, x); });
    if (!coarse_.factor.values) return fine_.read([&](int c, Floats x) { store(values_ + c, x); });
    fine_.read([&](int c, Floats x) { store(values_ + c, x * load(coarse_values_ + c)); });
  }

  template <FactorType Type>
  INLINE static Floats widen(const std::byte* from) {
    if constexpr (Type == FactorType::kFloat32) return load(from);
    if constexpr (Type == FactorType::kFloat16) return widen_float16(load<Halves>(from));
    if constexpr (Type == FactorType::kBfloat16) return widen_bfloat16(load<Halves>(from));
    if constexpr (Type == FactorType::kInt8) return widen_int8(from);
    return widen_float16(fp8_as_float16(from)) * kFp8Unit;
  }

  Reader coarse_, fine_;
  alignas(kLineBytes) float coarse_values_[kBand], values_[kBand];
};

}  // namespace
}  // namespace splitserve
