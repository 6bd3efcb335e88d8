#include "step.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace splitserve {
namespace {

void check_at_most(const char* what, int64_t count, int64_t limit) {
  if (count > limit) {
    throw std::invalid_argument(std::string(what) + ": " + std::to_string(count) +
                                ", and the most is " + std::to_string(limit));
  }
}

void check(const Chunk& chunk, const Limits& limits) {
  if (chunk.token_ids.empty()) throw std::invalid_argument("a chunk has no tokens");
  if (chunk.start < 0) throw std::invalid_argument("a chunk starts at a negative position");
  const int64_t end = int64_t{chunk.start} + chunk.token_ids.size();
  check_at_most("positions in a sequence", end, limits.positions);
  check_at_most("positions for a chunk's blocks", end, chunk.blocks.size() * limits.block_size);
  check_range("token id", chunk.token_ids, limits.vocab_size);
  check_range("block", chunk.blocks, limits.blocks);
}

}  // namespace

void check_range(const char* what, const std::vector<int>& values, int end) {
  for (const int value : values) {
    if (value < 0 || value >= end) {
      throw std::invalid_argument(std::string(what) + " " + std::to_string(value) +
                                  " is outside 0 to " + std::to_string(end - 1));
    }
  }
}

Step::Step(std::vector<Chunk> chunks, const Limits& limits) : chunks_(std::move(chunks)) {
  check_at_most("chunks in a step", chunks_.size(), limits.step_chunks);
  for (const Chunk& chunk : chunks_) {
    check(chunk, limits);
    check_at_most("tokens in a step", tokens() + chunk.token_ids.size(), limits.step_tokens);
    append(chunk);
  }
  mark_continued_spans(limits.block_size);
}

// By slots of the pool, since chunks don't say whose they are, and may come in any order.
void Step::mark_continued_spans(int block_size) {
  const auto slot = [=](const Span& span, int position) {
    return int64_t{span.blocks[position / block_size]} * block_size + position % block_size;
  };
  std::vector<int64_t> starts;
  for (const Span& span : spans_) starts.push_back(slot(span, span.position));
  std::ranges::sort(starts);
  for (Span& span : spans_) {
    const int end = span.position + span.tokens;
    span.is_continued = end % block_size && std::ranges::binary_search(starts, slot(span, end));
  }
}

void Step::append(const Chunk& chunk) {
  int position = chunk.start;
  for (const int token_id : chunk.token_ids) {
    if (position == chunk.start || position % kSpanTokens == 0) {
      spans_.push_back({tokens(), 0, position, chunk.blocks.data(), false});
    }
    ++spans_.back().tokens;
    token_ids_.push_back(token_id);
    positions_.push_back(position++);
  }
  if (!chunk.draws) return;
  drawn_spans_.push_back({int(drawn_rows_.size()), 1, position - 1, chunk.blocks.data(), false});
  drawn_rows_.push_back(tokens() - 1);
  drawn_positions_.push_back(position - 1);
}

Batch Step::batch() const {
  return {tokens(), token_ids_.data(), positions_.data(), int(spans_.size()), spans_.data()};
}

Batch Step::drawn_batch() const {
  const int count = drawn_rows_.size();
  return {count, nullptr, drawn_positions_.data(), count, drawn_spans_.data()};
}

}  // namespace splitserve
