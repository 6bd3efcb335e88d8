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

void check_value(const char* what, int value, int end) {
  if (value < 0 || value >= end) {
    throw std::invalid_argument(std::string(what) + " " + std::to_string(value) +
                                " is outside 0 to " + std::to_string(end - 1));
  }
}

void check_table(const std::vector<int>& table, const Chunk& chunk, int window,
                 const Limits& limits) {
  const int64_t end = int64_t{chunk.start} + chunk.token_ids.size();
  check_at_most("positions for a chunk's blocks", end, table.size() * limits.block_size);
  const size_t first_seen = std::max(0, chunk.start - window + 1) / limits.block_size;
  for (size_t index = 0; index < table.size(); ++index) {
    if (index >= first_seen || table[index] != kNullBlock) {
      check_value("block", table[index], limits.blocks);
    }
  }
}

void check_state_table(const std::vector<int>& table, size_t blocks, const Limits& limits) {
  if (table.size() != blocks) {
    throw std::invalid_argument("a recurrent state fills " + std::to_string(blocks) +
                                " blocks, not " + std::to_string(table.size()));
  }
  check_range("block", table, limits.blocks);
}

void check_snapshot(const Snapshot& snapshot, const Chunk& chunk, const Limits& limits) {
  if (snapshot.length <= chunk.start || snapshot.length - chunk.start > ssize(chunk.token_ids)) {
    throw std::invalid_argument("a snapshot must follow one of its chunk's tokens");
  }
  if (snapshot.block_tables.size() != limits.windows.size()) {
    throw std::invalid_argument("a snapshot needs one block table for each cache group");
  }
  for (size_t group = 0; group < limits.windows.size(); ++group) {
    if (const int blocks = limits.blocks_of_state(group)) {
      check_state_table(snapshot.block_tables[group], blocks, limits);
    }
  }
}

// Spans for `count` of a chunk's tokens, which are at `position` and `row` onwards.
void add_spans(std::vector<Span>& spans, const std::vector<int>& table, int row, int position,
               int count) {
  for (int done = 0; done < count; done += spans.back().tokens) {
    const int tokens = std::min(count - done, kSpanTokens - (position + done) % kSpanTokens);
    spans.push_back({row + done, tokens, position + done, table.data(), false});
  }
}

void check(const Chunk& chunk, const Limits& limits) {
  if (chunk.token_ids.empty()) throw std::invalid_argument("a chunk has no tokens");
  if (chunk.start < 0) throw std::invalid_argument("a chunk starts at a negative position");
  const int64_t end = int64_t{chunk.start} + chunk.token_ids.size();
  check_at_most("positions in a sequence", end, limits.positions);
  check_at_most("rows of logits for a chunk", chunk.logit_rows, chunk.token_ids.size());
  check_range("token id", chunk.token_ids, limits.vocab_size);
  if (chunk.block_tables.size() != limits.windows.size()) {
    throw std::invalid_argument("a chunk needs one block table for each cache group");
  }
  for (size_t group = 0; group < limits.windows.size(); ++group) {
    if (const int blocks = limits.blocks_of_state(group)) {
      check_state_table(chunk.block_tables[group], blocks, limits);
    } else {
      check_table(chunk.block_tables[group], chunk, limits.windows[group], limits);
    }
  }
  if (chunk.snapshot) check_snapshot(*chunk.snapshot, chunk, limits);
}

}  // namespace

void check_range(const char* what, const std::vector<int>& values, int end) {
  for (const int value : values) check_value(what, value, end);
}

Step::Step(std::vector<Chunk> chunks, const Limits& limits)
    : chunks_(std::move(chunks)),
      spans_(limits.windows.size()),
      logit_spans_(limits.windows.size()),
      state_chunks_(limits.windows.size()) {
  check_at_most("chunks in a step", chunks_.size(), limits.max_num_seqs);
  for (const Chunk& chunk : chunks_) {
    check(chunk, limits);
    check_at_most("tokens in a step", tokens() + chunk.token_ids.size(),
                  limits.max_num_batched_tokens);
    append(chunk, limits);
  }
  check_at_most("rows of logits in a step", logit_rows_.size(), limits.max_logit_rows);
  for (std::vector<Span>& spans : spans_) mark_continued_spans(spans, limits.block_size);
}

// By slots of the pool, since chunks don't say whose they are, and may come in any order.
void Step::mark_continued_spans(std::vector<Span>& spans, int block_size) {
  const auto slot = [=](const Span& span, int position) {
    return int64_t{span.blocks[position / block_size]} * block_size + position % block_size;
  };
  std::vector<int64_t> starts;
  for (const Span& span : spans) starts.push_back(slot(span, span.position));
  std::ranges::sort(starts);
  for (Span& span : spans) {
    const int end = span.position + span.tokens;
    span.is_continued = end % block_size && std::ranges::binary_search(starts, slot(span, end));
  }
}

void Step::append(const Chunk& chunk, const Limits& limits) {
  const int count = chunk.token_ids.size(), first_wanted = count - chunk.logit_rows;
  for (size_t group = 0; group < spans_.size(); ++group) {
    const std::vector<int>& table = chunk.block_tables[group];
    if (limits.blocks_of_state(group)) {
      const auto& snapshot = chunk.snapshot;
      state_chunks_[group].push_back({tokens(), count, chunk.start == 0, table.data(),
                                      snapshot ? snapshot->length - chunk.start : 0,
                                      snapshot ? snapshot->block_tables[group].data() : nullptr});
      continue;
    }
    add_spans(spans_[group], table, tokens(), chunk.start, count);
    add_spans(logit_spans_[group], table, logit_rows_.size(), chunk.start + first_wanted,
              chunk.logit_rows);
  }
  for (int index = 0; index < count; ++index) {
    if (index >= first_wanted) {
      logit_rows_.push_back(tokens());
      logit_positions_.push_back(chunk.start + index);
    }
    token_ids_.push_back(chunk.token_ids[index]);
    positions_.push_back(chunk.start + index);
  }
}

Batch Step::batch(int group) const {
  const std::vector<Span>& spans = spans_[group];
  return {tokens(), token_ids_.data(), positions_.data(), int(spans.size()), spans.data()};
}

Batch Step::logit_batch(int group) const {
  const std::vector<Span>& spans = logit_spans_[group];
  const int rows = logit_rows_.size();
  return {rows, nullptr, logit_positions_.data(), int(spans.size()), spans.data()};
}

}  // namespace splitserve
