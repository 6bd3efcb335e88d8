// Recording a layer of the gated delta rule.
#include <algorithm>
#include <cmath>

#include "program.h"
#include "require.h"

namespace splitserve {
namespace {

std::vector<float> by_tap(const std::vector<float>& by_channel, size_t taps) {
  const size_t channels = by_channel.size() / taps;
  std::vector<float> result(by_channel.size());
  for (size_t i = 0; i < result.size(); ++i) result[i % taps * channels + i / taps] = by_channel[i];
  return result;
}

}  // namespace

void Program::apply_delta_rule(const RowBuffer& projected, const DeltaRuleLayer& layer,
                               const OperandBuffer& output) {
  const int heads = layer.pages.heads, all_value_heads = layer.log_rates.size();
  const int key_dim = layer.key_dim, value_dim = layer.norm.size(), conv_size = layer.conv_size;
  require(heads > 0 && all_value_heads > 0 && all_value_heads % heads == 0 && key_dim > 0 &&
              key_dim <= kMaxStateDim && value_dim > 0 && value_dim <= kMaxStateDim &&
              conv_size > 0 && conv_size <= kMaxConvSize,
          "the kernels don't support these sizes of the delta rule");
  const int values = all_value_heads * value_dim, channels = 2 * heads * key_dim + values;
  require(std::ssize(layer.taps) == channels * conv_size &&
              std::ssize(layer.decay_bias) == all_value_heads,
          "the delta rule's weights don't match its sizes");
  require_shape(projected, channels + values + 2 * all_value_heads, false);
  require_shape(output, values, false);
  const int group = layer.pages.cache_group;
  const int page_floats = layer.pages.page_bytes / sizeof(float) / value_dim * value_dim;
  const int state_floats = (values * key_dim + (conv_size - 1) * channels) / heads;
  require(layer.pages.fits(limits_.blocks) && layer.pages.page_bytes % sizeof(float) == 0 &&
              int64_t{limits_.blocks_of_state(group)} * page_floats >= state_floats,
          "the KV pool's shape doesn't match the model's");

  std::vector<float> rates = layer.log_rates;
  for (float& rate : rates) rate = std::exp(rate);
  DeltaRule op{
      .projected = projected.floats(),
      .scratch = nullptr,
      .output = output.data(),
      .pages = layer.pages.first(),
      .page_bytes = layer.pages.page_bytes,
      .block_bytes = layer.pages.block_bytes(),
      .page_floats = page_floats,
      .heads = heads,
      .value_heads = all_value_heads / heads,
      .key_dim = key_dim,
      .value_dim = value_dim,
      .conv_size = conv_size,
      .taps = keep(by_tap(layer.taps, conv_size), channels * conv_size),
      .rates = keep(rates, all_value_heads),
      .decay_bias = keep(layer.decay_bias, all_value_heads),
      .norm = keep(layer.norm, value_dim),
      .norm_epsilon = layer.norm_epsilon,
  };
  op.scratch = scratch("convolved", heads * delta_scratch_width(op)).data;
  record(output, [=, this](const Step& step, int) {
    const std::vector<StateChunk>& chunks = step.state_chunks(group);
    kernels_.mixers.delta_rule(pool_, op, chunks.data(), chunks.size());
  });
}

}  // namespace splitserve
