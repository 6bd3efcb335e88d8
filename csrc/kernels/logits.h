// The sampler's passes over a row of logits.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace splitserve {
namespace {

bool block_maxima(const float* logits, int count, float* maxima) {
  Floats invalid{};
  for (int first = 0; first < count; first += kLogitBlock) {
    Floats tops = splat(-kInfinity);
    UNROLL for (int lane = 0; lane < kLogitBlock; lane += kLanes) {
      const Floats values = load_first(logits + first + lane, count - first - lane, -kInfinity);
      tops = larger(tops, values);
      invalid = (Floats)((Words)invalid | (Words)(values != values));
    }
    *maxima++ = largest_of(tops);
  }
  return sum_of(invalid) == 0;
}

float mass_above(const float* logits, int count, float floor, float top, float scale) {
  Floats mass{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load_first(logits + i, count - i, -kInfinity);
    mass += values > floor ? exp_negative((values - top) * scale) : Floats{};
  }
  return sum_of(mass);
}

int count_above(const float* logits, int count, float floor) {
  Words above{};  // a true comparison is -1
  for (int i = 0; i < count; i += kLanes) {
    above -= (Words)(load_first(logits + i, count - i, -kInfinity) > floor);
  }
  return reduce(above, [](Words a, Words b) { return a + b; });
}

// MurmurHash3's finaliser, as in `backends/noise.py`.
INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

uint32_t noise_bits(uint64_t key, int first_token, uint32_t* bits) {
  const auto smaller = [](Words a, Words b) { return a < b ? a : b; };
  Words least = splat(~0u);
  UNROLL for (int i = 0; i < kLogitBlock; i += kLanes) {
    const Words tokens = lane_numbers() + uint32_t(first_token + i);
    const Words mixed = mix(mix(tokens ^ uint32_t(key)) + uint32_t(key >> 32));
    __builtin_memcpy(bits + i, &mixed, sizeof mixed);
    least = smaller(least, mixed);
  }
  return reduce(least, smaller);
}

}  // namespace
}  // namespace splitserve
