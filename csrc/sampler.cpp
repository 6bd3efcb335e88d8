#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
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
  Row(const Kernels& kernels, std::span<const float> logits, const SamplingMetadata& metadata)
      : kernels_(kernels),
        logits_(logits),
        metadata_(metadata),
        key_(mix(mix(metadata.seed) + metadata.position)),
        maxima_(ceil_div(logits.size(), kLogitBlock)) {}

  int sample() {
    if (!kernels_.block_maxima(logits_.data(), logits_.size(), maxima_.data())) return kNoToken;
    const auto best_block = std::ranges::max_element(maxima_);
    top_ = *best_block;
    if (top_ == -kInfinity) return kNoToken;
    const auto from = logits_.begin() + (best_block - maxima_.begin()) * kLogitBlock;
    likeliest_ = std::find(from, logits_.end(), top_) - logits_.begin();
    if (metadata_.temperature == 0) return likeliest_;

    const float floor = std::max(top_k_floor(), min_p_floor());
    int token = winner_above(floor);
    if (metadata_.top_p >= 1 || logits_[token] == top_) return token;
    // When a winner lies outside the nucleus, the whole nucleus is likelier than it.
    const double nucleus = metadata_.top_p * mass_above(floor);
    while (logits_[token] < top_ && mass_above(logits_[token]) >= nucleus) {
      token = winner_above(logits_[token]);
    }
    return token;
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

  float top_k_floor() const {
    const size_t k = metadata_.top_k;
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

  float min_p_floor() const {
    if (metadata_.min_p == 0) return -kInfinity;
    return just_below(top_ + metadata_.temperature * std::log(metadata_.min_p));
  }

  double mass_above(float floor) const {
    const float scale = std::min<double>(1 / metadata_.temperature, kLargest);
    double mass = 0;
    for_blocks_above(floor, [&](int, std::span<const float> block, float) {
      mass += kernels_.mass_above(block.data(), block.size(), floor, top_, scale);
    });
    return mass;
  }

  double score(float logit) const {
    return logit == top_
               ? 0
               : (double{logit} - top_) / metadata_.temperature;  // `top_` may be infinite
  }

  // The largest score plus noise. Noise is below `-log(uniform)`, so a token can take the lead only
  // if `uniform < exp(score - lead)`, and hardly any needs its logarithms taken.
  int winner_above(float floor) const {
    uint32_t bits[kLogitBlock];
    kernels_.noise_bits(key_, likeliest_, bits);
    int winner = likeliest_;
    double lead = gumbel(bits[0]);
    for_blocks_above(floor, [&](int first, std::span<const float> block, float maximum) {
      constexpr float kRoundingMargin = 1.001f;
      const double bound = kRoundingMargin * std::exp(float(score(maximum) - lead));
      if (bound < uniform(0) || bound < uniform(kernels_.noise_bits(key_, first, bits))) return;
      for (size_t i = 0; i < block.size(); ++i) {
        if (bound < uniform(bits[i]) || block[i] <= floor) continue;
        if (const double total = score(block[i]) + gumbel(bits[i]); total > lead) {
          lead = total;
          winner = first + i;
        }
      }
    });
    return winner;
  }

  const Kernels& kernels_;
  const std::span<const float> logits_;
  const SamplingMetadata& metadata_;
  const uint64_t key_;
  std::vector<float> maxima_;
  float top_ = 0;
  int likeliest_ = 0;
};

}  // namespace

std::vector<int> sample(const Kernels& kernels, ThreadPool& pool, float* logits, int vocab_size,
                        std::span<const SamplingMetadata> samples) {
  for (const SamplingMetadata& metadata : samples) check(metadata, vocab_size);
  std::vector<int> tokens(samples.size());
  pool.for_each(samples.size(), [&](int index) {
    const std::span row(logits + size_t(index) * vocab_size, vocab_size);
    apply_bias_and_masks(row, samples[index]);
    apply_penalties(row, samples[index]);
    tokens[index] = Row(kernels, row, samples[index]).sample();
  });
  return tokens;
}

}  // namespace splitserve
