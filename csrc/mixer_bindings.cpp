// The Python face of latent attention and the delta rule. `_native.pyi` describes it.
#include "mixer_bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace splitserve {
namespace {

using Pool = nb::ndarray<uint8_t, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using Values = std::vector<float>;

LayerPages pages_of(const Pool& kv, int layer, int cache_group) {
  const std::span pool(reinterpret_cast<std::byte*>(kv.data()), kv.size());
  return {pool, int(kv.shape(1)), layer, cache_group, int(kv.shape(2)), kv.shape(3)};
}

void attend_latent(Program& program, const RowBuffer& compressed, const RowBuffer& queries,
                   const RowBuffer& rotations, const OperandBuffer& output, Pool kv, int layer,
                   int cache_group, KVFormat format, const Matrix& key_up, const Matrix& value_up,
                   int heads, int value_dim, float scale, float rope_scale, const Values& norm,
                   float norm_epsilon) {
  program.attend_latent(compressed, queries, rotations,
                        {pages_of(kv, layer, cache_group), format, key_up, value_up, heads,
                         value_dim, scale, rope_scale, norm, norm_epsilon},
                        output);
}

void apply_delta_rule(Program& program, const RowBuffer& projected, const OperandBuffer& output,
                      Pool kv, int layer, int cache_group, int key_dim, int conv_size,
                      const Values& taps, const Values& log_rates, const Values& decay_bias,
                      const Values& norm, float norm_epsilon) {
  program.apply_delta_rule(projected,
                           {pages_of(kv, layer, cache_group), key_dim, conv_size, taps, log_rates,
                            decay_bias, norm, norm_epsilon},
                           output);
}

}  // namespace

void bind_mixers(nb::module_& m) {
  m.attr("PANEL") = kPanel;
  nb::borrow<nb::class_<Program>>(nb::type<Program>())
      .def("attend_latent", attend_latent, "compressed"_a, "queries"_a, "rotations"_a, "output"_a,
           "kv"_a.noconvert(), "layer"_a, "cache_group"_a, "format"_a, "key_up"_a, "value_up"_a,
           "heads"_a, "value_dim"_a, "scale"_a, "rope_scale"_a, "norm"_a, "norm_epsilon"_a,
           nb::keep_alive<1, 6>())
      .def("apply_delta_rule", apply_delta_rule, "projected"_a, "output"_a, "kv"_a.noconvert(),
           "layer"_a, "cache_group"_a, "key_dim"_a, "conv_size"_a, "taps"_a, "log_rates"_a,
           "decay_bias"_a, "norm"_a, "norm_epsilon"_a, nb::keep_alive<1, 4>());
}

}  // namespace splitserve
