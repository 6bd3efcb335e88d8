// A matmul's input, in the order that its tiles read it: `[tile][strip][row of the tile][kStrip]`.
//
// A tile is then one stream with constant offsets, and producers still write whole vectors.
// They also write the last strip's padding, as zeros.
#pragma once

#include "tile.h"

namespace splitserve {
namespace {

template <class T>
class Operands {
 public:
  struct Row {
    T* first;
    int strip_stride;

    T* at(int column) const { return first + column / kStrip * strip_stride + column % kStrip; }
  };

  Operands(const void* data, int rows, int width)
      : tiles(rows, kTileRows),
        data_(static_cast<T*>(const_cast<void*>(data))),
        depth_(round_up(width, kStrip)) {}

  Row row(int tile, int index) const {
    return {data_ + size_t(tiles.first(tile)) * depth_ + index * kStrip, tiles.size(tile) * kStrip};
  }

  Row row(int index) const {
    const int tile = tiles.part_of(index);
    return row(tile, index - tiles.first(tile));
  }

  const EvenSplit tiles;

 private:
  T* data_;
  int depth_;
};

// Writes `count` values to a row of operands. Those that end the row also clear its padding.
template <class T>
INLINE void put_operands(const typename Operands<T>::Row& row, int first, int count, int width,
                         const float* values) {
  if ((first | count) % kLanes == 0) {
    for (int c = 0; c < count; c += kLanes) store(row.at(first + c), load(values + c));
  } else {
    for (int c = 0; c < count; ++c) *row.at(first + c) = from_float<T>(values[c]);
  }
  if (first + count == width) {
    for (int c = width; c % kStrip != 0; ++c) *row.at(c) = T{};
  }
}

}  // namespace
}  // namespace splitserve
