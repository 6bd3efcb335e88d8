// Operands times quantised weights. An item of work is one band against a block of row tiles.
//
// A few rows widen the codes in registers. More rows share a run that is widened once into the
// first-level cache. Both take the same terms in the same order, so they give the same bits.
#pragma once

#include "levels.h"
#include "matmul.h"

namespace splitserve {
namespace {

constexpr int kFewRows = kTileRows / 3;
constexpr int kBlockRows = 96;  // their sums share the first-level cache with a widened run
constexpr int kRowsPerWidening = 2;  // about how many take as long as widening their codes
constexpr int kCodesAheadWords = 1024 / sizeof(Word);

// One band's columns, from `column` on, as they pass run by run.
template <int Bits>
struct BandReader {
  static constexpr int kCodes = 32 / Bits;  // in a word

  INLINE BandReader(const Matrix& weights, int band, int column)
      : plane_(weights.plane_words),
        line_(weights.words + band * size_t(weights.runs + weights.depth / kCodes) * kLineWords +
              column / kLineWords * plane_) {}

  INLINE Words vector(int v) const {
    const Word* at = line_ + v * kLanes / kLineWords * plane_ + v * kLanes % kLineWords;
    if (v * kLanes % kLineWords == 0) prefetch(at + kCodesAheadWords);
    return load<Words>(at);
  }

  INLINE void advance() { line_ += kLineWords; }

 private:
  size_t plane_;
  const Word* line_;
};

template <class T>
INLINE auto factor(const T* operand) {
  if constexpr (sizeof(T) == sizeof(Bf16)) {
    return splat(load<uint32_t>(operand));
  } else {
    return splat(*operand);
  }
}

// `sums` is `[panel of the band][Rows][kPanel]`.
template <class T, int Bits, int Rows>
[[gnu::noinline, gnu::flatten]] void multiply_few(const T* rows, const Matrix& weights, int band,
                                                  int column, float* sums) {
  constexpr int kVectors = 4;
  // With AVX2, several vectors take each step together, or each sum would wait for its last term.
  constexpr int kHeld = kIsAvx2 ? kVectors / Rows : 1;
  using Widener = Levels<T, Bits>;
  BandReader<Bits> reader(weights, band, column);
  for (int run = 0; run < weights.runs; ++run) {
    Widener levels[kVectors];
    Floats scales[kVectors], parts[Rows][kVectors] = {};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words headers = reader.vector(v);
      levels[v] = Widener(headers);
      scales[v] = scales_of<T, Bits>(headers);
    }
    reader.advance();
    for (const T* end = rows + weights.run_lengths[run] * Rows; rows < end; rows += kStrip * Rows) {
#pragma GCC unroll 1
      for (int k = 0; k < kStrip; k += reader.kCodes, reader.advance()) {
        UNROLL for (int first = 0; first < kVectors; first += kHeld) {
          Words codes[kHeld];
          UNROLL for (int i = 0; i < kHeld; ++i) codes[i] = reader.vector(first + i);
          UNROLL for (int step = 0; step < Widener::kSteps; ++step) {
            UNROLL for (int v = first; v < first + kHeld; ++v) {
              const auto level = levels[v].at(codes[v - first], step);
              UNROLL for (int r = 0; r < Rows; ++r) {
                accumulate(parts[r][v], factor(rows + r * kStrip + k + step * kPerWord<T>), level);
              }
            }
          }
          if constexpr (kIsAvx2) asm volatile("" ::: "memory");  // as in `Tile`, against spills
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const int c = column + v * kLanes;
      UNROLL for (int r = 0; r < Rows; ++r) {
        float* to = sums + (c / kPanel * Rows + r) * kPanel + c % kPanel;
        store(to, multiply_add(parts[r][v], scales[v], load(to)));
      }
    }
  }
}

// One run of one panel, as `Tile` reads it.
template <class T>
struct WidenedRun {
  template <int Bits>
  INLINE void read(BandReader<Bits>& reader, int inputs) {
    constexpr int kVectors = kPanel / kLanes;
    using Widener = Levels<T, Bits>;
    Widener wideners[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words headers = reader.vector(v);
      wideners[v] = Widener(headers);
      store(scales + v * kLanes, scales_of<T, Bits>(headers));
    }
    reader.advance();
    length = inputs;
    float* to = levels;
    for (int k = 0; k < inputs; k += reader.kCodes, reader.advance()) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words codes = reader.vector(v);
        UNROLL for (int step = 0; step < Widener::kSteps; ++step) {
          store(to + step * kPanel + v * kLanes, (Floats)wideners[v].at(codes, step));
        }
      }
      to += Widener::kSteps * kPanel;
    }
  }

