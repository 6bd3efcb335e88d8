// Recording attention over paged keys and values.
#include "program.h"
#include "require.h"

namespace splitserve {

void Program::attend(const RowBuffer& projected, const std::optional<RowBuffer>& rotations,
                     const AttentionLayer& layer, const OperandBuffer& output) {
  const int head_dim = layer.head_dim, block_size = limits_.block_size;
  require(head_dim % 2 == 0 && head_dim <= kMaxHeadDim && block_size % 2 == 0 &&
              block_size * head_dim >= kFewestPageKeys,
          "the kernels don't support this head size and block size");
  require(ceil_div(layer.group_offset + layer.heads, layer.group_size) == layer.kv_heads,
          "the query heads don't match the KV heads");
  const int queries = layer.heads * head_dim, keys = layer.kv_heads * head_dim;
  const int first_gate = queries + (layer.has_keys ? 1 + layer.has_values : 0) * keys;
  // Only a layer that stores nothing can do with the logit rows alone.
  const bool is_selected = projected.per_logit_row && output.per_logit_row && !layer.has_keys;
  require_shape(projected, first_gate + layer.has_gates * queries, is_selected);
  require_shape(output, queries, output.per_logit_row);
  if (rotations) require_shape(*rotations, head_dim, is_selected);
  const int group = layer.cache_group, groups = layer.cache_groups;
  require(group >= 0 && groups > 0 && group <= std::ssize(limits_.windows) - groups &&
              layer.kv_heads % groups == 0,
          "there is no such cache group");
  for (const int window : std::span(limits_.windows).subspan(group, groups)) {
    require(window > 0 && window == limits_.windows[group], "a layer needs one window");
  }
  const auto head_norm = [&](const std::vector<float>& weight) {
    require(weight.empty() || std::ssize(weight) == head_dim, "a head's norm differs in size");
    return weight.empty() ? nullptr : keep(weight, head_dim);
  };
  require(layer.sinks.empty() || layer.sinks.size() == size_t(layer.heads),
          "each head needs one sink");

  const size_t value_bytes = dtype_ == DType::kBfloat16 ? sizeof(Bf16) : sizeof(float);
  const size_t layer_bytes = layer.page_bytes * layer.kv_heads / groups;
  const size_t block_bytes = layer_bytes * layer.layers;
  require(layer.layer >= 0 && layer.layer < layer.layers &&
              holds_tokens(layer.page_bytes, layer.format, value_bytes, block_size, 2 * head_dim) &&
              layer.pool.size() == block_bytes * limits_.blocks,
          "the KV pool's shape doesn't match the model's");

  Attend op{
      .projected = projected.floats(),
      .width = projected.width,
      .first_key = queries,
      .first_value = queries + layer.has_values * keys,
      .first_gate = layer.has_gates ? first_gate : 0,
      .rotations = rotations ? rotations->floats() : nullptr,
      .output = output.data(),
      .scratch = attention_scratch_.data(),
      .pages = layer.pool.data() + layer.layer * layer_bytes,
      .zero_page = zero_page_.data(),
      .format = layer.format,
      .page_bytes = layer.page_bytes,
      .block_bytes = block_bytes,
      .block_size = block_size,
      .heads = layer.heads,
      .kv_heads = layer.kv_heads,
      .table_heads = layer.kv_heads / groups,
      .head_dim = head_dim,
      .group_size = layer.group_size,
      .group_offset = layer.group_offset,
      .scale = layer.scale,
      .window = limits_.windows[group],
      .query_norm = head_norm(layer.query_norm),
      .key_norm = head_norm(layer.key_norm),
      .value_norm = layer.value_norm,
      .norm_epsilon = layer.norm_epsilon,
      .sinks = layer.sinks.empty() ? nullptr : keep(layer.sinks, layer.heads),
  };
  const auto record_kernel = [&](const Buffer& buffer, auto kernel) {
    record(buffer, [=, this, is_some = buffer.per_logit_row](const Step& step, int) {
      std::vector<Batch> batches;
      for (int each = group; each < group + groups; ++each) {
        batches.push_back(is_some ? step.logit_batch(each) : step.batch(each));
      }
      kernel(pool_, op, batches.data());
    });
  };
  if (layer.has_keys) record_kernel(projected, kernels_.store_kv);
  if (output.per_logit_row && !is_selected) {
    const auto selected = [this](const RowBuffer& all) {
      const RowBuffer some = rows(all.width, true);
      select_logit_rows(all, some);
      return some.floats();
    };
    op.projected = selected(projected);
    if (rotations) op.rotations = selected(*rotations);
  }
  record_kernel(output, kernels_.attend);
}

}  // namespace splitserve
