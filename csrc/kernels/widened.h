// Operands times a band of quantised weights that are widened to floats, which loses nothing.
//
// A few rows widen the codes in registers. More rows share a run that is widened once into the
// first-level cache. Both take the same terms in the same order, so they give the same bits.
#pragma once

#include "codes.h"
#include "operands.h"

namespace splitserve {
namespace {

// The most rows that widen in registers. Other codes than FP8 come here only in float32, and each
// height adds to the build's time.
template <Codes C>
constexpr int kFewRows = C == Codes::kFp8 ? 2 * kTileRows / 3 : min(2, kTileRows / 3);

// Integer codes become the weights themselves. FP8 becomes its levels, which bfloat16 holds too,
// and its scale is applied to a run's sum.
template <class T, Codes C>
class Widener {
 public:
  INLINE Widener(const Matrix& weights, int band)
      : codes_(weights, band),
        scales_(weights.scales, band),
        offsets_(weights.offsets, band),
        zero_(weights.zero) {}

  INLINE void move_to(int input) {
    scales_.move_to(input);
    offsets_.move_to(input);
  }

  INLINE void write_scales_of_sums(int column, float* to) const {
    store(to, C == Codes::kFp8 ? scales_.at(column) * kFp8Unit : splat(1.f));
  }

  // A vector of columns, in one step.
  struct Step {
    const char* fp8;
    Words bytes;
    Floats scales, offsets;
    float zero;

    // The words of `T` from its input `k`.
    INLINE auto at(int k) const {
      if constexpr (C != Codes::kFp8) {
        // In the mantissa of this power of two, the byte counts in ones where it lies.
        const int shift = k % 2 * 8;
        const float carrier = 1 << (23 - shift);
        const Words placed = (bytes >> k / 2 * 16 & 0xFF << shift) | (Words)splat(carrier);
        return multiply_add((Floats)placed - (carrier + zero), scales, offsets);
      } else if constexpr (sizeof(T) == sizeof(float)) {
        return level(k);
      } else {
        return (Words)level(k) >> 16 | (Words)level(k + 1);
      }
    }

    INLINE Floats level(int k) const { return widen_float16(fp8_as_float16(fp8 + k * kLineWords)); }
  };

  INLINE Step step(unsigned input, unsigned column) const {
    const Word* block = codes_.block(input, column);
    const unsigned index = input % kCodeBlock / kStepInputs;
    // A whole run ahead, since the planes take turns by runs.
    if (column % kLineWords == 0) codes_.prefetch_line(block, index % codes_.kBits, kLongestRun);
    return {reinterpret_cast<const char*>(block + index * kLineWords) + column % kLineWords,
            codes_.bytes(block, column, index), scales_.at(column), offsets_.at(column), zero_};
  }

