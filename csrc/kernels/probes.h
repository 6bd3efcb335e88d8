// Loops that do nothing but read, or nothing but multiply: the limits that benchmarks compare with.
#pragma once

#include <type_traits>

#include "vectors.h"

namespace splitserve {
namespace {

template <class Stored>
double saturate(int rounds) {
  constexpr int kChains = 2 * kTileRows;
  constexpr int kTerms = kPerWord<Operand<Stored>>;
  // Values that the compiler can't know, so that it neither merges the chains nor drops them.
  volatile float unknown = 0.5f;
  const auto factor = std::conditional_t<kTerms == 1, Floats, Words>(splat(unknown));
  Floats sums[kChains];
  UNROLL for (Floats& sum : sums) sum = splat(unknown);
  for (int round = 0; round < rounds; ++round) {
    UNROLL for (Floats& sum : sums) accumulate(sum, factor, factor);
  }
  UNROLL for (Floats sum : sums) unknown = sum_of(sum);
  return 2.0 * rounds * kChains * kLanes * kTerms;
}

uint32_t read(const Word* words, size_t count, int streams, int prefetch_bytes) {
  constexpr int kStride = 2 * kLineWords;
  const size_t length = count / streams;
  Words seen{};
  for (size_t offset = 0; offset < length; offset += kStride) {
    for (const Word* at = words + offset; at < words + count; at += length) {
      UNROLL for (int line = 0; line < kStride; line += kLineWords) {
        if (prefetch_bytes) prefetch(at + line + prefetch_bytes / sizeof(Word));
        UNROLL for (int i = 0; i < kLineWords; i += kLanes) seen ^= load<Words>(at + line + i);
      }
    }
  }
  return reduce(seen, [](Words a, Words b) { return a ^ b; });
}

}  // namespace
}  // namespace splitserve
