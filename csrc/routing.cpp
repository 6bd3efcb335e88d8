#include "routing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace splitserve {
namespace {

constexpr float kLeftOut = -std::numeric_limits<float>::infinity();

// The places of the `count` largest keys, from the largest down. In a tie the first wins.
void find_best(std::span<const float> keys, int count, std::vector<int>& best) {
  best.resize(count);
  int found = 0;
  for (int index = 0; index < int(keys.size()); ++index) {
    if (found == count && !(keys[index] > keys[best[count - 1]])) continue;
    int place = found < count ? found++ : count - 1;
    for (; place > 0 && keys[index] > keys[best[place - 1]]; --place) best[place] = best[place - 1];
    best[place] = index;
  }
}

}  // namespace

void check(const Routing& routing) {
  const bool has_groups = routing.count > 0 && routing.groups > 0 &&
                          routing.count % routing.groups == 0 && routing.top_groups > 0 &&
                          routing.top_groups <= routing.groups;
  if (!has_groups || routing.top_k < 1 ||
      routing.top_k > routing.count / routing.groups * routing.top_groups) {
    throw std::invalid_argument("the routing can't give each row its experts");
  }
  if (!routing.correction_bias.empty() && routing.correction_bias.size() != size_t(routing.count)) {
    throw std::invalid_argument("a correction bias needs one value for each expert");
  }
  if (!routing.scales.empty() && routing.scales.size() != size_t(routing.count)) {
    throw std::invalid_argument("each expert needs one scale");
  }
}

Router::Router(const Routing& routing)
    : routing_(routing), scores_(routing.count), keys_(routing.count) {}

void Router::choose(const float* logits, std::span<Choice> choices) {
  score(logits);
  keys_ = scores_;
  for (size_t expert = 0; expert < routing_.correction_bias.size(); ++expert) {
    keys_[expert] += routing_.correction_bias[expert];
  }
  if (routing_.top_groups < routing_.groups) keep_best_groups();
  find_best(keys_, routing_.top_k, best_);
  std::ranges::sort(best_);

  float total = 0;
  for (const int expert : best_) total += scores_[expert];
  const float divisor = routing_.renormalise ? total + 1e-20f : 1;
  std::ranges::transform(best_, choices.begin(), [&](int expert) {
    const float own = routing_.scales.empty() ? 1 : routing_.scales[expert];
    return Choice{expert, scores_[expert] / divisor * own * routing_.scale};
  });
}

void Router::score(const float* logits) {
  const int count = routing_.count;
  if (routing_.sigmoid) {
    for (int i = 0; i < count; ++i) scores_[i] = 1 / (1 + std::exp(-logits[i]));
    return;
  }
  const float top = *std::max_element(logits, logits + count);
  float total = 0;
  for (int i = 0; i < count; ++i) total += scores_[i] = std::exp(logits[i] - top);
  for (float& score : scores_) score /= total;
}

void Router::keep_best_groups() {
  const int size = routing_.count / routing_.groups;
  const auto members = [&](int group) { return std::span(keys_).subspan(group * size, size); };
  group_keys_.assign(routing_.groups, 0);
  for (int group = 0; group < routing_.groups; ++group) {
    find_best(members(group), std::min(2, size), best_);
    for (const int member : best_) group_keys_[group] += members(group)[member];
  }
  find_best(group_keys_, routing_.top_groups, best_);
  for (int group = 0; group < routing_.groups; ++group) {
    if (std::ranges::find(best_, group) == best_.end()) std::ranges::fill(members(group), kLeftOut);
  }
}

}  // namespace splitserve
