// Copies a checkpoint's weights into the layout of `Matrix`.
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
};

// The parts' outputs follow each other. If `gated`, the parts are a gate and its partner.
Matrix pack(std::span<const Linear> parts, bool gated, DType stored, Arena&, ThreadPool&);
Matrix pack(std::span<const Linear> parts, bool gated, const Runs&, Arena&, ThreadPool&);

}  // namespace splitserve
