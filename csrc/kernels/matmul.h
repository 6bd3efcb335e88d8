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
// About how many rows can be multiplied by a panel in the time that memory takes to deliver it.
constexpr int kRowsPerRead = 2 * kTileRows / 3;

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
class FloatMatmul {
 public:
  // `following`, if not null, will probably be read next.
  FloatMatmul(const Matmul& op, int rows, const Matrix* following)
      : op_(op),
        input_(op.input, rows, op.weights.inputs),
        output_(op.output, rows, op.weights.outputs),
        blocks_(input_.tiles.parts(), block_tiles(op.weights)),
        panel_words_(op.weights.plane_words / op.weights.panels),
        rows_(rows),
        following_(following) {}

  int items() const { return blocks_.parts() * op_.weights.panels; }
  // Of an item, in the time that one row takes with one panel.
  int cost() const { return max(rows_ / blocks_.parts(), kRowsPerRead) + 1; }

  void run(int item) const {
    const Matrix& weights = op_.weights;
    const int block = item / weights.panels, panel = item % weights.panels;
    const int tiles = blocks_.size(block);
    const Word* words = weights.words + panel * panel_words_;
    // The tiles take turns to fetch the next panel, so that memory is busy throughout.
    Lookahead ahead{reinterpret_cast<const char*>(fetched_during(item, words)),
                    ceil_div(kLineBytes, tiles)};
    const size_t turn_bytes = panel_words_ * sizeof(Word) / tiles;

    for (int tile = blocks_.first(block); tile < blocks_.first(block + 1); ++tile) {
      alignas(kLineBytes) float sums[kTileRows * kPanel];
      const int height = input_.tiles.size(tile);
      if (op_.finish == Finish::kStore || op_.finish == Finish::kAdd) {
        prefetch_rows(op_, input_.tiles.first(tile), height, panel);
      }
      with_constant<kTileRows>(height, [&]<int Rows>() {
        multiply_panel<Stored, Rows>(input_.row(tile, 0).first, weights, words, ahead, sums);
      });
      ahead.first += turn_bytes;
      finish(op_, sums, output_, tile, panel);
    }
  }

 private:
  using T = Operand<Stored>;

  static int block_tiles(const Matrix& weights) {
    const int tile_bytes = kTileRows * weights.depth * sizeof(T);
    return max(kFewestBlockTiles, kRowBlockBytes / tile_bytes);
  }

  const Word* fetched_during(int item, const Word* panel) const {
    const bool one_pass = rows_ * (kPanel / kLanes) <= 2 * kTileRows;
    if (one_pass) return panel + kStreamAheadBytes / sizeof(Word);
    return following_ && item == items() - 1 ? following_->words : panel + panel_words_;
  }

  const Matmul& op_;
  const Operands<T> input_, output_;
  const EvenSplit blocks_;
  const size_t panel_words_;  // in each plane
  const int rows_;
  const Matrix* following_;
};

template <class Kind>
void run_items(ThreadPool& pool, const Kind& matmul) {
  pool.for_each(matmul.items(), [&](int item) { matmul.run(item); });
}

template <class Stored>
void matmul(ThreadPool& pool, const Matmul& op, int rows) {
  run_items(pool, FloatMatmul<Stored>(op, rows, nullptr));
}

}  // namespace
}  // namespace splitserve
