// Attention over one segment of the context, for one tile of queries.
#pragma once

#include "kv_pages.h"
#include "operands.h"

namespace splitserve {
namespace {

constexpr int kSegment = 256;    // positions
constexpr int kMostVectors = 4;  // across a tile
constexpr int kLeadRuns = 4;     // how far prefetching runs ahead of reading

// Rows of scratch are a little longer than a power of two, to spread them over the cache's sets.
constexpr int kScoreStride = kSegment + kLineWords;
constexpr int head_stride(int head_dim) { return round_up(head_dim, kLineWords) + kLineWords; }

// Where a segment's keys and values lie, in runs of `kKeyRun` positions.
template <class Stored>
class Segment {
 public:
  struct Run {
    const Word* keys;
    // Pages are scattered, so the hardware can't guess these. Each read fetches its like there.
    const Word *later_keys, *later_values;
  };

  // `following` will probably be read after `pages`.
  void locate(const KVPages<Stored>& pages, int first, const KVPages<Stored>& following) {
    const int count = min(kSegment, pages.length - first);
    for (int p = 0; p < count;) {
      const Word* value = pages.value(first + p);
      const int block_end = min(count, p + pages.block_size - (first + p) % pages.block_size);
      for (; p < block_end; p += kPer, value += kPer * pages.key_words) values[p / kPer] = value;
    }
    int run = 0;
    for (int p = first; p < first + count; p += kKeyRun, ++run) {
      runs[run].keys = pages.run == kKeyRun ? pages.key(p) : gather(pages, p, run);
      const int later = p + kLeadRuns * kKeyRun, beyond = later - round_up(pages.length, kKeyRun);
      const KVPages<Stored>& source = beyond < 0 ? pages : following;
      const int position = beyond < 0 ? later : min(beyond, following.length - 1);
      runs[run].later_keys = source.key(position);
      runs[run].later_values = source.value(position);
    }
    // A wide tile may overhang the end. Those scores are masked.
    for (; run * kKeyRun % (kMostVectors * kLanes) != 0; ++run) runs[run] = runs[run - 1];
  }

  Run runs[kSegment / kKeyRun];
  const Word* values[kSegment / kPerWord<Stored>];

 private:
  static constexpr int kPer = kPerWord<Stored>;

  // Blocks that are no multiple of `kKeyRun` hold shorter runs, which are joined in a copy.
  const Word* gather(const KVPages<Stored>& pages, int first, int run) {
    Word* joined = gathered_ + run * kKeyRun * pages.key_words;
    for (int p = 0; p < min(kKeyRun, pages.length - first); p += 2) {
      const Word* from = pages.key(first + p);
      for (int w = 0; w < pages.key_words; ++w) {
        __builtin_memcpy(joined + w * kKeyRun + p, from + w * pages.run, 2 * sizeof(Word));
      }
    }
    return joined;
  }

