// Causal attention in the latent space, for prefill and decode alike.
//
// Every head reads the same cached vectors, so the queries lie across the lanes and the cache is
// the left-hand side of both matmuls. No sum crosses lanes, so a query's neighbours change no bit.
// A query takes a softmax over each slab of positions, merges a segment's slabs in order, and
// merges the segments in order. Threads can therefore share out the segments.
#pragma once

#include "latent_heads.h"

namespace splitserve {
namespace {

constexpr int kSlab = 96;                // positions, which stay in the second-level cache
constexpr int kQueryPanel = 2 * kLanes;  // queries across a tile
constexpr int kQueryPanels = kLatentQueries / kQueryPanel;
constexpr int kMergedDims = 32;  // in an item of the merge
// An odd number of lines, to spread a slab's rows over the cache's sets.
constexpr int kSlabStride = kMaxLatentRank + kMaxLatentRope + kLineWords;

// No span crosses a slab's edge, so each of its queries sees some of every slab that any does.
static_assert(kSlab % kSpanTokens == 0 && kSlab % kTileRows == 0 && kLatentSegment % kSlab == 0);

// Two bfloat16 values in each word, rounded to the nearest. A NaN stays one.
INLINE Words bfloat16_pairs(Floats low, Floats high) {
  const auto rounded = [](Floats x) {
    return x == x ? (Words)x + 0x7FFF + ((Words)x >> 16 & 1) : splat(0x7FC00000u);
  };
  return rounded(low) >> 16 | (rounded(high) & 0xFFFF0000);
}

// A panel of queries' results over some consecutive positions.
struct alignas(kLineBytes) LatentSums {
  float tops[kQueryPanel], totals[kQueryPanel];  // weights are `exp(score - top)`
  float sums[round_up(kMaxLatentRank, kTileRows)][kQueryPanel];

  void clear(int first_dim, int end_dim) {
    for (int q = 0; q < kQueryPanel; ++q) tops[q] = -kInfinity, totals[q] = 0;
    __builtin_memset(sums[first_dim], 0, (end_dim - first_dim) * sizeof sums[0]);
  }

  // Takes in the softmax of later positions. Gives what our sums and theirs must be multiplied by.
  INLINE void join(int lane, Floats top, Floats total, Floats& ours, Floats& theirs) {
    const Floats before = load(tops + lane), after = larger(before, top);
    ours = exp_negative(before - after);
    theirs = exp_negative(top - after);
    store(tops + lane, after);
    store(totals + lane, multiply_add(load(totals + lane), ours, total * theirs));
  }

  template <int Vectors>
  INLINE void mix(int dim, const Floats (&ours)[Vectors], const float* next,
                  const Floats (&theirs)[Vectors]) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      float* sum = sums[dim] + v * kLanes;
      store(sum, multiply_add(load(sum), ours[v], load(next + v * kLanes) * theirs[v]));
    }
  }

  void absorb(const LatentSums& next, int first_dim, int end_dim) {
    Floats ours[2], theirs[2];
    UNROLL for (int v = 0; v < 2; ++v) {
      const int lane = v * kLanes;
      join(lane, load(next.tops + lane), load(next.totals + lane), ours[v], theirs[v]);
    }
    for (int d = first_dim; d < end_dim; ++d) mix(d, ours, next.sums[d], theirs);
  }

  // Each result takes the place of its query.
  void write(const AttendLatent& op, const LatentTask& task, int panel, int first_dim,
             int end_dim) const {
    for (int q = 0; q < min(kQueryPanel, task.queries - panel * kQueryPanel); ++q) {
      float* to = task.absorbed + size_t(panel * kQueryPanel + q) * op.absorbed_stride;
      const float scale = 1 / totals[q];
      for (int d = first_dim; d < end_dim; ++d) to[d] = sums[d][q] * scale;
    }
  }
};

static_assert(kQueryPanels * sizeof(LatentSums) <= kLatentPartialFloats * sizeof(float));

INLINE LatentSums* partials_of(const LatentTask& task, size_t segment) {
  return reinterpret_cast<LatentSums*>(task.partials + segment * kLatentPartialFloats);
}

// Queries as the right-hand side of a `Tile`. Lanes past the last query repeat it.
template <class T>
struct alignas(kLineBytes) QueryPanel {
  static constexpr int kPer = kPerWord<T>;