  alignas(kLineBytes) float levels[kLongestRun / kPerWord<T> * kPanel];  // words of `T`
  alignas(kLineBytes) float scales[kPanel];
  int length;
};

template <class T, int Rows>
[[gnu::noinline, gnu::flatten]] void multiply_run(const T* rows, const WidenedRun<T>& run,
                                                  float* sums) {
  constexpr int kVectors = vectors_for(Rows, kPanel / kLanes), kColumns = kVectors * kLanes;
  const T* end = rows + run.length * Rows;
  UNROLL for (int column = 0; column < kPanel; column += kColumns) {
    Tile<T, Rows, kVectors> tile;
    const Word* words = reinterpret_cast<const Word*>(run.levels) + column;
    for (const T* strip = rows; strip < end; strip += kStrip * Rows) {
#pragma GCC unroll 2
      for (int k = 0; k < kStrip; k += kPerWord<T>, words += kPanel) {
        tile.add(strip + k, kStrip, [=](int v) { return words + v * kLanes; });
      }
    }
    tile.add_scaled_to(sums + column, kPanel, run.scales + column);
  }
}

template <class T, int Bits>
class QuantizedMatmul {
 public:
  QuantizedMatmul(const Matmul& op, int rows)
      : op_(op),
        rows_(rows),
        input_(op.input, rows, op.weights.inputs),
        output_(op.output, rows, op.weights.outputs),
        blocks_(input_.tiles.parts(), kBlockRows / kTileRows) {}

  int items() const {
    const int panels = op_.weights.panels;
    return rows_ <= kFewRows ? ceil_div(panels, kBandPanels) : blocks_.parts() * panels;
  }

  // Of an item, in the time that one row takes with one panel.
  int cost() const {
    const int each = rows_ / blocks_.parts() + kRowsPerWidening;
    return rows_ <= kFewRows ? kBandPanels * each : each;
  }

  void run(int item) const {
    if (rows_ <= kFewRows) return few_rows(item);
    const int block = item / op_.weights.panels;
    many_rows(item % op_.weights.panels, blocks_.first(block), blocks_.first(block + 1));
  }

 private:
  static constexpr int kBandPanels = kBand / kPanel;

  void few_rows(int band) const {
    alignas(kLineBytes) float sums[kFewRows * kBand];
    __builtin_memset(sums, 0, rows_ * kBand * sizeof(float));
    for (int column = 0; column < kBand; column += 4 * kLanes) {
      with_constant<kFewRows>(rows_, [&]<int Rows>() {
        multiply_few<T, Bits, Rows>(input_.row(0, 0).first, op_.weights, band, column, sums);
      });
    }
    const int first = band * kBandPanels;
    for (int panel = first; panel < min(first + kBandPanels, op_.weights.panels); ++panel) {
      finish(op_, sums + (panel - first) * rows_ * kPanel, output_, 0, panel);
    }
  }

  void many_rows(int panel, int first_tile, int end_tile) const {
    const EvenSplit& tiles = input_.tiles;
    alignas(kLineBytes) float sums[kBlockRows * kPanel];
    const auto sums_of = [&](int tile) {
      return sums + (tiles.first(tile) - tiles.first(first_tile)) * kPanel;
    };
    __builtin_memset(sums, 0, (sums_of(end_tile) - sums) * sizeof(float));

    BandReader<Bits> reader(op_.weights, panel / kBandPanels, panel % kBandPanels * kPanel);
    WidenedRun<T> widened;
    for (int run = 0, input = 0; run < op_.weights.runs; ++run, input += widened.length) {
      widened.read(reader, op_.weights.run_lengths[run]);
      for (int tile = first_tile; tile < end_tile; ++tile) {
        with_constant<kTileRows>(tiles.size(tile), [&]<int Rows>() {
          multiply_run<T, Rows>(input_.row(tile, 0).at(input), widened, sums_of(tile));
        });
      }
    }
    for (int tile = first_tile; tile < end_tile; ++tile) {
      finish(op_, sums_of(tile), output_, tile, panel);
    }
  }

  const Matmul& op_;
  const int rows_;
  const Operands<T> input_, output_;
  const EvenSplit blocks_;
};

template <class T>
void quantized_matmul(ThreadPool& pool, const Matmul& op, int rows) {
  if (op.weights.code_bits == 4) return run_items(pool, QuantizedMatmul<T, 4>(op, rows));
  run_items(pool, QuantizedMatmul<T, 8>(op, rows));
}

}  // namespace
}  // namespace splitserve