  alignas(kLineBytes) Word gathered_[kSegment * kMaxHeadDim / kPer];
};

// `queries` is a tile of operands.
template <class Stored, int Rows>
[[gnu::noinline, gnu::flatten]] void score_keys(const Operand<Stored>* queries,
                                                const Segment<Stored>& segment, int count,
                                                int head_dim, float* scores) {
  constexpr int kVectors = vectors_for(Rows, kMostVectors), kWidth = kVectors * kLanes;
  constexpr int kRuns = ceil_div(kWidth, kKeyRun);
  for (int p = 0; p < count; p += kWidth) {
    const Word *keys[kRuns], *later[kRuns];
    UNROLL for (int run = 0; run < kRuns; ++run) {
      keys[run] = segment.runs[p / kKeyRun + run].keys + p % kKeyRun;
      later[run] = segment.runs[p / kKeyRun + run].later_keys;
    }
    Tile<Stored, Rows, kVectors> tile;
    const Operand<Stored>* query = queries;
    const long words = head_dim / kPerWord<Stored> * kKeyRun;
    for (long offset = 0; offset < words; query += (Rows - 1) * kStrip) {
      const long strip_end = min(words, offset + kStrip / kPerWord<Stored> * kKeyRun);
      for (; offset < strip_end; offset += kKeyRun, query += kPerWord<Stored>) {
        UNROLL for (int run = 0; run < kRuns; ++run) prefetch(later[run] + offset);
        tile.add(query, kStrip,
                 [=](int v) { return keys[v * kLanes / kKeyRun] + offset + v * kLanes % kKeyRun; });
      }
    }
    tile.write(scores + p, kScoreStride);
  }
}

// A softmax's scale: its weights are `exp(score - top)`, and they add up to `total`.
struct Softmax {
  float top, total;
};

// The positions of a segment that a query sees. A sliding window may leave it none.
struct Visible {
  int begin, end;
};

// The softmax's weights for the scores in `range`, and zeros for the rest of `count`.
template <class T>
INLINE Softmax softmax_weights(float* scores, Visible range, int count, T* weights) {
  const int visible = range.begin < range.end ? range.end : 0;
  for (int p = 0; p < min(range.begin, visible); ++p) scores[p] = -kInfinity;
  const int whole = round_up(visible, kLanes);
  if (const int seen = visible % kLanes) {
    float* last = scores + whole - kLanes;
    store(last, lane_numbers() < uint32_t(seen) ? load(last) : splat(-kInfinity));
  }
  Floats tops = splat(-kInfinity), totals{};
  const auto pair = [=](int p) { return larger(load(scores + p), load(scores + p + kLanes)); };
  const int fours = whole - whole % (4 * kLanes);  // one at a time would wait for the last
  for (int p = 0; p < fours; p += 4 * kLanes) {
    tops = larger(tops, larger(pair(p), pair(p + 2 * kLanes)));
  }
  for (int p = fours; p < whole; p += kLanes) tops = larger(tops, load(scores + p));
  const float top = largest_of(tops);
  for (int p = 0; p < whole; p += kLanes) {
    const Floats weight = exp_negative_for<T>(load(scores + p) - top);
    totals += weight;
    store(weights + p, weight);
  }
  for (int p = whole; p < count; p += kLanes) store(weights + p, Floats{});
  return {top, sum_of(totals)};
}

// Takes the dimensions from `d` on, in the widest tiles that they fill.
template <class Stored, int Rows, int Vectors = vectors_for(Rows, kMostVectors)>
[[gnu::noinline, gnu::flatten]] void weigh_values(const Operand<Stored>* weights,
                                                  const Segment<Stored>& segment, int count,
                                                  int head_dim, float* sums, long d = 0) {
  for (; d + (Vectors - 1) * kLanes < head_dim; d += Vectors * kLanes) {
    Tile<Stored, Rows, Vectors> tile;
    const Word* const* value = segment.values;
    for (long p = 0; p < count;) {
      const Word* later = segment.runs[p / kKeyRun].later_values + d;
      for (const long end = min<long>(count, p + kKeyRun); p < end; p += kPerWord<Stored>) {
        UNROLL for (int c = 0; c < Vectors * kLanes; c += kLineWords) prefetch(later + c);
        later += head_dim;
        const Word* words = *value++ + d;
        tile.add(weights + p, kScoreStride, [=](int v) { return words + v * kLanes; });
      }
    }
    tile.write(sums + d, head_stride(head_dim));
  }
  if constexpr (Vectors > 1) {
    if (d < head_dim) {
      weigh_values<Stored, Rows, Vectors / 2>(weights, segment, count, head_dim, sums, d);
    }
  }
}

// Each query's softmax over the segment, and its weighted sum of the values.
template <class Stored>
struct SegmentResults {
  // The last query sees the furthest.
  SegmentResults(const Operand<Stored>* queries, const Visible* visible, int rows,
                 const Segment<Stored>& segment, int head_dim) {
    alignas(kLineBytes) float scores[kTileRows * kScoreStride];
    alignas(kLineBytes) Operand<Stored> weights[kTileRows * kScoreStride];
    const int count = visible[rows - 1].end;
    with_constant<kTileRows>(rows, [&]<int Rows>() {
      score_keys<Stored, Rows>(queries, segment, count, head_dim, scores);
    });
    for (int r = 0; r < rows; ++r) {
      softmaxes[r] =
          softmax_weights(scores + r * kScoreStride, visible[r], count, weights + r * kScoreStride);
    }
    with_constant<kTileRows>(rows, [&]<int Rows>() {
      weigh_values<Stored, Rows>(weights, segment, count, head_dim, sums);
    });
  }

  Softmax softmaxes[kTileRows];
  alignas(kLineBytes) float sums[kTileRows * head_stride(kMaxHeadDim)];
};

}  // namespace
}  // namespace splitserve
