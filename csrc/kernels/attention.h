// Causal attention, straight from the KV pages, for prefill and decode alike.
//
// The context is cut into segments at fixed positions. A query takes a softmax over each segment
// alone and merges the results in order, so its arithmetic depends only on its own position.
#pragma once

#include "kv_cells.h"
#include "operands.h"

namespace splitserve {
namespace {

constexpr int kSegment = 256;      // positions
constexpr int kMostQueries = 48;   // that share one pass over the context
constexpr int kMostVectors = 4;    // across a tile

// Where one segment's keys and values lie.
template <class Stored>
class Segment {
 public:
  void locate(const Cells<Stored>& cells, int first, int count) {
    for (int p = 0; p < count;) {
      const Word* value = cells.value(first + p);
      const int block_end = min(count, p + cells.block_size - (first + p) % cells.block_size);
      for (; p < block_end; p += kPer, value += kPer * cells.key_words) values[p / kPer] = value;
    }
    const int runs = ceil_div(count, kKeyRun);
    for (int run = 0; run < runs; ++run) {
      const int p = run * kKeyRun;
      keys_[run] = cells.run == kKeyRun
                       ? cells.key(first + p)
                       : gather(cells, first + p, min(kKeyRun, count - p), run);
    }
    // A wide tile, and its prefetching, may overhang the end. Those scores are masked.
    for (int run = runs; run < runs + kOverhang; ++run) keys_[run] = keys_[runs - 1];
  }

  // The first words of the keys from `position` to the end of its run.
  const Word* keys(unsigned position) const {
    return keys_[position / kKeyRun] + position % kKeyRun;
  }

  const Word* values[kSegment / kPerWord<Stored>];

 private:
  static constexpr int kPer = kPerWord<Stored>;
  static constexpr int kOverhang = 2 * kMostVectors * kLanes / kKeyRun;

  // Blocks that are no multiple of `kKeyRun` hold shorter runs, which are joined in a copy.
  const Word* gather(const Cells<Stored>& cells, int first, int count, int run) {
    Word* joined = gathered_ + run * kKeyRun * cells.key_words;
    for (int p = 0; p < count; p += cells.run) {
      const Word* from = cells.key(first + p);
      for (int w = 0; w < cells.key_words; ++w, from += cells.run) {
        for (int i = 0; i < cells.run; i += 2) __builtin_memcpy(joined + w * kKeyRun + p + i, from + i, 8);
      }
    }
    return joined;
  }

  const Word* keys_[kSegment / kKeyRun + kOverhang];
  alignas(kLineBytes) Word gathered_[kSegment * kMaxHeadDim / kPer];
};

// Rows of scratch are a line longer than a power of two, to spread them over the cache's sets.
constexpr int kHeadStride = kMaxHeadDim + 16;
constexpr int kScoreStride = kSegment + 16;

template <class Stored, int Rows>
[[gnu::noinline]] void score_keys(const Operand<Stored>* queries, const Segment<Stored>& segment,
                                  int count, int head_dim, float* scores) {
  constexpr int kVectors = vectors_for(Rows, kMostVectors), kWidth = kVectors * kLanes;
  constexpr int kPer = kPerWord<Stored>;
  for (int p = 0; p < count; p += kWidth) {
    const Word *keys[kVectors], *next_keys[kVectors], *values[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      keys[v] = segment.keys(p + v * kLanes);
      next_keys[v] = segment.keys(p + kWidth + v * kLanes);
      values[v] = segment.values[min(p + v * kLanes, count - 1) / kPer];
    }
    Tile<Stored, Rows, kVectors> tile;
    for (long d = 0, offset = 0; d < head_dim; d += kPer, offset += kKeyRun) {
      UNROLL for (int v = 0; v < kVectors; v += kKeyRun / kLanes) {
        __builtin_prefetch(next_keys[v] + offset);
        __builtin_prefetch(values[v] + offset, 0, 2);
      }
      tile.add(queries + d, kHeadStride, [&](int v) { return keys[v] + offset; });
    }
    tile.write(scores + p, kScoreStride);
  }
}

template <class Stored, int Rows, int Vectors = vectors_for(Rows, kMostVectors)>
[[gnu::noinline]] void weigh_values(const Operand<Stored>* weights, const Segment<Stored>& segment,
                                    int count, int head_dim, float* sums, long d = 0) {
  for (; d + (Vectors - 1) * kLanes < head_dim; d += Vectors * kLanes) {
    Tile<Stored, Rows, Vectors> tile;
    const Word* const* value = segment.values;
    for (long p = 0; p < count; p += kPerWord<Stored>) {
      const Word* words = *value++ + d;
      tile.add(weights + p, kScoreStride, [&](int v) { return words + v * kLanes; });
    }
    tile.write(sums + d, kHeadStride);
  }
  if constexpr (Vectors > 1) {
    if (d < head_dim) {
      weigh_values<Stored, Rows, Vectors / 2>(weights, segment, count, head_dim, sums, d);
    }
  }
}

// A softmax's scale: its weights are `exp(score - top)`, and they add up to `total`.
struct Softmax {
  float top, total;
};

// Weighs the first `visible` scores, and gives the rest of `count` no weight.
template <class T>
INLINE Softmax soften(float* scores, int visible, int count, T* weights) {
  const int whole = round_up(visible, kLanes);
  if (const int seen = visible % kLanes) {
    float* last = scores + whole - kLanes;
    store(last, lane_numbers() < uint32_t(seen) ? load(last) : splat(-kInfinity));
  }
  Floats tops = splat(-kInfinity), totals{};
  for (int p = 0; p < whole; p += kLanes) tops = larger(tops, load(scores + p));
  const float top = largest_of(tops);
  for (int p = 0; p < whole; p += kLanes) {
    const Floats weight = exp_negative(load(scores + p) - top);
    totals += weight;
    store(weights + p, weight);
  }
  for (int p = whole; p < count; p += kLanes) store(weights + p, Floats{});
  return {top, sum_of(totals)};
}

// One query's result over the segments so far.
struct Attended {
  alignas(kLineBytes) float sums[kMaxHeadDim];
  Softmax softmax;

