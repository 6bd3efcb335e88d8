// Kernels that treat each row alone: embedding, normalisation, soft caps and reordering.
#pragma once

#include "../thread_pool.h"
#include "kernels.h"
#include "widened.h"

namespace splitserve {
namespace {

// Reads the packed layout, so that a tied embedding needs no copy of its own.
template <class Stored>
void add_table_row(const Matrix& table, int index, float scale, float* to) {
  if (table.codes != Codes::kNone) return add_widened_row(table, index, scale, to);
  constexpr int kPer = kPerWord<Stored>;
  const Word* panel = table.words + index / kPanel * (table.plane_words / table.panels);
  for (int k = 0; k < table.inputs; ++k) {
    const Word* word = panel + word_offset(table.plane_words, k / kPer, index % kPanel);
    to[k] += scale * to_float(load<Stored>(reinterpret_cast<const Stored*>(word) + k % kPer));
  }
}

template <class Stored>
void embed(ThreadPool& pool, const Embed& op, const Batch& batch) {
  const int width = op.width;
  pool.for_each(batch.tokens, [&](int row) {
    float* to = op.output + size_t(row) * width;
    __builtin_memset(to, 0, width * sizeof(float));
    const int index = batch.token_ids[row] - op.first_token;
    if (index >= 0 && index < op.tokens.outputs) {
      add_table_row<Stored>(op.tokens, index, op.scale, to);
    }
    if (op.positions.words) add_table_row<Stored>(op.positions, batch.positions[row], 1, to);
  });
}

// Calls `put(column, values)` for whole strips.
template <class Put>
void normalise_row(const Normalise& op, const float* x, const Put& put) {
  const int width = op.width;
  if (!op.weight) {
    for (int c = 0; c < round_up(width, kStrip); c += kLanes)
      put(c, load_first(x + c, width - c, 0));
    return;
  }
  float mean = 0;
  if (op.centre) {
    Floats total{};
    for (int c = 0; c < width; c += kLanes) total += load_first(x + c, width - c, 0);
    mean = sum_of(total) / width;
  }
  const auto centred = [&](int c) { return load_first(x + c, width - c, mean) - mean; };

  Floats squares{};
  for (int c = 0; c < width; c += kLanes) squares = multiply_add(centred(c), centred(c), squares);
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / width + op.epsilon);

  for (int c = 0; c < round_up(width, kStrip); c += kLanes) {
    put(c, multiply_add(centred(c) * scale, load(op.weight + c), load(op.bias + c)));
  }
}

template <class Stored>
void normalise(ThreadPool& pool, const Normalise& op, int rows) {
  const Operands<Operand<Stored>> output(op.output, rows, op.width);
  pool.for_each(output.tiles.parts(), [&](int tile) {
    for (int r = 0; r < output.tiles.size(tile); ++r) {
      const size_t start = size_t(output.tiles.first(tile) + r) * op.width;
      if (op.to_rows) {
        float* to = static_cast<float*>(op.output) + start;
        normalise_row(op, op.input + start,
                      [&](int c, Floats values) { store_first(to + c, op.width - c, values); });
      } else {
        const auto to = output.row(tile, r);
        normalise_row(op, op.input + start, [&](int c, Floats values) { store(to.at(c), values); });
      }
    }
  });
}

void soft_cap(ThreadPool& pool, float* values, size_t count, float cap) {
  constexpr size_t kPiece = 8192;
  pool.for_each(ceil_div(count, kPiece), [&](size_t piece) {
    float* x = values + piece * kPiece;
    const int size = min(kPiece, count - piece * kPiece);
    for (int i = 0; i < size; i += kLanes) {
      store_first(x + i, size - i, cap * hyperbolic_tangent(load_first(x + i, size - i, 0) / cap));
    }
  });
}

template <class T>
void reorder(ThreadPool& pool, const Reorder& op, int rows) {
  const Operands<T> input(op.input, rows, op.inputs), output(op.output, rows, op.outputs);
  pool.for_each(input.tiles.parts(), [&](int tile) {
    const auto from = input.row(tile, 0), to = output.row(tile, 0);
    const int end = input.tiles.size(tile) * kStrip;
    for (int column = 0; column < op.outputs; ++column) {
      const int source = op.sources[column];
      for (int offset = 0; offset < end; offset += kStrip) {
        to.at(column)[offset] = source < 0 ? T{} : from.at(source)[offset];
      }
    }
  });
}

}  // namespace
}  // namespace splitserve
