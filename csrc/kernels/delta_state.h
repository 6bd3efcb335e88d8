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
        first_(reinterpret_cast<float*>(op.pages) + size_t(head) * op.page_floats),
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
    for_pieces(offset, total, [=](float* to, int done, int count) { copy(from + done, count, to); });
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

// One group of columns of one matrix, padded with zeros.
class StateColumns {
 public:
  StateColumns(const DeltaRule& op, int value_head, int column)
      : key_dim_(op.key_dim),
        width_(min(kStateColumns, op.value_dim - column)),
        offset_((value_head * op.value_dim + column) * op.key_dim) {}

  void clear() { __builtin_memset(rows_, 0, key_dim_ * sizeof rows_[0]); }

  void read(const StatePages& pages) {
    if (width_ == kStateColumns) return pages.read(offset_, key_dim_ * width_, rows_[0]);
    clear();
    for (int k = 0; k < key_dim_; ++k) pages.read(offset_ + k * width_, width_, rows_[k]);
  }

  void write(const StatePages& pages) const {
    if (width_ == kStateColumns) return pages.write(offset_, key_dim_ * width_, rows_[0]);
    for (int k = 0; k < key_dim_; ++k) pages.write(offset_ + k * width_, width_, rows_[k]);
  }

  // Sets `later[k]` to about where row `k` lies in the pages.
  void locate(const StatePages& pages, const float** later) const {
    int k = 0;
    pages.for_pieces(offset_, key_dim_ * width_, [&](const float* piece, int done, int count) {
      for (; k * width_ < done + count; ++k) later[k] = piece + (k * width_ - done);
    });
  }

  // Finds `key @ state`. It takes the same terms in the same order as `advance` does.
  void recall(const float* key) {
    for (int column = 0; column < kStateColumns; column += kVectors * kLanes) {
      Floats sums[kVectors] = {};
      for (int k = 0; k < key_dim_; ++k) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[v] = multiply_add(splat(key[k]), load(rows_[k] + column + v * kLanes), sums[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) store(recalled_ + column + v * kLanes, sums[v]);
    }
  }

  // One pass applies a token, finds its result, and recalls the next token's key. A chunk's last
  // token has none to recall, and fetches the rows in `later` instead.
  template <bool IsLast>
  [[gnu::noinline]] void advance(const DeltaToken& token, const float* next_key,
                                 const float* const* later) {
    const Floats kept = splat(token.kept);
    const float *query = token.query, *key = token.key;
    for (int column = 0; column < kStateColumns; column += kVectors * kLanes) {
      Floats changes[kVectors], results[kVectors] = {}, sums[kVectors] = {};
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int c = column + v * kLanes;
        changes[v] = (load(token.values + c) - kept * load(recalled_ + c)) * token.beta;
      }
      for (long k = 0, end = key_dim_; k < end; ++k) {
        if constexpr (IsLast) {
          UNROLL for (int c = 0; c < kVectors * kLanes; c += kLineWords) {
            prefetch(later[k] + column + c);
          }
        }
        const Floats own = splat(key[k]), asked = splat(query[k]);
        const Floats next = IsLast ? Floats{} : splat(next_key[k]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* at = rows_[k] + column + v * kLanes;
          const Floats state = multiply_add(own, changes[v], load(at) * kept);
          store(at, state);
          results[v] = multiply_add(asked, state, results[v]);
          if constexpr (!IsLast) sums[v] = multiply_add(next, state, sums[v]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store(token.values + column + v * kLanes, results[v]);
        store(recalled_ + column + v * kLanes, sums[v]);
      }
    }
  }

 private:
  static constexpr int kVectors = min(4, kStateColumns / kLanes);

  alignas(kLineBytes) float rows_[kMaxStateDim][kStateColumns];
  alignas(kLineBytes) float recalled_[kStateColumns];
  const int key_dim_, width_, offset_;
};

// While it lasts, this thread takes denormal numbers for zeros. A part of a state that is never
// written again decays through them, and some x86 cores take a hundred times as long over each.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved_ | kFlushToZero | kDenormalsAreZeros); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZeros = 0x40;
  const unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};

}  // namespace
}  // namespace splitserve