  void read(const AttendLatent& op, const LatentTask& task, int panel) {
    const int width = op.rank + op.rope_dim, first = panel * kQueryPanel;
    const float* rows[kQueryPanel];
    for (int q = 0; q < kQueryPanel; ++q) {
      const int query = min(first + q, task.queries - 1);
      positions[q] = task.span->position + (task.first_query + query) / op.heads;
      rows[q] = task.absorbed + size_t(query) * op.absorbed_stride;
    }
    for (int d = 0; d < width; d += kPer) {
      for (int lane = 0; lane < kQueryPanel; lane += kLanes) {
        const auto across = [&](int dim) {
          Floats values;
          UNROLL for (int i = 0; i < kLanes; ++i) values[i] = rows[lane + i][dim];
          return values;
        };
        if constexpr (kPer == 1) {
          store(words[d] + lane, across(d));
        } else {
          const Floats high = d + 1 < width ? across(d + 1) : Floats{};
          store(words[d / 2] + lane, (Floats)bfloat16_pairs(across(d), high));
        }
      }
    }
  }

  float words[(kMaxLatentRank + kMaxLatentRope) / kPer][kQueryPanel];
  uint32_t positions[kQueryPanel];
};

// Some positions of the cache, copied from their pages and padded with zeros to whole tiles.
template <class T>
struct Slab {
  static constexpr int kPer = kPerWord<T>;

  // `end` is where the task's positions end.
  template <class Stored>
  void read(const AttendLatent& op, const Span& span, int begin, int end) {
    first = begin;
    count = min(kSlab, end - begin);
    const int width = op.rank + op.rope_dim;
    for (int p = 0; p < round_up(count, kTileRows); ++p) {
      T* __restrict to = keys[p];
      if (p < count) {
        LatentSlot<Stored>(op, span, first + p).read(op, to);
      } else {
        __builtin_memset(to, 0, width * sizeof(T));
      }
      __builtin_memset(to + width, 0, kTileRows * sizeof(T));
    }
    if constexpr (kPer == 2) {
      for (int p = 0, dims = round_up(op.rank, kTileRows); p < count; p += 2) {
        for (int d = 0; d < dims; ++d) {
          pairs[p / 2][d] = uint32_t(keys[p][d]) | uint32_t(keys[p + 1][d]) << 16;
        }
      }
    }
    later_count = max(0, min(kSlab, end - begin - kSlab));
    row_bytes = width * sizeof(Stored);
    for (int p = 0; p < later_count; ++p) {
      const LatentSlot<Stored> slot(op, span, begin + kSlab + p);
      later[p] = reinterpret_cast<const std::byte*>(slot.values);
      if (kIsQuantized<Stored>) prefetch(slot.scales);
    }
  }

  // A word for each dimension, and `kSlabStride` words to the next positions.
  const T* values() const { return kPer == 1 ? keys[0] : reinterpret_cast<const T*>(pairs[0]); }

  alignas(kLineBytes) T keys[kSlab][kSlabStride];
  // In bfloat16 a word holds neighbours along the sum, which for values is over positions.
  alignas(kLineBytes) uint32_t pairs[kPer == 2 ? kSlab / 2 : 1][kSlabStride];
  int first, count;
  const std::byte* later[kSlab];  // the next slab's rows
  int later_count, row_bytes;
};

// One tile of either matmul. The left-hand side has its rows and its words these many values apart.
template <class T, int Vectors, int RowStride, int WordStride>
[[gnu::noinline, gnu::flatten]] void multiply_across(const T* left, const float* right, int words,
                                                     float* sums) {
  Tile<T, kTileRows, Vectors> tile;
#pragma GCC unroll 1  // GCC spills the sums of an unrolled AVX-512 tile
  for (const float* end = right + words * kQueryPanel; right < end; right += kQueryPanel) {
    tile.add(left, RowStride, [=](int v) { return right + v * kLanes; });
    left += WordStride;
  }
  tile.write(sums, kQueryPanel);
}

// Turns one vector of queries' scores into their weights, in place. `last` is what each sees.
template <class T>
INLINE void slab_softmax(float* scores, int count, Words last, Floats& top, Floats& total) {
  top = splat(-kInfinity);
  total = Floats{};
  for (int p = 0; p < round_up(count, kPerWord<T>); ++p) {
    const Floats score = uint32_t(p) <= last ? load(scores + p * kQueryPanel) : splat(-kInfinity);
    store(scores + p * kQueryPanel, score);
    top = larger(top, score);
  }
  const auto weigh = [&](int p) {
    const Floats weight = exp_negative_for<T>(load(scores + p * kQueryPanel) - top);
    total += weight;
    return weight;
  };
  for (int p = 0; p < count; p += kPerWord<T>) {
    Floats word = weigh(p);
    if constexpr (kPerWord<T> == 2) word = (Floats)bfloat16_pairs(word, weigh(p + 1));
    store(scores + p / kPerWord<T> * kQueryPanel, word);
  }
}

