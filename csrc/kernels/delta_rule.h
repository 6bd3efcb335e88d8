// The gated delta rule, for prefill and decode alike: the convolution, the recurrence one token at
// a time, and the gated norm. `ops.GatedDeltaRule` has the maths.
#pragma once

#include "../thread_pool.h"
#include "delta_state.h"
#include "operands.h"

namespace splitserve {
namespace {

constexpr int kConvRows = 16;    // in an item of the convolution
constexpr int kConvVectors = 4;  // in flight at once
constexpr int kLeadTokens = 4;   // how far the recurrence fetches ahead
constexpr float kLengthEpsilon = 1e-6f;

INLINE Floats silu(Floats x) { return x * sigmoid<float>(x); }

template <class Stored>
class DeltaRuleStep {
 public:
  DeltaRuleStep(const DeltaRule& op, const StateChunk* chunks, int count)
      : op_(op),
        chunks_(chunks),
        count_(count),
        rows_(chunks[count - 1].first_row + chunks[count - 1].tokens),
        groups_(ceil_div(op.value_dim, kStateColumns)),
        all_value_heads_(op.heads * op.value_heads),
        gates_at_(2 * op.heads * op.key_dim + all_value_heads_ * op.value_dim),
        betas_at_(gates_at_ + all_value_heads_ * op.value_dim),
        output_(op.output, rows_, all_value_heads_ * op.value_dim) {}

  void run(ThreadPool& pool) const {
    pool.for_each(ceil_div(rows_, kConvRows) * op_.heads, [&](int item) {
      const int first = item / op_.heads * kConvRows;
      prepare(item % op_.heads, first, min(rows_, first + kConvRows));
    });
    pool.for_each(recurrences(), [&](int item) { without_denormals([&] { recur(item); }); });
    pool.for_each(output_.tiles.parts() * op_.heads,
                  [&](int item) { finish(item / op_.heads, item % op_.heads); });
  }

 private:
  using T = Operand<Stored>;

  // A key head's query, its key, or one of its values.
  struct Part {
    int width;
    int column;   // of the projections
    int channel;  // of the state's inputs
    int place;    // in the scratch
  };

  int parts() const { return 2 + op_.value_heads; }

  Part part_of(int head, int index) const {
    const int keys = op_.key_dim, values = op_.value_dim, own = index - 2;
    if (index < 2) {
      return {keys, (index * op_.heads + head) * keys, index * keys,
              index * round_up(keys, kStrip)};
    }
    return {values, 2 * op_.heads * keys + (head * op_.value_heads + own) * values,
            2 * keys + own * values, delta_values_at(op_, own)};
  }

  const float* projected(size_t row) const {
    return op_.projected + row * (betas_at_ + 2 * all_value_heads_);
  }

  float* scratch(size_t head, int row) const {
    return op_.scratch + (head * rows_ + row) * delta_scratch_width(op_);
  }

  int input_offset(const Part& part, int slot) const {
    const int values = op_.value_heads * op_.value_dim;
    return values * op_.key_dim + slot * (2 * op_.key_dim + values) + part.channel;
  }

  // The convolution's input at a token of the chunk, or before it, in which case it fills `room`.
  const float* input(const StateChunk& chunk, int head, const Part& part, int token,
                     float* room) const {
    if (token >= 0) return projected(chunk.first_row + token) + part.column;
    if (chunk.is_new) {
      __builtin_memset(room, 0, part.width * sizeof(float));
    } else {
      StatePages(op_, chunk.blocks, head)
          .read(input_offset(part, token + op_.conv_size - 1), part.width, room);
    }
    return room;
  }

  void prepare(int head, int first_row, int end_row) const {
    const StateChunk* chunk = chunks_;
    for (int row = first_row, end; row < end_row; row = end) {
      while (chunk->first_row + chunk->tokens <= row) ++chunk;
      end = min(end_row, chunk->first_row + chunk->tokens);
      for (int index = 0; index < parts(); ++index) convolve(*chunk, head, index, row, end);
    }
    for (int row = first_row; row < end_row; ++row) {
      float* to = scratch(head, row) + delta_values_at(op_, op_.value_heads);
      for (int h = head * op_.value_heads; h < (head + 1) * op_.value_heads; ++h) {
        const float* beta = projected(row) + betas_at_ + h;
        const float x = beta[all_value_heads_] + op_.decay_bias[h];
        const float softplus = max(x, 0.f) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(x)));
        *to++ = __builtin_expf(-op_.rates[h] * softplus);
        *to++ = 1 / (1 + __builtin_expf(-*beta));
      }
    }
  }

  void convolve(const StateChunk& chunk, int head, int index, int first_row, int end_row) const {
    const Part part = part_of(head, index);
    const int size = op_.conv_size, rows = end_row - first_row, width = part.width;
    alignas(kLineBytes) float earlier[kMaxConvSize][kMaxStateDim];
    const float* inputs[kMaxConvSize + kConvRows];
    for (int i = 0; i < size - 1 + rows; ++i) {
      const int token = first_row - chunk.first_row - (size - 1) + i;
      inputs[i] = input(chunk, head, part, token, earlier[min(i, size - 1)]);
      prefetch(inputs[i], width);
    }
    const int padded = round_up(width, index < 2 ? kStrip : kStateColumns);
    for (int r = 0; r < rows; ++r) {
      float* to = scratch(head, first_row + r) + part.place;
      int c = 0;
      for (; c + kConvVectors * kLanes <= width; c += kConvVectors * kLanes) {
        const float* taps = op_.taps + part.column + c;
        Floats sums[kConvVectors] = {};
        for (int tap = 0; tap < size; ++tap, taps += gates_at_) {
          UNROLL for (int v = 0; v < kConvVectors; ++v) {
            const Floats x = load(inputs[r + tap] + c + v * kLanes);
            sums[v] = multiply_add(x, load(taps + v * kLanes), sums[v]);
          }
        }
        UNROLL for (int v = 0; v < kConvVectors; ++v) store(to + c + v * kLanes, silu(sums[v]));
      }
      for (; c < padded; c += kLanes) {
        const float* taps = op_.taps + part.column + c;
        Floats sum{};
        for (int tap = 0; tap < size; ++tap, taps += gates_at_) {
          sum = multiply_add(load_first(inputs[r + tap] + c, width - c, 0),
                             load_first(taps, width - c, 0), sum);
        }
        store(to + c, silu(sum));
      }
      if (index >= 2) continue;
      const float squares = sum_of_squares(to, padded) + kLengthEpsilon;
      const float scale = 1 / __builtin_sqrtf(index == 0 ? squares * width : squares);
      for (c = 0; c < padded; c += kLanes) store(to + c, load(to + c) * scale);
    }
  }

