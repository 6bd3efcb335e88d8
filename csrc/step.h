// One step's chunks, checked and flattened into rows. The kernels trust whatever gets past here.
#pragma once

#include <optional>
#include <vector>

#include "kernels/kernels.h"

namespace splitserve {

struct Limits {
  int vocab_size;
  int positions;
  int max_num_batched_tokens;
  int max_num_seqs;
  int max_logit_rows;
  int blocks;
  int block_size;
  std::vector<int> windows;       // for each cache group, the most positions that a token sees
  std::vector<int> state_blocks;  // for each, the blocks of a recurrent state, or 0

  int blocks_of_state(size_t group) const {
    return group < state_blocks.size() ? state_blocks[group] : 0;
  }
};

// Where a chunk also writes its recurrent states, as they are after `length` tokens.
struct Snapshot {
  int length;
  std::vector<std::vector<int>> block_tables;
};

struct Chunk {
  int start;
  std::vector<int> token_ids;
  std::vector<std::vector<int>> block_tables;  // for each cache group
  int logit_rows;                              // for its last tokens
  std::optional<Snapshot> snapshot;
};

// Throws `std::invalid_argument` unless `0 <= value < end` for every value.
void check_range(const char* what, const std::vector<int>& values, int end);

class Step {
 public:
  Step(std::vector<Chunk> chunks, const Limits& limits);
  Step(const Step&) = delete;

  Batch batch(int group = 0) const;
  Batch logit_batch(int group) const;  // of the logit rows alone, numbered from 0
  // A group of recurrent states has these, and no spans.
  const std::vector<StateChunk>& state_chunks(int group) const { return state_chunks_[group]; }
  int tokens() const { return token_ids_.size(); }
  // The rows whose logits are wanted.
  const std::vector<int>& logit_rows() const { return logit_rows_; }

 private:
  void append(const Chunk& chunk, const Limits& limits);
  static void mark_continued_spans(std::vector<Span>& spans, int block_size);

  std::vector<Chunk> chunks_;  // spans point at their block tables
  std::vector<int> token_ids_, positions_, logit_rows_, logit_positions_;
  std::vector<std::vector<Span>> spans_, logit_spans_;  // for each cache group
  std::vector<std::vector<StateChunk>> state_chunks_;   // likewise
};

}  // namespace splitserve
