// Copies a checkpoint's weights into a file, in the layout of `Matrix`, and finds them there again.
#pragma once

#include <span>
#include <vector>

#include "isa.h"
#include "memory.h"
#include "thread_pool.h"

namespace splitserve {

// A view of `[outputs][inputs]` weights, with any strides and any alignment.
struct Linear {
  const std::byte* data;
  DType dtype;
  int outputs, inputs;
  ptrdiff_t output_stride_bytes, input_stride_bytes;
  const float* bias;  // or null
  // If not null, the weights are codes of a byte each, and these are `[runs][outputs]` headers.
  const uint32_t* headers;
};

// How the inputs of a quantised matrix are cut (`kernels/formats.h`).
struct Runs {
  int code_bits;
  std::vector<int> lengths;
  std::vector<int> order;  // as `Matrix::order`, or empty
};

// The parts' outputs follow each other. If `gated`, the parts are a gate and its partner.
// Returns the matrix's offset in the file, which holds in any process.
size_t pack(std::span<const Linear> parts, bool gated, DType stored, FileArena&, ThreadPool&);
size_t pack(std::span<const Linear> parts, bool gated, const Runs&, FileArena&, ThreadPool&);

// The matrix lasts as long as the view.
Matrix matrix_at(const FileView&, size_t offset_bytes);

}  // namespace splitserve