 private:
  BandCodes<C> codes_;
  BandFactors scales_, offsets_;
  float zero_;
};

template <class T, Codes C, int Rows>
[[gnu::noinline, gnu::flatten]] void multiply_few(const T* rows, const Matrix& weights, int band,
                                                  float* sums) {
  constexpr int kVectors = vectors_for(Rows, kPanel / kLanes), kColumns = kVectors * kLanes;
  Widener<T, C> widener(weights, band);
  for (int first = 0; first < weights.depth; first += weights.run) {
    widener.move_to(first);
    const unsigned end = min(first + weights.run, weights.depth);
#pragma GCC unroll 1
    for (unsigned part = 0; part < kBand / kColumns; ++part) {
      Tile<T, Rows, kVectors> tile;
#pragma GCC unroll 1
      for (unsigned input = first; input < end; input += kStepInputs) {
        const T* row = rows + input / kStrip * kStrip * Rows + input % kStrip;
        typename Widener<T, C>::Step steps[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          steps[v] = widener.step(input, part * kColumns + v * kLanes);
        }
        UNROLL for (int k = 0; k < kStepInputs; k += kPerWord<T>) {
          tile.add_outer(row + k, kStrip, [=](int v) { return steps[v].at(k); });
        }
      }
      float scales[kColumns];
      UNROLL for (int c = 0; c < kColumns; c += kLanes) {
        widener.write_scales_of_sums(part * kColumns + c, scales + c);
      }
      tile.add_scaled_to(sums + band_offset(0, part * kColumns), kPanel, scales);
    }
  }
}

// One run of one panel, as `Tile` reads it.
template <class T>
struct WidenedRun {
  alignas(kLineBytes) float words[kLongestRun / kPerWord<T> * kPanel];  // of `T`
  alignas(kLineBytes) float scales[kPanel];
  int first, length;  // inputs
  int column;         // of the band
};

// Calls `body(run)` for each run of each of the band's panels from `first_column` to `end_column`.
template <class T, Codes C, class Body>
[[gnu::noinline, gnu::flatten]] void widen_runs(const Matrix& weights, int band, int first_column,
                                                int end_column, const Body& body) {
  Widener<T, C> widener(weights, band);
  WidenedRun<T> run;
  for (run.first = 0; run.first < weights.depth; run.first += weights.run) {
    widener.move_to(run.first);
    run.length = min(weights.run, weights.depth - run.first);
    for (run.column = first_column; run.column < end_column; run.column += kPanel) {
      for (int c = 0; c < kPanel; c += kLanes) {
        const int first = run.first, length = run.length, column = run.column + c;
        widener.write_scales_of_sums(column, run.scales + c);
        float* to = run.words + c;
        for (int input = first; input < first + length; input += kStepInputs) {
          const auto step = widener.step(input, column);
          UNROLL for (int k = 0; k < kStepInputs; k += kPerWord<T>, to += kPanel) {
            store(to, (Floats)step.at(k));
          }
        }
      }
      body(run);
    }
  }
}

template <class T, int Rows>
[[gnu::noinline, gnu::flatten]] void multiply_run(const T* rows, const WidenedRun<T>& run,
                                                  float* sums) {
  constexpr int kVectors = vectors_for(Rows, kPanel / kLanes), kColumns = kVectors * kLanes;
  const T* end = rows + run.length * Rows;
  UNROLL for (int column = 0; column < kPanel; column += kColumns) {
    Tile<T, Rows, kVectors> tile;
    const Word* words = reinterpret_cast<const Word*>(run.words) + column;
    for (const T* strip = rows; strip < end; strip += kStrip * Rows) {
#pragma GCC unroll 2
      for (int k = 0; k < kStrip; k += kPerWord<T>, words += kPanel) {
        tile.add(strip + k, kStrip, [=](int v) { return words + v * kLanes; });
      }
    }
    tile.add_scaled_to(sums + column, kPanel, run.scales + column);
  }
}

template <class T>
[[gnu::noinline]] void multiply_tiles(const Operands<T>& input, int first_tile, int end_tile,
                                      const WidenedRun<T>& run, float* sums) {
  sums += band_offset(0, run.column);
  for (int tile = first_tile; tile < end_tile; sums += input.tiles.size(tile++) * kPanel) {
    with_constant<kTileRows>(input.tiles.size(tile), [&]<int Rows>() {
      multiply_run<T, Rows>(input.row(tile, 0).at(run.first), run, sums);
    });
  }
}

// With bfloat16 operands, integer codes always take the integer kernels.
template <class T>
void multiply_widened(const Operands<T>& input, int first_tile, int end_tile, const Matrix& weights,
                      int band, float* sums) {
  const auto multiply = [&]<Codes C>() {
    if (input.tiles.parts() == 1 && input.tiles.size(0) <= kFewRows<C>) {
      return with_constant<kFewRows<C>>(input.tiles.size(0), [&]<int Rows>() {
        multiply_few<T, C, Rows>(input.row(0, 0).first, weights, band, sums);
      });
    }
    widen_runs<T, C>(weights, band, 0, kBand, [&](const WidenedRun<T>& run) {
      multiply_tiles(input, first_tile, end_tile, run, sums);
    });
  };
  if constexpr (sizeof(T) == sizeof(float)) {
    with_codes<Codes::kFp8>(weights.codes, multiply);
  } else {
    multiply.template operator()<Codes::kFp8>();
  }
}

// Adds the weights of one output, times `scale`, to `to`.
void add_widened_row(const Matrix& table, int index, float scale, float* to) {
  const int panel = index % kBand / kPanel * kPanel, c = index % kPanel;
  const auto add = [&](const WidenedRun<float>& run) {
    for (int k = run.first; k < min(run.first + run.length, table.inputs); ++k) {
      const float weight = run.words[(k - run.first) * kPanel + c] * run.scales[c];
      if (const int at = table.order ? table.order[k] : k; at >= 0) to[at] += scale * weight;
    }
  };
  with_codes<Codes::kFp8>(table.codes, [&]<Codes C>() {
    widen_runs<float, C>(table, index / kBand, panel, panel + kPanel, add);
  });
}

}  // namespace
}  // namespace splitserve
