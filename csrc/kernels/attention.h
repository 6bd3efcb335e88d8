// Causal attention, straight from the KV pages, for prefill and decode alike.
//
// The context is cut into segments at fixed positions. A query takes a softmax over each segment
// alone and merges the results in order, so its arithmetic depends only on its own position, and
// not on whether one thread took all its segments.
#pragma once

#include "operands.h"
#include "segment.h"

namespace splitserve {
namespace {

constexpr int kMostQueries = 48;  // that share one pass over the context
// With fewer items of work than this for each thread, the segments are shared out too.
constexpr int kFewestItemsEach = 4;

// No span crosses a segment's edge, so all its queries end in the same segment.
static_assert(kSegment % kSpanTokens == 0);

// One query's result over some consecutive segments.
struct Attended {
  alignas(kLineBytes) float sums[kMaxHeadDim];
  Softmax softmax;

  void absorb(bool is_first, Softmax next, const float* next_sums, int head_dim) {
    if (is_first) {
      softmax = next;
      for (int d = 0; d < head_dim; d += kLanes) store(sums + d, load(next_sums + d));
      return;
    }
    const bool rises = next.top > softmax.top;
    const Floats lesser = exp_negative(-magnitude(splat(softmax.top - next.top)));
    const Floats mine = rises ? lesser : splat(1.f), theirs = rises ? splat(1.f) : lesser;
    softmax = {rises ? next.top : softmax.top, softmax.total * mine[0] + next.total * theirs[0]};
    for (int d = 0; d < head_dim; d += kLanes) {
      store(sums + d, multiply_add(load(sums + d), mine, load(next_sums + d) * theirs));
    }
  }
};

template <class Stored>
class Attention {
 public:
  Attention(const Attend& op, const Batch& batch)
      : op_(op),
        batch_(batch),
        items_(op.kv_heads * batch.span_count),
        output_(op.output, batch.tokens, op.heads * op.head_dim) {}

  void run(ThreadPool& pool) const {
    int most = 0;
    for (int item = 0; item < batch_.span_count; ++item) most = max(most, segments(item));
    const bool starved = pool.threads() > 1 && items_ < kFewestItemsEach * pool.threads();
    const size_t partial_bytes = sizeof(Attended) * batch_.tokens * op_.heads * most;
    if (starved && most > 1 && partial_bytes <= kAttentionScratchBytes) {
      return run_by_segment(pool, most);
    }
    pool.for_each(items_, [&](int item) {
      attend(item, first_segment(span(item).position), segments(item),
             [&](int row, int head, const Attended& result) { write(row, head, result); });
    });
  }

 private:
  using T = Operand<Stored>;

  // An item is all of one span's queries that read one KV head.
  const Span& span(int item) const { return batch_.spans[item % batch_.span_count]; }
  int kv_head(int item) const { return item / batch_.span_count; }
  KVPages<Stored> pages(int item) const { return {op_, span(item), kv_head(item)}; }
  int segments(int item) const { return span(item).position / kSegment + 1; }
  int first_seen(int position) const { return max(0, position - op_.window + 1); }
  int first_segment(int position) const { return first_seen(position) / kSegment; }

  void run_by_segment(ThreadPool& pool, int most) const {
    const auto partials = [&](int row, int head) {
      return static_cast<Attended*>(op_.scratch) + (row * op_.heads + head) * most;
    };
    pool.for_each(items_ * most, [&](int index) {
      const int item = index / most, segment = index % most;
      if (segment < first_segment(span(item).position) || segment >= segments(item)) return;
      attend(item, segment, segment + 1, [&](int row, int head, const Attended& result) {
        partials(row, head)[segment].absorb(true, result.softmax, result.sums, op_.head_dim);
      });
    });
    pool.for_each(batch_.tokens * op_.heads, [&](int index) {
      const int row = index / op_.heads, head = index % op_.heads;
      Attended whole;
      const int first = first_segment(batch_.positions[row]);
      for (int segment = first; segment <= batch_.positions[row] / kSegment; ++segment) {
        const Attended& part = partials(row, head)[segment];
        whole.absorb(segment == first, part.softmax, part.sums, op_.head_dim);
      }
      write(row, head, whole);
    });
  }

