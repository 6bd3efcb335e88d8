// Matmuls with quantised weights, and quantising their rows for the integer kernels.
// An item of work is one band against a block of row tiles.
#pragma once

#include "matmul.h"
#include "widened.h"

namespace splitserve {
namespace {

constexpr int kRowsPerUnpacking = 3;  // about how many take as long as fetching their weights

// The blocks of tiles whose sums fit the first-level cache.
INLINE EvenSplit row_blocks(const EvenSplit& tiles) {
  return {tiles.parts(), kBlockRows / kTileRows};
}

INLINE Floats load_operands(const float* from) { return load(from); }
INLINE Floats load_operands(const Bf16* from) { return widen_bfloat16(load<Halves>(from)); }

// Sizes are compared as integers, so that a NaN or an infinity becomes the scale.
template <int Run>
INLINE void quantize_run(const Floats (&x)[Run / kLanes], int zero, QuantizedRun<Run>& to) {
  const auto most = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints sizes = (Ints)splat(0x1p-80f);  // which keeps clear of denormal numbers
  UNROLL for (Floats each : x) sizes = most(sizes, (Ints)magnitude(each));
  const float exact = __builtin_bit_cast(float, reduce(sizes, most)) * (1.f / 127);
  // Two bits shorter, its product with `kIntegerOrigin` is exact.
  const float scale = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, exact) & ~3u);
  const Floats inverse = splat(1 / scale);
  Words sums{};
  UNROLL for (int v = 0; v < Run / kLanes; ++v) {
    const Words whole =
        (Words)multiply_add(x[v], inverse, splat(kIntegerOrigin)) - kIntegerOriginBits;
    const Bytes bytes = low_bytes((Ints)whole);
    __builtin_memcpy(to.values + v * kLanes, &bytes, kLanes);
    sums += whole;
  }
  const uint32_t sum = reduce(sums, [](Words a, Words b) { return a + b; });
  to.start = kIntegerOriginBits - zero * sum;
  to.scale = scale;
  to.total = int(sum) * scale;
}

template <class T>
[[gnu::noinline]] Floats pick_operands(typename Operands<T>::Row row, const int* columns) {
  float picked[kLanes];
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i) picked[i] = columns[i] < 0 ? 0 : to_float(*row.at(columns[i]));
  return load(picked);
}

// The output is `[block of rows][run][row of the block]`.
template <class T, int Run>
[[gnu::noinline]] void quantize_tile(const Gather& op, int tile) {
  constexpr int kStripsAhead = 4;
  const Operands<T> input(op.input, op.input_rows, op.inputs);
  const EvenSplit tiles(op.output_rows, kTileRows), blocks = row_blocks(tiles);
  const int block = blocks.part_of(tile), block_start = tiles.first(blocks.first(block));
  const int block_rows = tiles.first(blocks.first(block + 1)) - block_start;
  const int first_row = tiles.first(tile), rows = tiles.size(tile), zero = op.zero;
  const unsigned depth = round_up(op.outputs, kStrip);
  const int* columns = op.columns;

  typename Operands<T>::Row sources[kTileRows];
  for (int r = 0; r < rows; ++r)
    sources[r] = input.row(op.rows ? op.rows[first_row + r] : first_row + r);
  auto* to = static_cast<QuantizedRun<Run>*>(op.output) +
             size_t(block_start) * ceil_div(depth, Run) + (first_row - block_start);
  for (unsigned first = 0; first < depth; first += Run, to += block_rows) {
    for (int r = 0; r < rows; ++r) {
      const auto from = sources[r];
      Floats x[Run / kLanes] = {};
      UNROLL for (int v = 0; v < Run / kLanes; ++v) {
        const unsigned c = first + v * kLanes;
        if (v * kLanes >= kStrip && c >= depth) break;
        const T* at = from.first + c / kStrip * from.strip_stride + v * kLanes % kStrip;
        if (v * kLanes % kStrip == 0) prefetch_near(at + kStripsAhead * from.strip_stride);
        x[v] = columns ? pick_operands<T>(from, columns + c) : load_operands(at);
      }
      prefetch_near(to + 2 * block_rows + r);
      quantize_run<Run>(x, zero, to[r]);
    }
  }
}

template <class T>
class QuantizedMatmul {
 public:
  QuantizedMatmul(const Matmul& op, int rows)
      : op_(op),
        rows_(rows),
        bands_(ceil_div(op.weights.panels, kBandPanels)),
        input_(op.input, rows, op.weights.inputs),
        output_(op.output, rows, op.weights.outputs),
        blocks_(row_blocks(input_.tiles)) {}

  int items() const { return blocks_.parts() * bands_; }
  // Of an item, in the time that one row takes with one panel.
  int cost() const { return kBandPanels * (rows_ / blocks_.parts() + kRowsPerUnpacking); }

  void run(int item) const {
    const Matrix& weights = op_.weights;
    const EvenSplit& tiles = input_.tiles;
    const int block = item / bands_, band = item % bands_;
    const int first_tile = blocks_.first(block), end_tile = blocks_.first(block + 1);
    const int first_row = tiles.first(first_tile), rows = tiles.first(end_tile) - first_row;

    alignas(kLineBytes) float sums[kBlockRows * kBand];
    for (int c = 0; c < kBand; c += kPanel) {
      __builtin_memset(sums + band_offset(0, c), 0, rows * kPanel * sizeof(float));
    }
    if (op_.integer) {
      const size_t row_bytes =
          weights.run == kStrip
              ? weights.depth / kStrip * sizeof(QuantizedRun<kStrip>)
              : ceil_div(weights.depth, kCodeBlock) * sizeof(QuantizedRun<kCodeBlock>);
      const auto* runs = static_cast<const std::byte*>(op_.input) + first_row * row_bytes;
      op_.integer->multiply_band(weights, band, runs, rows, sums);
    } else {
      multiply_widened(input_, first_tile, end_tile, weights, band, sums);
    }
    const int first_panel = band * kBandPanels;
    for (int tile = first_tile; tile < end_tile; ++tile) {
      for (int i = 0; i < min(kBandPanels, weights.panels - first_panel); ++i) {
        float* from = sums + band_offset(tiles.first(tile) - first_row, i * kPanel);
        finish(op_, from, output_, tile, first_panel + i);
      }
    }
  }

 private:
  static constexpr int kBandPanels = kBand / kPanel;

  const Matmul& op_;
  const int rows_, bands_;
  const Operands<T> input_, output_;
  const EvenSplit blocks_;
};

template <class T>
void quantized_matmul(ThreadPool& pool, const Matmul& op, int rows) {
  run_items(pool, QuantizedMatmul<T>(op, rows));
}

}  // namespace
}  // namespace splitserve