// If it `fetches`, it brings the next slab into the cache as it weighs the values.
template <class T, int Vectors>
void attend_slab(const AttendLatent& op, const Slab<T>& slab, const QueryPanel<T>& queries,
                 bool fetches, LatentSums& result) {
  constexpr int kPer = kPerWord<T>;
  const int rank = op.rank, width = rank + op.rope_dim;
  alignas(kLineBytes) float scores[kSlab * kQueryPanel];
  for (int p = 0; p < slab.count; p += kTileRows) {
    multiply_across<T, Vectors, kSlabStride, kPer>(slab.keys[p], queries.words[0],
                                                   ceil_div(width, kPer), scores + p * kQueryPanel);
  }
  Floats ours[Vectors], theirs[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) {
    const Words last = load<Words>(queries.positions + v * kLanes) - slab.first;
    Floats top, total;
    slab_softmax<T>(scores + v * kLanes, slab.count, last, top, total);
    result.join(v * kLanes, top, total, ours[v], theirs[v]);
  }
  const int later_count = fetches ? slab.later_count : 0;
  for (int d = 0, fetched = 0; d < rank; d += kTileRows) {
    for (; fetched < later_count && fetched * rank < (d + kTileRows) * kSlab; ++fetched) {
      for (int c = 0; c < slab.row_bytes; c += kLineBytes) prefetch(slab.later[fetched] + c);
    }
    alignas(kLineBytes) float weighted[kTileRows][kQueryPanel];
    multiply_across<T, Vectors, kPer, kSlabStride * kPer>(slab.values() + d * kPer, scores,
                                                          ceil_div(slab.count, kPer), weighted[0]);
    UNROLL for (int r = 0; r < kTileRows; ++r) result.mix(d + r, ours, weighted[r], theirs);
  }
}

template <class Exact>
void run_latent_task(const AttendLatent& op, const LatentTask& task) {
  using T = Operand<Exact>;
  const int panels = ceil_div(task.queries, kQueryPanel), dims = round_up(op.rank, kTileRows);
  const int length = task.span->position + (task.first_query + task.queries - 1) / op.heads + 1;
  const int end = min<int64_t>(length, int64_t{task.end_segment} * kLatentSegment);
  QueryPanel<T> queries[kQueryPanels];
  LatentSums whole[kQueryPanels], own_partials[kQueryPanels];
  Slab<T> slab;
  for (int panel = 0; panel < panels; ++panel) queries[panel].read(op, task, panel);

  for (int segment = task.first_segment; segment < task.end_segment; ++segment) {
    LatentSums* results = task.partials ? partials_of(task, segment)
                          : segment > 0 ? own_partials
                                        : whole;
    for (int panel = 0; panel < panels; ++panel) results[panel].clear(0, dims);
    const int begin = segment * kLatentSegment;
    for (int first = begin; first < min(end, begin + kLatentSegment); first += kSlab) {
      with_kv_type<Exact>(op.format, [&]<class Stored>() {
        slab.template read<Stored>(op, *task.span, first, end);
      });
      for (int panel = 0; panel < panels; ++panel) {
        with_constant<2>(ceil_div(task.queries - panel * kQueryPanel, kLanes), [&]<int Vectors>() {
          attend_slab<T, Vectors>(op, slab, queries[panel], panel == panels - 1, results[panel]);
        });
      }
    }
    if (results != own_partials) continue;
    for (int panel = 0; panel < panels; ++panel) whole[panel].absorb(results[panel], 0, op.rank);
  }
  if (task.partials) return;
  for (int panel = 0; panel < panels; ++panel) whole[panel].write(op, task, panel, 0, op.rank);
}

template <class Stored>
void attend_latent(ThreadPool& pool, const AttendLatent& op, const LatentTask* tasks, int count) {
  pool.for_each(count, [&](int item) { run_latent_task<Stored>(op, tasks[item]); });
}

void merge_latent(ThreadPool& pool, const AttendLatent& op, const LatentTask* tasks, int count) {
  const int slices = ceil_div(op.rank, kMergedDims);
  pool.for_each(count * slices, [&](int item) {
    const LatentTask& task = tasks[item / slices];
    const int first = item % slices * kMergedDims, end = min(op.rank, first + kMergedDims);
    for (int panel = 0; panel < ceil_div(task.queries, kQueryPanel); ++panel) {
      LatentSums whole;
      whole.clear(first, end);
      for (int segment = 0; segment < task.end_segment; ++segment) {
        whole.absorb(partials_of(task, segment)[panel], first, end);
      }
      whole.write(op, task, panel, first, end);
    }
  });
}

}  // namespace
}  // namespace splitserve
