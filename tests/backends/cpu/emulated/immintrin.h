// The AVX-512 intrinsics that `csrc/kernels/simd.h` uses, lane by lane as Intel's manual defines
// them.
#pragma once

#include <cstdint>

using __m512 [[gnu::vector_size(64)]] = float;
using __m512bh [[gnu::vector_size(64)]] = uint16_t;
using __m512i [[gnu::vector_size(64)]] = uint16_t;
using __m256bh [[gnu::vector_size(32)]] = uint16_t;

// The instructions of inner loops go four lanes at a time: a loop over lanes is ten times slower.
using Quarter [[gnu::vector_size(16), gnu::may_alias]] = float;
using QuarterBits [[gnu::vector_size(16), gnu::may_alias]] = int32_t;
#define EACH_QUARTER _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i)

// The bfloat16 instructions read and write denormal numbers as zeros.
static inline float flushed(float x) {
  return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x;
}

static inline Quarter flushed(QuarterBits x) {
  return (Quarter)(x & ~(((x & 0x7F800000) == 0) & 0x7FFFFFFF));
}

[[gnu::noinline]] static __m512 _mm512_fmadd_ps(const __m512& a, const __m512& b, const __m512& c) {
  __m512 sum;
  EACH_QUARTER {
    ((Quarter*)&sum)[i] =
        __builtin_ia32_vfmaddps(((Quarter*)&a)[i], ((Quarter*)&b)[i], ((Quarter*)&c)[i]);
  }
  return sum;
}

[[gnu::noinline]] static __m512 _mm512_maskz_max_ps(uint16_t mask, __m512 a, __m512 b) {
  EACH_QUARTER {
    const Quarter x = ((Quarter*)&a)[i], y = ((Quarter*)&b)[i];
    ((Quarter*)&b)[i] = (QuarterBits{1, 2, 4, 8} << 4 * i & mask) ? (x > y ? x : y) : 0;
  }
  return b;
}

[[gnu::noinline, maybe_unused]] static __m512 _mm512_dpbf16_ps(const __m512& start,
                                                               const __m512bh& a,
                                                               const __m512bh& b) {
  __m512 sum;
  EACH_QUARTER {
    const QuarterBits x = ((QuarterBits*)&a)[i], y = ((QuarterBits*)&b)[i];
    const Quarter odd = __builtin_ia32_vfmaddps(flushed(x & ~0xFFFF), flushed(y & ~0xFFFF),
                                                flushed(((QuarterBits*)&start)[i]));
    const Quarter both =
        __builtin_ia32_vfmaddps(flushed(x << 16), flushed(y << 16), flushed((QuarterBits)odd));
    ((Quarter*)&sum)[i] = flushed((QuarterBits)both);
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

using __m256i [[gnu::vector_size(32)]] = uint16_t;
using __m128i [[gnu::vector_size(16)]] = int8_t;
using Ints512 [[gnu::vector_size(64)]] = int32_t;

// The kernels pass these a full mask, as they do only to silence a warning.
[[gnu::noinline, maybe_unused]] static __m512 _mm512_maskz_cvtph_ps(uint16_t, __m256i halves) {
  using Eight [[gnu::vector_size(16)]] = int16_t;
  struct {
    Eight first, second;
  } in = __builtin_bit_cast(decltype(in), halves);
  struct {
    decltype(__builtin_ia32_vcvtph2ps256(in.first)) first, second;
  } out{__builtin_ia32_vcvtph2ps256(in.first), __builtin_ia32_vcvtph2ps256(in.second)};
  return __builtin_bit_cast(__m512, out);
}

static inline __m512i _mm512_maskz_cvtepu16_epi32(uint16_t, __m256i halves) {
  return (__m512i) __builtin_convertvector(halves, Ints512);
}

static inline __m512i _mm512_maskz_cvtepi8_epi32(uint16_t, __m128i bytes) {
  return (__m512i) __builtin_convertvector(bytes, Ints512);
}

static inline __m128i _mm512_maskz_cvtepi32_epi8(uint16_t, __m512i words) {
  return __builtin_convertvector((Ints512)words, __m128i);
}

static inline __m256i _mm256_cvtepi8_epi16(__m128i bytes) {
  return __builtin_convertvector(bytes, __m256i);
}

[[gnu::noinline, maybe_unused]] static __m512i _mm512_shuffle_epi8(__m512i table, __m512i places) {
  using Bytes [[gnu::vector_size(16), gnu::may_alias]] = char;
  EACH_QUARTER {
    ((Bytes*)&places)[i] = __builtin_ia32_pshufb128(((Bytes*)&table)[i], ((Bytes*)&places)[i]);
  }
  return places;
}

[[gnu::noinline, maybe_unused]] static __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a,
                                                                   __m512i b) {
  using Halves [[gnu::vector_size(16), gnu::may_alias]] = int16_t;
  EACH_QUARTER {
    const Halves x = ((Halves*)&a)[i], y = ((Halves*)&b)[i];
    ((QuarterBits*)&sum)[i] += __builtin_ia32_pmaddwd128(x & 0xFF, y << 8 >> 8) +
                               __builtin_ia32_pmaddwd128(x >> 8 & 0xFF, y >> 8);
  }
  return sum;
}
