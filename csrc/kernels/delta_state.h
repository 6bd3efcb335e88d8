// A recurrent state in its pages, and the delta rule's recurrence on some columns of it.
//
// A key head's floats fill its pages in the order of the block table:
//
//   matrices  [value head][group of `kStateColumns` columns][key_dim][the group's columns]
//   inputs    [conv_size - 1, the oldest first][the query's, the key's and the values' channels]
//
// No column of a matrix depends on another, so a group stays in the first-level cache for a chunk.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace splitserve {
namespace {

// One key head of one layer.
class StatePages {
 public:
  StatePages(const DeltaRule& op, const int* blocks, int head)
      : blocks_(blocks),
        first_(reinterpret_cast<float*>(op.pages + head * op.page_bytes)),
        block_floats_(op.block_bytes / sizeof(float)),
        page_floats_(op.page_floats) {}

  // Calls `body(floats, done, count)` for each piece that lies within one page.
  template <class Body>
  INLINE void for_pieces(int offset, int total, const Body& body) const {
    const int* block = blocks_ + offset / page_floats_;
    for (int done = 0, within = offset % page_floats_; done < total; ++block, within = 0) {
      const int count = min(total - done, page_floats_ - within);
      body(first_ + *block * block_floats_ + within, done, count);
      done += count;
    }
  }

  void read(int offset, int total, float* to) const {
    for_pieces(offset, total,
               [=](const float* from, int done, int count) { copy(from, count, to + done); });
  }

  void write(int offset, int total, const float* from) const {
    for_pieces(offset, total,
               [=](float* to, int done, int count) { copy(from + done, count, to); });
  }

 private:
  INLINE static void copy(const float* from, int count, float* to) {
    __builtin_memcpy(to, from, count * sizeof(float));
  }

  const int* blocks_;
  float* first_;
  size_t block_floats_;
  int page_floats_;
};

// What the recurrence reads of a token. Its result takes the place of its values.
struct DeltaToken {
  const float *query, *key;
  float* values;
  float kept, beta;
};

// Where one group of columns of one matrix lies among a key head's floats.
struct ColumnGroup {
  ColumnGroup(const DeltaRule& op, int value_head, int column)
      : rows(op.key_dim),
        width(min(kStateColumns, op.value_dim - column)),
        offset((value_head * op.value_dim + column) * op.key_dim),
        is_regular(op.value_dim % kStateColumns == 0 && op.page_floats % kStateColumns == 0) {}

  // Only if it is regular.
  void locate(const StatePages& pages, float** places) const {
    pages.for_pieces(offset, rows * kStateColumns, [&](float* piece, int, int count) {
      for (const float* end = piece + count; piece < end; piece += kStateColumns) *places++ = piece;
    });
  }

  const int rows, width, offset;
  const bool is_regular;  // each row is whole, and within one page
};

// A group of columns during a chunk, padded with zeros. A regular one moves from and to its pages
// within the first and the last pass, and those passes fetch the group that is `next`.
class StateColumns {
 public:
  StateColumns(const ColumnGroup& group, const StatePages& pages, const ColumnGroup& next,
               const StatePages& next_pages)
      : group_(group), pages_(pages) {
    if (group.is_regular) {
      group.locate(pages, places_);
      next.locate(next_pages, later_);
    } else {
      for (int k = 0; k < group.rows; ++k) places_[k] = later_[k] = rows_[k];
    }
  }

  // Reads the state, and finds `key @ state` with the same terms in the same order as `advance`.
  [[gnu::noinline]] void begin(bool is_new, const float* key) {
    if (is_new || !group_.is_regular) __builtin_memset(rows_, 0, group_.rows * sizeof rows_[0]);
    for (int k = 0; !is_new && !group_.is_regular && k < group_.rows; ++k) {
      pages_.read(group_.offset + k * group_.width, group_.width, rows_[k]);
    }
    for (int column = 0; column < kStateColumns; column += kVectors * kLanes) {
      Floats sums[kVectors] = {};
      for (size_t k = 0, end = group_.rows; k < end; ++k) {
        fetch_line(k);
        const float* from = (is_new ? rows_[k] : places_[k]) + column;
        const Floats factor = splat(key[k]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats state = load(from + v * kLanes);
          store(rows_[k] + column + v * kLanes, state);
          sums[v] = multiply_add(factor, state, sums[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) store(recalled_ + column + v * kLanes, sums[v]);
    }
  }

  // One pass applies a token, finds its result, and multiplies by the next token's key. A chunk's
  // last token has no next, and writes the state back instead.
  template <bool IsLast>
  [[gnu::noinline]] void advance(const DeltaToken& token, const float* next_key) {
    const Floats kept = splat(token.kept);
    const float *query = token.query, *key = token.key;
    for (int column = 0; column < kStateColumns; column += kVectors * kLanes) {
      Floats changes[kVectors], results[kVectors] = {}, sums[kVectors] = {};
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int c = column + v * kLanes;
        changes[v] = (load(token.values + c) - kept * load(recalled_ + c)) * token.beta;
      }
      for (size_t k = 0, end = group_.rows; k < end; ++k) {
        if constexpr (IsLast) fetch_line(end + k);
        float *row = rows_[k] + column, *place = places_[k] + column;
        const Floats own = splat(key[k]), asked = splat(query[k]);
        const Floats next = IsLast ? Floats{} : splat(next_key[k]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats state = multiply_add(own, changes[v], load(row + v * kLanes) * kept);
          store(row + v * kLanes, state);
          results[v] = multiply_add(asked, state, results[v]);
          if constexpr (IsLast) {
            store(place + v * kLanes, state);
          } else {
            sums[v] = multiply_add(next, state, sums[v]);
          }
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store(token.values + column + v * kLanes, results[v]);
        store(recalled_ + column + v * kLanes, sums[v]);
      }
    }
    if (IsLast && !group_.is_regular) write(pages_);
  }

  void write(const StatePages& pages) const {
    const int width = group_.width;
    if (width == kStateColumns) return pages.write(group_.offset, group_.rows * width, rows_[0]);
    for (int k = 0; k < group_.rows; ++k) pages.write(group_.offset + k * width, width, rows_[k]);
  }

 private:
  static constexpr int kVectors = min(4, kStateColumns / kLanes);
  static_assert(kStateColumns == 2 * kLineWords);

  INLINE void fetch_line(size_t line) const { prefetch(later_[line / 2] + line % 2 * kLineWords); }

  alignas(kLineBytes) float rows_[kMaxStateDim][kStateColumns];
  alignas(kLineBytes) float recalled_[kStateColumns];  // the coming key times the state
  float *places_[kMaxStateDim], *later_[kMaxStateDim];
  const ColumnGroup group_;
  const StatePages pages_;
};

// Meanwhile this thread takes denormal numbers for zeros. A part of a state that is never written
// again decays through them, and some x86 cores take a hundred times as long over each.
// It has no guard with a destructor, which would link this build to the C++ unwinder.
template <class Work>
void without_denormals(const Work& work) {
#if defined(__SSE2__)
  constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZeros = 0x40;
  const unsigned saved = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(saved | kFlushToZero | kDenormalsAreZeros);
  work();
  __builtin_ia32_ldmxcsr(saved);
#else
  work();
#endif
}

}  // namespace
}  // namespace splitserve
