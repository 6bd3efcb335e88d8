// One step's chunks, checked and flattened into rows. The kernels trust whatever gets past here.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace splitserve {

struct Limits {
  int vocab_size;
  int positions;
  int step_tokens;
  int step_chunks;
  int blocks;
  int block_size;
};

struct Chunk {
  int start;
  std::vector<int> token_ids;
  std::vector<int> blocks;
  bool draws;
};

// Throws `std::invalid_argument` unless `0 <= value < end` for every value.
void check_range(const char* what, const std::vector<int>& values, int end);

class Step {
 public:
  Step(std::vector<Chunk> chunks, const Limits& limits);
  Step(const Step&) = delete;

  Batch batch() const;
  Batch drawn_batch() const;  // of the drawn rows alone, numbered afresh
  int tokens() const { return token_ids_.size(); }
  // The rows whose logits are wanted.
  const std::vector<int>& drawn_rows() const { return drawn_rows_; }

 private:
  void append(const Chunk& chunk);
  void mark_continued_spans(int block_size);

  std::vector<Chunk> chunks_;  // spans point at their block tables
  std::vector<int> token_ids_, positions_, drawn_rows_, drawn_positions_;
  std::vector<Span> spans_, drawn_spans_;
};

}  // namespace splitserve
