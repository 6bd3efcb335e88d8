#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "step.h"
#include "thread_pool.h"

namespace splitserve {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();

// These three repeat `backends/noise.py`.
uint64_t mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

double uniform(uint32_t bits) { return ((bits >> 1) + 0.5) * 0x1p-31; }

float gumbel(uint32_t bits) { return -std::log(-std::log1p(-uniform(bits))); }

float just_below(float logit) { return std::nextafter(logit, -kInfinity); }

void check(const SamplingMetadata& metadata, int vocab_size) {
  check_range("token id", metadata.history, vocab_size);
  check_range("token id", metadata.banned, vocab_size);
  for (const auto& [token, bias] : metadata.biases) check_range("token id", {token}, vocab_size);
  if (metadata.given) check_range("token id", {*metadata.given}, vocab_size);
  if (metadata.logprobs.value_or(0) < 0) throw std::invalid_argument("logprobs is negative");
  if (!metadata.allowed.empty() && metadata.allowed.size() * 8 < size_t(vocab_size)) {
    throw std::invalid_argument("a mask is shorter than the vocabulary");
  }
}

void apply_bias_and_masks(std::span<float> logits, const SamplingMetadata& metadata) {
  for (const auto& [token, bias] : metadata.biases) logits[token] += bias;
  for (const int token : metadata.banned) logits[token] = -kInfinity;
  if (metadata.allowed.empty()) return;
  for (size_t first = 0; first < logits.size(); first += 8) {
    const uint8_t bits = metadata.allowed[first / 8];
    if (bits == 0xFF) continue;
    if (bits == 0 && first + 8 <= logits.size()) {
      std::fill_n(&logits[first], 8, -kInfinity);
      continue;
    }
    for (size_t token = first; token < std::min(first + 8, logits.size()); ++token) {
      if (!(bits >> (token - first) & 1)) logits[token] = -kInfinity;
    }
  }
}

void apply_penalties(std::span<float> logits, const SamplingMetadata& metadata) {
  if (metadata.history.empty()) return;
  constexpr int kUnseen = -1;
  std::vector<int> outputs(logits.size(), kUnseen);  // times that each token was generated
  for (int i = 0; const int token : metadata.history) {
    outputs[token] = std::max(outputs[token], 0) + (i++ >= metadata.prompt_length);
  }
  for (const int token : metadata.history) {
    const int count = std::exchange(outputs[token], kUnseen);
    if (count == kUnseen) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / metadata.repetition_penalty : logit * metadata.repetition_penalty;
    if (count > 0) logit -= metadata.frequency_penalty * count + metadata.presence_penalty;
  }
}

float kth_largest(std::vector<float> values, size_t k) {
  std::ranges::nth_element(values, values.begin() + (k - 1), std::greater());
  return values[k - 1];
}

// A row of logits, with the maximum of each block: most blocks then need no second look.
// Every rule keeps the tokens above some logit, here called the floor.
class Row {
 public:
  Row(const Kernels& kernels, std::span<const float> logits)
      : kernels_(kernels), logits_(logits), maxima_(ceil_div(logits.size(), kLogitBlock)) {
    if (!kernels.block_maxima(logits.data(), logits.size(), maxima_.data())) return;
    const auto best_block = std::ranges::max_element(maxima_);
    top_ = *best_block;
    const auto from = logits.begin() + (best_block - maxima_.begin()) * kLogitBlock;
    likeliest_ = std::find(from, logits.end(), top_) - logits.begin();
  }

  std::optional<int> sample(const SamplingMetadata& metadata) const {
    if (top_ == -kInfinity) return std::nullopt;
    const double temperature = metadata.temperature;
    if (temperature == 0) return likeliest_;

    const uint64_t key = mix(mix(metadata.seed) + metadata.position);
    const float floor = std::max(top_k_floor(metadata.top_k), min_p_floor(metadata));
    int token = winner_above(floor, temperature, key);
    if (metadata.top_p >= 1 || logits_[token] == top_) return token;
    // When a winner lies outside the nucleus, the whole nucleus is likelier than it.
    const double nucleus = metadata.top_p * mass_above(floor, temperature);
    while (logits_[token] < top_ && mass_above(logits_[token], temperature) >= nucleus) {
      token = winner_above(logits_[token], temperature, key);
    }
    return token;
  }

  // `token` with its log-probability, and those of the `count` likeliest.
  SamplerOutput with_logprobs(std::optional<int> token, size_t count) const {
    if (!token || std::isinf(top_)) return {};
    const double log_sum = top_ + std::log(mass_above(-kInfinity, 1));
    const float own = logits_[*token];
    TokenLogprobs result{own - log_sum, 1, {}};
    for_blocks_above(own, [&](int, std::span<const float> block, float) {
      result.rank += kernels_.count_above(block.data(), block.size(), own);
    });
    for (const int other : likeliest(count)) {
      result.likeliest.emplace_back(other, logits_[other] - log_sum);
    }
    return {token, std::move(result)};
  }

 private:
  // Calls `visit(first token, logits, their maximum)` for each block that rises above `floor`.
  template <class Visit>
  void for_blocks_above(float floor, Visit visit) const {
    for (size_t first = 0; const float maximum : maxima_) {
      const size_t count = std::min<size_t>(kLogitBlock, logits_.size() - first);
      if (maximum > floor) visit(int(first), logits_.subspan(first, count), maximum);
      first += kLogitBlock;
    }
  }

