// Samples tokens as `Backend.sample` in `backends/base.py` defines, without sorting.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace splitserve {

constexpr int kNoToken = -2;  // `NO_TOKEN` in `backends/base.py`

struct SamplingMetadata {
  double temperature;
  int64_t top_k;
  double top_p, min_p;
  uint64_t seed;
  double presence_penalty, frequency_penalty, repetition_penalty;
  int position;
  int prompt_length;
  std::vector<int> history;
  std::vector<std::pair<int, float>> biases;
  std::vector<int> banned;
  std::string allowed;  // a bit a token, the lowest first; empty for no mask
};

// `logits` has a row of `vocab_size` for each of `samples`, and may be overwritten.
std::vector<int> sample(const Kernels&, ThreadPool&, float* logits, int vocab_size,
                        std::span<const SamplingMetadata> samples);

}  // namespace splitserve
