// Several matmuls in one loop, each with its own weights and its own number of rows.
#pragma once

#include "matmul.h"
#include "quantized.h"

namespace splitserve {
namespace {

constexpr int kItemsEach = 128;  // for each thread: few enough that finding an item's work is free

// Shares out the groups' units of work in items of equal cost. Each thread then starts with an
// equal part, and reads its weights in order, however uneven the groups are.
class EvenLoop {
 public:
  void add_group(int units, int cost_each) {
    costs_[groups_] = cost_each;
    starts_[groups_ + 1] = starts_[groups_] + int64_t{units} * cost_each;
    units_ += units;
    ++groups_;
  }

  // Calls `body(group, first_unit, end_unit)` until every unit has been covered once.
  template <class Body>
  void run(ThreadPool& pool, const Body& body) const {
    const int items = min(units_, kItemsEach * pool.threads());
    const int64_t total = starts_[groups_];
    pool.for_each(items, [&](int item) {
      const int64_t begin = total * item / items, end = total * (item + 1) / items;
      for (int group = group_at(begin); starts_[group] < end; ++group) {
        const int first = units_before(group, begin), last = units_before(group, end);
        if (first < last) body(group, first, last);
      }
    });
  }

 private:
  int group_at(int64_t cost) const {
    int low = 0;
    for (int high = groups_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (starts_[middle] <= cost ? low : high) = middle;
    }
    return low;
  }

  int units_before(int group, int64_t cost) const {
    const int64_t within = min(max(cost, starts_[group]), starts_[group + 1]) - starts_[group];
    return ceil_div(within, costs_[group]);
  }

  int groups_ = 0, units_ = 0;
  int costs_[kMostGroups];
  int64_t starts_[kMostGroups + 1] = {};
};

// Calls `body` with the matmul for the group's kind of weights.
template <class Stored, class Body>
INLINE void with_matmul(const GroupMatmul& group, const Matrix* following, const Body& body) {
  if (group.op.weights.codes == Codes::kNone) {
    return body(FloatMatmul<Stored>(group.op, group.rows, following));
  }
  body(QuantizedMatmul<Operand<Stored>>(group.op, group.rows));
}

template <class Stored>
void grouped_matmul(ThreadPool& pool, const GroupMatmul* groups, int count) {
  EvenLoop loop;
  for (int group = 0; group < count; ++group) {
    with_matmul<Stored>(groups[group], nullptr,
                        [&](const auto& matmul) { loop.add_group(matmul.items(), matmul.cost()); });
  }
  loop.run(pool, [&](int group, int first, int end) {
    const Matrix* following = group + 1 < count ? &groups[group + 1].op.weights : nullptr;
    with_matmul<Stored>(groups[group], following, [&](const auto& matmul) {
      for (int item = first; item < end; ++item) matmul.run(item);
    });
  });
}

template <class T>
void gather_tile(const Gather& op, int tile) {
  if (op.run == kStrip) return quantize_tile<T, kStrip>(op, tile);
  if (op.run) return quantize_tile<T, kCodeBlock>(op, tile);
  const Operands<T> input(op.input, op.input_rows, op.inputs);
  const Operands<T> output(op.output, op.output_rows, op.outputs);
  for (int r = 0; r < output.tiles.size(tile); ++r) {
    const int row = output.tiles.first(tile) + r;
    const auto from = input.row(op.rows ? op.rows[row] : row), to = output.row(tile, r);
    if (op.columns) {
      for (int c = 0; c < op.outputs; ++c) {
        *to.at(c) = op.columns[c] < 0 ? T{} : *from.at(op.columns[c]);
      }
    } else {
      for (int strip = 0; strip < ceil_div(op.outputs, kStrip); ++strip) {
        __builtin_memcpy(to.first + strip * to.strip_stride, from.first + strip * from.strip_stride,
                         kStrip * sizeof(T));
      }
    }
  }
}

template <class T>
void gather(ThreadPool& pool, const Gather* groups, int count) {
  EvenLoop loop;
  for (int group = 0; group < count; ++group) {
    const EvenSplit tiles(groups[group].output_rows, kTileRows);
    loop.add_group(tiles.parts(), tiles.size(0));
  }
  loop.run(pool, [&](int group, int first, int end) {
    for (int tile = first; tile < end; ++tile) gather_tile<T>(groups[group], tile);
  });
}

}  // namespace
}  // namespace splitserve