  // The best `count` tokens in order. Of equal ones, the lowest comes first.
  std::vector<int> likeliest(size_t count) const {
    std::vector<int> tokens;
    if (count == 0) return tokens;
    if (const float floor = top_k_floor(count); floor == -kInfinity) {
      tokens.resize(logits_.size());
      std::iota(tokens.begin(), tokens.end(), 0);
    } else {
      for_blocks_above(floor, [&](int token, std::span<const float> block, float) {
        for (size_t i = 0; i < block.size(); ++i) {
          if (block[i] > floor) tokens.push_back(token + i);
        }
      });
    }
    count = std::min(count, tokens.size());
    std::ranges::partial_sort(tokens, tokens.begin() + count, {},
                              [&](int token) { return std::pair(-logits_[token], token); });
    tokens.resize(count);
    return tokens;
  }

  float top_k_floor(size_t k) const {
    if (k == 0 || k >= logits_.size()) return -kInfinity;
    // The best k blocks hold at least k tokens that are as good as the least of their maxima.
    const float bound = k <= maxima_.size() ? just_below(kth_largest(maxima_, k)) : -kInfinity;
    std::vector<float> contenders;
    for_blocks_above(bound, [&](int, std::span<const float> block, float) {
      std::ranges::copy_if(block, std::back_inserter(contenders),
                           [&](float logit) { return logit > bound; });
    });
    return contenders.size() < k ? -kInfinity : just_below(kth_largest(std::move(contenders), k));
  }

  float min_p_floor(const SamplingMetadata& metadata) const {
    if (metadata.min_p == 0) return -kInfinity;
    return just_below(top_ + metadata.temperature * std::log(metadata.min_p));
  }

  double mass_above(float floor, double temperature) const {
    const float scale = std::min<double>(1 / temperature, kLargest);
    double mass = 0;
    for_blocks_above(floor, [&](int, std::span<const float> block, float) {
      mass += kernels_.mass_above(block.data(), block.size(), floor, top_, scale);
    });
    return mass;
  }

  double score(float logit, double temperature) const {
    return logit == top_ ? 0 : (double{logit} - top_) / temperature;  // `top_` may be infinite
  }

  // The largest score plus noise. Noise is below `-log(uniform)`, so a token can take the lead only
  // if `uniform < exp(score - lead)`, and hardly any needs its logarithms taken.
  int winner_above(float floor, double temperature, uint64_t key) const {
    uint32_t bits[kLogitBlock];
    kernels_.noise_bits(key, likeliest_, bits);
    int winner = likeliest_;
    double lead = gumbel(bits[0]);
    for_blocks_above(floor, [&](int first, std::span<const float> block, float maximum) {
      constexpr float kRoundingMargin = 1.001f;
      const double bound = kRoundingMargin * std::exp(float(score(maximum, temperature) - lead));
      if (bound < uniform(0) || bound < uniform(kernels_.noise_bits(key, first, bits))) return;
      for (size_t i = 0; i < block.size(); ++i) {
        if (bound < uniform(bits[i]) || block[i] <= floor) continue;
        if (const double total = score(block[i], temperature) + gumbel(bits[i]); total > lead) {
          lead = total;
          winner = first + i;
        }
      }
    });
    return winner;
  }

  const Kernels& kernels_;
  const std::span<const float> logits_;
  std::vector<float> maxima_;
  float top_ = -kInfinity;  // and left so if any logit is NaN
  int likeliest_ = 0;
};

bool has_logits_processors(const SamplingMetadata& metadata) {
  return !(metadata.biases.empty() && metadata.banned.empty() && metadata.allowed.empty() &&
           metadata.history.empty());
}

std::optional<int> process_and_sample(const Kernels& kernels, std::span<float> logits,
                                      const SamplingMetadata& metadata) {
  apply_bias_and_masks(logits, metadata);
  apply_penalties(logits, metadata);
  return Row(kernels, logits).sample(metadata);
}

SamplerOutput sample_row(const Kernels& kernels, std::span<float> logits,
                         const SamplingMetadata& metadata) {
  if (!metadata.logprobs) return {process_and_sample(kernels, logits, metadata), std::nullopt};
  const Row raw(kernels, logits);
  if (metadata.given) return raw.with_logprobs(metadata.given, *metadata.logprobs);
  if (!has_logits_processors(metadata)) {
    return raw.with_logprobs(raw.sample(metadata), *metadata.logprobs);
  }
  // The token's rank is among the raw logits, so they must outlast the processors.
  std::vector<float> copy(logits.begin(), logits.end());
  return raw.with_logprobs(process_and_sample(kernels, copy, metadata), *metadata.logprobs);
}

}  // namespace

std::vector<SamplerOutput> sample(const Kernels& kernels, ThreadPool& pool, float* logits,
                                  int vocab_size, std::span<const SamplingMetadata> samples) {
  for (const SamplingMetadata& metadata : samples) check(metadata, vocab_size);
  std::vector<SamplerOutput> outputs(samples.size());
  pool.for_each(samples.size(), [&](int index) {
    const std::span row(logits + size_t(index) * vocab_size, vocab_size);
    outputs[index] = sample_row(kernels, row, samples[index]);
  });
  return outputs;
}

}  // namespace splitserve