  // Calls `deliver(row, head, result)` for each query of the item, over a range of segments.
  template <class Deliver>
  void attend(int item, int begin, int end, const Deliver& deliver) const {
    const int group_start = kv_head(item) * op_.group_size - op_.group_offset;
    const int first_head = max(0, group_start);
    const int heads = min(op_.heads, group_start + op_.group_size) - first_head;
    const int first_row = span(item).first_row, total = span(item).tokens * heads;

    for (int done = 0; done < total; done += kMostQueries) {
      const int count = min(kMostQueries, total - done);
      const auto row = [&](int query) { return first_row + (done + query) / heads; };
      const auto head = [&](int query) { return first_head + (done + query) % heads; };
      alignas(kLineBytes) T queries[kMostQueries * kHeadStride];
      int positions[kMostQueries];
      for (int q = 0; q < count; ++q) prefetch(projected_head(op_, row(q), head(q)), op_.head_dim);
      for (int q = 0; q < count; ++q) {
        read_rotated(op_, row(q), head(q), op_.scale, queries + q * kHeadStride);
        positions[q] = batch_.positions[row(q)];
      }
      Attended results[kMostQueries];
      pass_over(item, begin, end, queries, positions, count, results);
      for (int q = 0; q < count; ++q) deliver(row(q), head(q), results[q]);
    }
  }

  void pass_over(int item, int begin, int end, const T* queries, const int* positions, int count,
                 Attended* results) const {
    const KVPages<Stored> mine = pages(item), following = pages(min(item + 1, items_ - 1));
    const EvenSplit tiles(count, kTileRows);
    Segment<Stored> segment;
    for (int index = begin; index < end; ++index) {
      segment.locate(mine, index * kSegment, following);
      Visible visible[kMostQueries];
      for (int q = 0; q < count; ++q) {
        visible[q] = {first_seen(positions[q]) - index * kSegment,
                      min(kSegment, positions[q] + 1 - index * kSegment)};
      }
      for (int tile = 0; tile < tiles.parts(); ++tile) {
        const int first = tiles.first(tile), rows = tiles.size(tile);
        const SegmentResults<Stored> found(queries + first * kHeadStride, visible + first, rows,
                                           segment, op_.head_dim);
        for (int r = 0; r < rows; ++r) {
          const bool is_first = index <= max(begin, first_segment(positions[first + r]));
          results[first + r].absorb(is_first, found.softmaxes[r], found.sums + r * kHeadStride,
                                    op_.head_dim);
        }
      }
    }
  }

  void write(int row, int head, const Attended& result) const {
    const auto to = output_.row(row);
    const int first = head * op_.head_dim, end = first + op_.head_dim;
    const auto [top, total] = result.softmax;
    // A sink far above the top overflows to infinity, which rightly leaves the values no weight.
    const float scale = 1 / (op_.sinks ? total + __builtin_expf(op_.sinks[head] - top) : total);
    if (op_.head_dim % kLanes == 0) {
      for (int c = first; c < end; c += kLanes)
        store(to.at(c), load(result.sums + c - first) * scale);
    } else {
      for (int c = first; c < end; ++c) *to.at(c) = from_float<T>(result.sums[c - first] * scale);
    }
    if (head == op_.heads - 1) {
      for (int c = end; c % kStrip != 0; ++c) *to.at(c) = T{};
    }
  }

  const Attend& op_;
  const Batch& batch_;
  const int items_;
  const Operands<T> output_;
};

template <class Stored>
void attend(ThreadPool& pool, const Attend& op, const Batch& batch) {
  Attention<Stored>(op, batch).run(pool);
}

}  // namespace
}  // namespace splitserve
