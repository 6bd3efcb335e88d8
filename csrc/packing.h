// Copies a checkpoint's weights into a file, in the layout of `Matrix`, and finds them there again.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "isa.h"
#include "memory.h"
#include "thread_pool.h"

namespace splitserve {

constexpr int kFactors = 4;  // the coarse and the fine one of the scales, and then of the offsets

inline Factor& factor_of(Matrix& matrix, int index) {
  Factors& factors = index < 2 ? matrix.scales : matrix.offsets;
  return index % 2 ? factors.fine : factors.coarse;
}

struct FactorView {
  const std::byte* data;
  ptrdiff_t output_stride_bytes, span_stride_bytes;
};

// A view of `[outputs][inputs]` weights, with any strides and any alignment.
struct Linear {
  const std::byte* data;
  DType dtype;
  int outputs, inputs;
  ptrdiff_t output_stride_bytes, input_stride_bytes;
  const float* bias;  // or null
  // Quantised weights have these, and their input stride is between the bytes of a row of blocks.
  FactorView factors[kFactors] = {};
};

// As in `models/block_quantized.py`. A run is 1 or a multiple of 16.
struct BitField {
  int start, width, run;
};

// How a checkpoint stores its codes, and what `Matrix` says of them.
struct Encoding {
  int block_size, block_bytes;
  std::vector<BitField> fields;
  int first_input;  // of a stored row
  bool is_signed;   // the bytes are levels, so their zero of 128 has yet to be added
  Codes codes;
  int zero;
  std::array<uint8_t, 16> table;
};

// The parts' outputs follow each other. If `gated`, the parts are a gate and its partner.
// Returns the matrix's offset in the file, which holds in any process.
size_t pack(std::span<const Linear> parts, bool gated, DType stored, FileArena&, ThreadPool&);
// `factors` have no values yet, and no spans if they are absent. `order` may be empty.
size_t pack(std::span<const Linear> parts, bool gated, const Encoding&,
            const std::array<Factor, kFactors>& factors, const std::vector<int>& order, FileArena&,
            ThreadPool&);

// The matrix lasts as long as the view.
Matrix matrix_at(const FileView&, size_t offset_bytes);

// The rest is what the two kinds of packing share.

// The source of one packed column. Padding has no part.
struct Column {
  const Linear* part = nullptr;
  int output = 0;
};

// A matrix as the file describes it, with extents in place of its pointers.
struct StoredMatrix {
  Matrix matrix;
  Extent words = {}, bias = {}, order = {}, factors[kFactors] = {};
};

std::vector<Column> arrange(std::span<const Linear> parts, bool gated);
// The matrix that the parts make, as yet with no weights.
Matrix outline(std::span<const Linear> parts, bool gated);
// Adds the columns' bias. Returns the matrix's offset.
size_t store(StoredMatrix, const std::vector<Column>&, FileArena&);

}  // namespace splitserve
