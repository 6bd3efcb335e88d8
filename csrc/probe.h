// Measures what the hardware allows, with the threads, pages and instructions that steps use.
#pragma once

#include "isa.h"
#include "memory.h"
#include "thread_pool.h"

namespace splitserve {

class Probe {
 public:
  Probe(const std::string& isa, DType dtype, size_t size_bytes, ThreadPool& pool);

  // Reads the whole buffer once, in one of the patterns that `Kernels::read` offers.
  double read_bytes_per_s(int streams, int prefetch_bytes);
  double flops_per_s();

 private:
  const Kernels& kernels_;
  const ModelKernels& model_kernels_;
  ThreadPool& pool_;
  const int pieces_;
  Mapping memory_;
};

}  // namespace splitserve
