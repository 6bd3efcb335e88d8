// The one inner loop, shared by matmuls, attention scores and attention values.
//
// Each sum takes its terms one at a time, in order, whatever the shape of the tile around it.
// That is why a token's logits don't depend on the rest of the batch.
#pragma once

#include "vectors.h"

namespace splitserve {
namespace {

// Not `const`, so that it is read from memory and leaves the tile a register.
[[gnu::used]] constinit Words high_halves = 0xFFFF0000 - Words{};

// The widest tile of this height that fits the registers: a power of two, up to `most` vectors.
constexpr int vectors_for(int rows, int most) {
  return rows * most <= 2 * kTileRows ? most : vectors_for(rows, most / 2);
}

// `Rows x Vectors` registers of sums.
template <class Stored, int Rows, int Vectors>
class Tile {
 public:
  // Adds one word's worth of terms. Row `r`'s factors are at `left + r * stride`, and vector `v`'s
  // words are at `right(v)`.
  template <class Right>
  INLINE void add(const Operand<Stored>* left, int stride, Right right) {
    if constexpr (sizeof(Operand<Stored>) == sizeof(Bf16)) {
      add_outer(left, stride, [=](int v) { return load<Words>(right(v)); });
    } else if constexpr (sizeof(Stored) == sizeof(Bf16)) {
      add_outer(left, stride, [=](int v) { return (Floats)(load<Words>(right(v)) << 16); });
      add_outer(left + 1, stride,
                [=](int v) { return (Floats)(load<Words>(right(v)) & high_halves); });
    } else {
      add_outer(left, stride, [=](int v) { return load(right(v)); });
    }
  }

  // Goes on from sums that `write` left.
  INLINE void read(const float* from, int stride) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums_[r][v] = load(from + r * stride + v * kLanes);
    }
  }

  INLINE void write(float* to, int stride) const {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) store(to + r * stride + v * kLanes, sums_[r][v]);
    }
  }

  // Adds the sums to those at `to`, after multiplying each column by its scale.
  INLINE void add_scaled_to(float* to, int stride, const float* scales) const {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats scale = load(scales + v * kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        float* at = to + r * stride + v * kLanes;
        store(at, multiply_add(sums_[r][v], scale, load(at)));
      }
    }
  }

  // As `add`, where `right(v)` gives the vector itself. It holds two at a time, while the rows
  // pass.
  template <class Right>
  INLINE void add_outer(const Operand<Stored>* left, int stride, Right right) {
    constexpr int kHeld = min(Vectors, 2);
    UNROLL for (int first = 0; first < Vectors; first += kHeld) {
      decltype(right(0)) held[kHeld];
      UNROLL for (int v = 0; v < kHeld; ++v) held[v] = right(first + v);
      UNROLL for (int r = 0; r < Rows; ++r) {
        if constexpr (sizeof(*left) == sizeof(Bf16)) {
          add_row(r, first, held, splat(load<uint32_t>(left + r * stride)));
        } else if (kIsOlderXeon && r % 4 < 2) {
          // For every row this would run short of load ports, and for none, of issue slots.
          add_row(r, first, held, left + r * stride);
        } else {
          add_row(r, first, held, splat(left[r * stride]));
        }
      }
      // Makes the compiler load values again, where it would spill sums in order to keep them.
      // It would reload references too, which is why the lambdas here capture by value.
      asm volatile("" ::: "memory");
    }
  }

 private:
  template <class Held, int Count, class Factor>
  INLINE void add_row(int row, int first, const Held (&held)[Count], Factor factor) {
    UNROLL for (int v = 0; v < Count; ++v) accumulate(sums_[row][first + v], factor, held[v]);
  }

  Floats sums_[Rows][Vectors] = {};
};

// `total` things in the fewest parts of at most `most`, as equal as can be: 16 by 12 is 8 + 8.
class EvenSplit {
 public:
  EvenSplit(int total, int most)
      : parts_(ceil_div(total, most)), size_(total / parts_), larger_(total % parts_) {}

  int parts() const { return parts_; }
  int first(int part) const { return part * size_ + min(part, larger_); }
  int size(int part) const { return size_ + (part < larger_); }
  int part_of(int index) const { return max(index / (size_ + 1), (index - larger_) / size_); }

 private:
  int parts_, size_, larger_;
};

}  // namespace
}  // namespace splitserve