  // One group of columns of one matrix, over one chunk.
  struct Recurrence {
    const StateChunk& chunk;
    int head, value_head, column;
  };

  int recurrences() const { return op_.heads * count_ * op_.value_heads * groups_; }

  // By head first, so that each thread starts with its share of every chunk, however long.
  Recurrence recurrence(int item) const {
    const int matrix = item / groups_, state = matrix / op_.value_heads;
    return {chunks_[state % count_], state / count_, matrix % op_.value_heads,
            item % groups_ * kStateColumns};
  }

  [[gnu::noinline]] void recur(int item) const {
    const auto [chunk, head, value_head, column] = recurrence(item);
    if (value_head == 0 && column == 0) {  // the snapshot's first, as it may read the old ones
      if (chunk.snapshot_tokens) keep_inputs(chunk, head, chunk.snapshot_tokens, true);
      keep_inputs(chunk, head, chunk.tokens, false);
    }
    const Recurrence next = recurrence(min(item + 1, recurrences() - 1));
    StateColumns state({op_, value_head, column}, {op_, chunk.blocks, head},
                       {op_, next.value_head, next.column}, {op_, next.chunk.blocks, next.head});
    const int stride = delta_scratch_width(op_), key_at = round_up(op_.key_dim, kStrip);
    const int values_at = delta_values_at(op_, value_head) + column;
    const int rates_at = delta_values_at(op_, op_.value_heads) + 2 * value_head;
    float* row = scratch(head, chunk.first_row);
    state.begin(chunk.is_new, row + key_at);
    for (int done = 1; done <= chunk.tokens; ++done, row += stride) {
      if (done + kLeadTokens <= chunk.tokens) {
        const float* coming = row + kLeadTokens * stride;
        prefetch(coming, 2 * key_at);
        prefetch(coming + values_at, kStateColumns);
        prefetch(coming + rates_at);
      }
      const DeltaToken token{row, row + key_at, row + values_at, row[rates_at], row[rates_at + 1]};
      if (done < chunk.tokens) {
        state.advance<false>(token, row + stride + key_at);
      } else {
        state.advance<true>(token, nullptr);
      }
      if (done == chunk.snapshot_tokens) state.write({op_, chunk.snapshot_blocks, head});
    }
  }

  // Saves the convolution's last inputs before token `end`. In place, each moves to an older slot.
  void keep_inputs(const StateChunk& chunk, int head, int end, bool to_snapshot) const {
    const StatePages pages(op_, to_snapshot ? chunk.snapshot_blocks : chunk.blocks, head);
    for (int slot = 0; slot < op_.conv_size - 1; ++slot) {
      for (int index = 0; index < parts(); ++index) {
        const Part part = part_of(head, index);
        alignas(kLineBytes) float room[kMaxStateDim];
        const float* from = input(chunk, head, part, end - (op_.conv_size - 1) + slot, room);
        pages.write(input_offset(part, slot), part.width, from);
      }
    }
  }

  void finish(int tile, int head) const {
    const int width = op_.value_dim;
    for (int r = 0; r < output_.tiles.size(tile); ++r) {
      const int row = output_.tiles.first(tile) + r;
      if (r + 1 < output_.tiles.size(tile)) {
        prefetch(projected(row + 1) + gates_at_ + head * op_.value_heads * width,
                 op_.value_heads * width);
        prefetch(scratch(head, row + 1) + delta_values_at(op_, 0), op_.value_heads * width);
      }
      for (int own = 0; own < op_.value_heads; ++own) {
        const int column = (head * op_.value_heads + own) * width;
        const float* gates = projected(row) + gates_at_ + column;
        float* x = scratch(head, row) + delta_values_at(op_, own);
        const float mean = sum_of_squares(x, width) / width;
        const float scale = 1 / __builtin_sqrtf(mean + op_.norm_epsilon);
        for (int c = 0; c < width; c += kLanes) {
          const Floats gate = load_first(gates + c, width - c, 0);
          store(x + c, load(x + c) * scale * load(op_.norm + c) * silu(gate));
        }
        put_operands<T>(output_.row(tile, r), column, width, all_value_heads_ * width, x);
      }
    }
  }

  const DeltaRule& op_;
  const StateChunk* chunks_;
  const int count_, rows_;
  const int groups_;  // of columns, in a matrix
  const int all_value_heads_;
  const int gates_at_, betas_at_;  // columns of the projections
  const Operands<T> output_;
};

template <class Stored>
void delta_rule(ThreadPool& pool, const DeltaRule& op, const StateChunk* chunks, int count) {
  DeltaRuleStep<Stored>(op, chunks, count).run(pool);
}

}  // namespace
}  // namespace splitserve
