#include "isa.h"

#include <stdexcept>

namespace splitserve {
namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
  const IntegerKernels* integer;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if defined(__x86_64__)
  // These also check that the operating system saves the registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c");
#if defined(SPLITSERVE_EMULATE_AVX512)
  const bool avx512 = avx2, bf16 = avx2, vnni = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
  const bool vnni = __builtin_cpu_supports("avx512vnni");
#endif
  const IntegerKernels* widest = vnni ? &avx512_integer_kernels : &avx2_integer_kernels;
  if (bf16 && vnni) found.push_back({"avx512bf16", &avx512bf16_kernels, widest});
  if (avx512) found.push_back({"avx512", &avx512_kernels, widest});
  if (avx2) found.push_back({"avx2", &avx2_kernels, &avx2_integer_kernels});
#endif
  found.push_back({"portable", &portable_kernels, &portable_integer_kernels});
  return found;
}

Isa find(const std::string& isa) {
  for (const Isa& found : detect()) {
    if (isa == found.name) return found;
  }
  throw std::invalid_argument("this CPU can't run the kernels for " + isa);
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : detect()) names.emplace_back(isa.name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) { return *find(isa).kernels; }

const IntegerKernels& integer_kernels_for(const std::string& isa) { return *find(isa).integer; }

const ModelKernels& kernels_for(const std::string& isa, DType dtype) {
  if (dtype == DType::kFloat16) throw std::invalid_argument("no kernels compute in float16");
  return dtype == DType::kBfloat16 ? kernels_for(isa).bfloat16 : kernels_for(isa).float32;
}

}  // namespace splitserve
