// Compiled once for each instruction set. The table is the only name that leaves the object file.
#include "kernels.h"

#include "attention.h"
#include "grouped.h"
#include "logits.h"
#include "matmul.h"
#include "probes.h"
#include "quantized.h"
#include "rows.h"

namespace splitserve {
namespace {

template <class Stored>
constexpr ModelKernels kModelKernels{
    embed<Stored>,
    normalise<Stored>,
    matmul<Stored>,
    reorder<Operand<Stored>>,
    quantized_matmul<Operand<Stored>>,
    gather<Operand<Stored>>,
    grouped_matmul<Stored>,
    store_kv<Stored>,
    attend<Stored>,
    soft_cap,
    saturate<Stored>,
};

}  // namespace

constinit const Kernels SPLITSERVE_KERNELS{
    kModelKernels<Bf16>, kModelKernels<float>, block_maxima, mass_above,
    count_above,         noise_bits,           read,
};

}  // namespace splitserve
