// Bytes and 16-bit numbers in vectors, for each instruction set.
#pragma once

#include "vectors.h"

namespace splitserve {
namespace {

using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;  // one for each lane
using Bytes [[gnu::vector_size(kLanes)]] = int8_t;         // likewise

// `look_up_bytes` has a table of 16 in each 16 bytes. `low_bytes` takes numbers that fit an int8.
#if defined(SPLITSERVE_AVX512BF16) || defined(SPLITSERVE_AVX512)
// The unmasked forms draw false warnings from GCC 12.
INLINE Floats widen_float16(Halves x) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)x); }
INLINE Words extend(Halves x) { return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)x); }
INLINE Ints extend(Bytes x) { return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, (__m128i)x); }
INLINE Halves extend_to_halves(Bytes x) { return (Halves)_mm256_cvtepi8_epi16((__m128i)x); }
INLINE Bytes low_bytes(Ints x) { return (Bytes)_mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)x); }
INLINE Words look_up_bytes(Words table, Words places) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)places);
}
#elif defined(SPLITSERVE_AVX2)
INLINE __m128i in_register(Bytes x) { return _mm_cvtsi64_si128((long long)x); }
INLINE Floats widen_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Words extend(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Ints extend(Bytes x) { return (Ints)_mm256_cvtepi8_epi32(in_register(x)); }
INLINE Halves extend_to_halves(Bytes x) { return (Halves)_mm_cvtepi8_epi16(in_register(x)); }
INLINE Bytes low_bytes(Ints x) {
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves));
}
INLINE Words look_up_bytes(Words table, Words places) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
}
#else
INLINE Words extend(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Ints extend(Bytes x) { return __builtin_convertvector(x, Ints); }
INLINE Halves extend_to_halves(Bytes x) { return __builtin_convertvector(x, Halves); }
INLINE Bytes low_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }
INLINE Floats widen_float16(Halves x) {
  const Words sign = (extend(x) & 0x8000) << 16, rest = (extend(x) & 0x7FFF) << 13;
  // Scaling moves the exponent to its new bias, and normalises a denormal.
  const Words size = rest < 0x7C00u << 13 ? (Words)((Floats)rest * 0x1p112f) : rest | 0x7F800000;
  return (Floats)(size | sign);
}
INLINE Words look_up_bytes(Words table, Words places) {
  using Sixteen [[gnu::vector_size(16)]] = uint8_t;
  Sixteen found;
  for (int i = 0; i < 16; ++i) found[i] = ((Sixteen)table)[((Sixteen)places)[i]];
  return (Words)found;
}
#endif

INLINE Floats widen_bfloat16(Halves x) { return (Floats)(extend(x) << 16); }
INLINE Floats widen_int8(const void* from) {
  return __builtin_convertvector(extend(load<Bytes>(from)), Floats);
}

// E4M3's values divided by `kFp8Unit`. By way of float16, its denormals cost no more than the rest.
constexpr float kFp8Unit = 256;
INLINE Halves fp8_as_float16(const void* from) {
  return extend_to_halves(load<Bytes>(from)) << 7 & 0xBF80;
}

}  // namespace
}  // namespace splitserve