  void start(Softmax first, const float* first_sums, int head_dim) {
    softmax = first;
    for (int d = 0; d < head_dim; d += kLanes) store(sums + d, load(first_sums + d));
  }

  void merge(Softmax next, const float* next_sums, int head_dim) {
    const float top = max(softmax.top, next.top);
    const Floats mine = exp_negative(splat(softmax.top - top));
    const Floats theirs = exp_negative(splat(next.top - top));
    softmax = {top, softmax.total * mine[0] + next.total * theirs[0]};
    for (int d = 0; d < head_dim; d += kLanes) {
      store(sums + d, multiply_add(load(sums + d), mine, load(next_sums + d) * theirs));
    }
  }

  template <class T>
  void write(const Attend& op, int head, typename Operands<T>::Row row) const {
    const int first = head * op.head_dim, end = first + op.head_dim;
    const float scale = 1 / softmax.total;
    if (op.head_dim % kLanes == 0) {
      for (int c = first; c < end; c += kLanes) store(row.at(c), load(sums + c - first) * scale);
    } else {
      for (int c = first; c < end; ++c) *row.at(c) = from_float<T>(sums[c - first] * scale);
    }
    if (head == op.heads - 1) {
      for (int c = end; c % kStrip; ++c) *row.at(c) = T{};
    }
  }
};

// Takes `rows` queries through a segment. Their `positions` rise, and count from its start.
template <class Stored>
void attend_segment(const Operand<Stored>* queries, const int* positions, int rows,
                    const Segment<Stored>& segment, int first, int head_dim, Attended* results) {
  alignas(kLineBytes) float scores[kTileRows * kScoreStride], sums[kTileRows * kHeadStride];
  alignas(kLineBytes) Operand<Stored> weights[kTileRows * kScoreStride];
  Softmax softmaxes[kTileRows];
  const auto visible = [&](int r) { return min(kSegment, positions[r] + 1 - first); };
  const int count = visible(rows - 1);

  with_constant<kTileRows>(rows, [&]<int Rows>() {
    score_keys<Stored, Rows>(queries, segment, count, head_dim, scores);
  });
  for (int r = 0; r < rows; ++r) {
    softmaxes[r] = soften(scores + r * kScoreStride, visible(r), count, weights + r * kScoreStride);
  }
  with_constant<kTileRows>(rows, [&]<int Rows>() {
    weigh_values<Stored, Rows>(weights, segment, count, head_dim, sums);
  });
  for (int r = 0; r < rows; ++r) {
    if (first == 0) {
      results[r].start(softmaxes[r], sums + r * kHeadStride, head_dim);
    } else {
      results[r].merge(softmaxes[r], sums + r * kHeadStride, head_dim);
    }
  }
}

// No span crosses a segment's edge, so each of its queries sees part of every segment.
static_assert(kSegment % kSpanTokens == 0);

// All of a span's queries that read one KV head.
template <class Stored>
void attend_span(const Attend& op, const Span& span, int kv_head,
                 const Operands<Operand<Stored>>& output) {
  using T = Operand<Stored>;
  const Cells<Stored> cells(op, span.blocks, kv_head);
  const int first_head = max(0, kv_head * op.group_size - op.group_offset);
  const int heads = min(op.heads, (kv_head + 1) * op.group_size - op.group_offset) - first_head;

  for (int done = 0; done < span.tokens * heads; done += kMostQueries) {
    const int count = min(kMostQueries, span.tokens * heads - done);
    const auto token = [&](int query) { return (done + query) / heads; };
    const auto head = [&](int query) { return first_head + (done + query) % heads; };

    alignas(kLineBytes) T queries[kMostQueries * kHeadStride];
    int positions[kMostQueries];
    for (int q = 0; q < count; ++q) {
      read_rotated(op, span.first_row + token(q), head(q), op.scale, queries + q * kHeadStride);
      positions[q] = span.position + token(q);
    }

    Attended results[kMostQueries];
    Segment<Stored> segment;
    const EvenSplit tiles(count, kTileRows);
    const int context = span.position + token(count - 1) + 1;
    for (int first = 0; first < context; first += kSegment) {
      segment.locate(cells, first, min(kSegment, context - first));
      for (int tile = 0; tile < tiles.parts(); ++tile) {
        const int q = tiles.first(tile);
        attend_segment(queries + q * kHeadStride, positions + q, tiles.size(tile), segment, first,
                       op.head_dim, results + q);
      }
    }

    for (int q = 0; q < count; ++q) {
      results[q].template write<T>(op, head(q), output.row(span.first_row + token(q)));
    }
  }
}

template <class Stored>
void attend(ThreadPool& pool, const Attend& op, const Batch& batch) {
  const Operands<Operand<Stored>> output(op.output, batch.tokens, op.heads * op.head_dim);
  pool.for_each(op.kv_heads * batch.span_count, [&](int item) {
    attend_span<Stored>(op, batch.spans[item % batch.span_count], item / batch.span_count, output);
  });
}

}  // namespace
}  // namespace splitserve
