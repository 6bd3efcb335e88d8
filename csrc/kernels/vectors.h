// Loads, reductions and elementary functions, for any number of lanes.
#pragma once

#include "simd.h"

namespace splitserve {
namespace {

constexpr float kInfinity = __builtin_inff();

// Not the standard library's, whose copies the linker would share between instruction sets.
template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

// Calls `body.operator()<n>()`, for `n` from 1 to `Most`.
template <int Most, class Body>
INLINE void with_constant(int n, const Body& body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body.template operator()<Most>();
}

template <class T = Floats>
INLINE T load(const void* from) {
  T values;
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

INLINE void store(float* to, Floats values) { __builtin_memcpy(to, &values, sizeof values); }

// Into the second-level cache, which can have more misses outstanding than the first.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Into the first-level cache.
INLINE void prefetch_near(const void* address) { __builtin_prefetch(address, 0, 3); }

INLINE void prefetch(const float* values, int count) {
  for (int i = 0; i < count; i += kLineWords) prefetch(values + i);
}

// Subtracting zero changes no bit, so this compiles to a bare broadcast.
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat(uint32_t value) { return value - Words{}; }

INLINE Words lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kNumbers);
}

// Reads at most `count` values, which may be none. `filler` takes the other lanes.
INLINE Floats load_first(const float* from, int count, float filler) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float padded[kLanes];
  for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? from[i] : filler;
  return load(padded);
}

// Writes at most `count` values, which may be none.
INLINE void store_first(float* to, int count, Floats values) {
  if (count >= kLanes) [[likely]]
    return store(to, values);
  for (int i = 0; i < count; ++i) to[i] = values[i];
}

// Folds the lanes as a tree, always in the same order.
template <class Vector, class Combine>
INLINE auto reduce(Vector values, const Combine& combine) {
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vector partners;
    UNROLL for (int i = 0; i < kLanes; ++i) partners[i] = values[i ^ distance];
    values = combine(values, partners);
  }
  return values[0];
}

INLINE float sum_of(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return a + b; });
}

INLINE float sum_of_squares(const float* x, int count) {
  Floats squares{};
  for (int d = 0; d < count; d += kLanes) {
    const Floats values = load_first(x + d, count - d, 0);
    squares = multiply_add(values, values, squares);
  }
  return sum_of(squares);
}

INLINE float largest_of(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return larger(a, b); });
}

// Coefficients go from the highest power down.
template <class... Rest>
INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats sum = splat(first);
  ((sum = multiply_add(sum, x, splat(rest))), ...);
  return sum;
}

// For `x <= 0`, within 3e-7 of the true value. Below -64 it is exactly 0, which keeps products with
// it clear of the slow denormal numbers.
INLINE Floats exp_negative(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = multiply_add(x, splat(kLog2E), splat(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  const Floats series = polynomial(r, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f);
  return x < -64.f ? Floats{} : series * (Floats)((Words)rounded << 23);
}

// The same, as exactly as a result of type `T` can show: for bfloat16, within 1e-4.
template <class T>
INLINE Floats exp_negative_for(Floats x) {
  if constexpr (sizeof(T) == sizeof(float)) return exp_negative(x);
  constexpr float kLog2E = 1.44269504f, kRounder = 0x1.8p23f + 127;
  const Floats power = larger(splat(-127.f), x * kLog2E);  // whose exponent's bits make a zero
  const Floats rounded = power + kRounder, rest = power - (rounded - kRounder);
  return polynomial(rest, 0.05517f, 0.24261f, 0.69326f, 0.99993f) * (Floats)((Words)rounded << 23);
}

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

template <class T>
INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_negative_for<T>(-magnitude(x));
  return (x < 0.f ? small : splat(1.f)) / (1.f + small);
}

INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats small = exp_negative(-2.f * magnitude(x)), size = (1.f - small) / (1.f + small);
  // Near zero that difference loses its digits, and a series has them all.
  const Floats series = x * polynomial(x * x, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f);
  return magnitude(x) < 0.25f ? series : x < 0.f ? -size : size;
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
INLINE Floats normal_cdf(Floats x) {
  const Floats z = magnitude(x) * 0.70710678f;
  const Floats t = 1.f / polynomial(z, 0.3275911f, 1.f);
  const Floats series =
      polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
  const Floats tail = 0.5f * t * series * exp_negative(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

}  // namespace
}  // namespace splitserve
