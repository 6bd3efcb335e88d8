// From a router's logits to each row's experts and their weights, as `models/routing.py` has it.
#pragma once

#include <span>
#include <vector>

namespace splitserve {

struct Routing {
  int count;
  int top_k;
  bool sigmoid;                        // rather than softmax
  std::vector<float> correction_bias;  // or empty
  int groups;
  int top_groups;
  bool renormalise;
  float scale;
  std::vector<float> scales;  // one more for each expert, or empty
  bool is_shared;             // every row goes through it, so it is no part of the load
};

struct Choice {
  int expert;
  float weight;
};

// Throws `std::invalid_argument` unless every row can be given `top_k` different experts.
void check(const Routing&);

// Scratch for one thread.
class Router {
 public:
  explicit Router(const Routing&);

  // Gives `top_k` different experts in order of number, whatever the logits hold.
  void choose(const float* logits, std::span<Choice> choices);

 private:
  void score(const float* logits);
  void keep_best_groups();

  const Routing& routing_;
  std::vector<float> scores_, keys_, group_keys_;
  std::vector<int> best_;
};

}  // namespace splitserve
