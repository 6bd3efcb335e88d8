// The AVX-512 intrinsics that `csrc/kernels/simd.h` uses, lane by lane as Intel's manual defines
// them.
#pragma once

#include <cstdint>

using __m512 [[gnu::vector_size(64)]] = float;
using __m512bh [[gnu::vector_size(64)]] = uint16_t;
using __m512i [[gnu::vector_size(64)]] = uint16_t;
using __m256bh [[gnu::vector_size(32)]] = uint16_t;

// The bfloat16 instructions read and write denormal numbers as zeros.
static inline float flushed(float x) {
  return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x;
}

static inline float widened(uint16_t bits) {
  return flushed(__builtin_bit_cast(float, uint32_t{bits} << 16));
}

[[gnu::noinline, gnu::optimize("O3")]] static __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

[[gnu::noinline]] static __m512 _mm512_maskz_max_ps(uint16_t mask, __m512 a, __m512 b) {
  for (int i = 0; i < 16; ++i) b[i] = mask >> i & 1 ? (a[i] > b[i] ? a[i] : b[i]) : 0;
  return b;
}

[[gnu::noinline, gnu::optimize("O3"), maybe_unused]] static __m512 _mm512_dpbf16_ps(__m512 sum,
                                                                                    __m512bh a,
                                                                                    __m512bh b) {
  for (int i = 0; i < 16; ++i) {
    const float odd = __builtin_fmaf(widened(a[2 * i + 1]), widened(b[2 * i + 1]), flushed(sum[i]));
    sum[i] = flushed(__builtin_fmaf(widened(a[2 * i]), widened(b[2 * i]), flushed(odd)));
  }
  return sum;
}

[[gnu::noinline, maybe_unused]] static __m256bh _mm512_cvtneps_pbh(__m512 values) {
  __m256bh narrow{};
  for (int i = 0; i < 16; ++i) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, flushed(values[i]));
    const bool is_nan = values[i] != values[i];
    narrow[i] = is_nan ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return narrow;
}

[[gnu::noinline, maybe_unused]] static __m512i _mm512_permutexvar_epi16(__m512i places,
                                                                        __m512i table) {
  for (int i = 0; i < 32; ++i) places[i] = table[places[i] & 31];
  return places;
}
