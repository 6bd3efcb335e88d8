// Tokens and log-probabilities as `Backend.sample` in `backends/base.py` defines them.
// The vocabulary is never sorted.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace splitserve {

// These three mirror the structs of the same names in `protocol/`.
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
  std::optional<int> logprobs, given;
};

struct TokenLogprobs {
  double logprob;
  int rank;
  std::vector<std::pair<int, double>> likeliest;
};

struct SamplerOutput {
  std::optional<int> token_id;
  std::optional<TokenLogprobs> logprobs;
};

// `logits` has a row of `vocab_size` for each of `samples`, and may be overwritten.
std::vector<SamplerOutput> sample(const Kernels&, ThreadPool&, float* logits, int vocab_size,
                                  std::span<const SamplingMetadata> samples);

}  // namespace splitserve
