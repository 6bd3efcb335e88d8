// Operands times packed weights. An item of work is one panel against a block of row tiles.
#pragma once

#include "../thread_pool.h"
#include "finish.h"

namespace splitserve {
namespace {

// A block of rows should stay in the second-level cache while the panels pass it.
constexpr int kRowBlockBytes = 256 << 10;
constexpr int kFewestBlockTiles = 48 / kTileRows;
// How far ahead, in each plane, to fetch weights that will be read only once.
constexpr int kStreamAheadBytes = 1024;
// On older Xeons a prefetch holds a first-level fill buffer wherever it leaves the line. So there,
// each line is fetched just once, all the way and this far ahead.
constexpr int kNearWeightLines = 14;
constexpr int kNearStrips = 2;

// Weights to fetch while computing: in each plane, from `first`, at `pace` bytes a line read.
struct Lookahead {
  const char* first;
  int pace;
};

template <class Stored, int Rows>
[[gnu::noinline, gnu::flatten]] void multiply_panel(const Operand<Stored>* rows,
                                                    const Matrix& weights, const Word* panel,
                                                    Lookahead ahead, float* sums) {
  constexpr int kVectors = vectors_for(Rows, kPanel / kLanes), kColumns = kVectors * kLanes;
  constexpr int kPer = kPerWord<Stored>;
  const size_t plane = weights.plane_words;
  const auto* end = rows + weights.depth * Rows;

  UNROLL for (int column = 0; column < kPanel; column += kColumns) {
    Tile<Stored, Rows, kVectors> tile;
    const Word* words = panel;
    const char* next = ahead.first;
    for (const auto* strip = rows; strip < end; strip += kStrip * Rows) {
#pragma GCC unroll 1
      for (int k = 0; k < kStrip; k += kTurns * kPer, words += kLineWords, next += ahead.pace) {
        if constexpr (kIsOlderXeon) {
          UNROLL for (int i = 0; i < kTurns * kPer * Rows; i += kLineWords) {
            prefetch_near(strip + (kNearStrips * kStrip + k) * Rows + i);
          }
        }
        UNROLL for (int turn = 0; turn < kTurns; ++turn) {
          UNROLL for (int c = 0; c < kColumns; c += kLineWords) {
            const size_t offset = word_offset(plane, turn, column + c);
            if constexpr (kIsOlderXeon) {
              prefetch_near(words + offset + kNearWeightLines * kLineWords);
            } else {
              prefetch(next + offset * sizeof(Word));
            }
          }
          tile.add(strip + k + turn * kPer, kStrip,
                   [=](int v) { return words + word_offset(plane, turn, column + v * kLanes); });
        }
      }
    }
    tile.write(sums + column, kPanel);
  }
}

template <class Stored>
void matmul(ThreadPool& pool, const Matmul& op, int rows) {
  using T = Operand<Stored>;
  const Matrix& weights = op.weights;
  const Operands<T> input(op.input, rows, weights.inputs);
  const Operands<T> output(op.output, rows, weights.outputs);
  const int tile_bytes = kTileRows * weights.depth * sizeof(T);
  const EvenSplit blocks(input.tiles.parts(), max(kFewestBlockTiles, kRowBlockBytes / tile_bytes));
  const size_t panel_bytes = weights.plane_words / weights.panels * sizeof(Word);  // in each plane
  const bool one_pass = rows * (kPanel / kLanes) <= 2 * kTileRows;

  pool.for_each(blocks.parts() * weights.panels, [&](int item) {
    const int block = item / weights.panels, panel = item % weights.panels;
    const int tiles = blocks.size(block);
    const Word* words = weights.words + panel * (panel_bytes / sizeof(Word));
    // The tiles take turns to fetch the next panel, so that memory is busy throughout.
    Lookahead ahead{reinterpret_cast<const char*>(words), ceil_div(kLineBytes, tiles)};
    ahead.first += one_pass ? kStreamAheadBytes : panel_bytes;
    const size_t turn_bytes = panel_bytes / tiles;

    for (int tile = blocks.first(block); tile < blocks.first(block + 1); ++tile) {
      alignas(kLineBytes) float sums[kTileRows * kPanel];
      const int height = input.tiles.size(tile);
      if (op.finish == Finish::kStore || op.finish == Finish::kAdd) {
        prefetch_rows(op, input.tiles.first(tile), height, panel);
      }
      with_constant<kTileRows>(height, [&]<int Rows>() {
        multiply_panel<Stored, Rows>(input.row(tile, 0).first, weights, words, ahead, sums);
      });
      ahead.first += turn_bytes;
      finish(op, sums, output, tile, panel);
    }
  });
}

}  // namespace
}  // namespace splitserve
