// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace splitserve {

enum class DType { kBfloat16, kFloat16, kFloat32 };

std::vector<std::string> available_isas();  // the best first
const Kernels& kernels_for(const std::string& isa);
const ModelKernels& kernels_for(const std::string& isa, DType dtype);
const IntegerKernels& integer_kernels_for(const std::string& isa);

}  // namespace splitserve
