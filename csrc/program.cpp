#include "program.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace splitserve {
namespace {

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

void require_shape(const Buffer& buffer, size_t width, bool per_draw) {
  require(size_t(buffer.width) == width && buffer.per_draw == per_draw,
          "an op's weights and activations differ in shape");
}

}  // namespace

Program::Program(const std::string& isa, DType dtype, const Limits& limits, ThreadPool& pool)
    : kernels_(kernels_for(isa, dtype)), dtype_(dtype), limits_(limits), pool_(pool) {}

Matrix Program::pack(std::span<const Linear> parts, bool gated) {
  return splitserve::pack(parts, gated, dtype_, weights_, pool_);
}

void Program::record(const Buffer& output, std::function<void(const Step&, int rows)> run) {
  ops_.push_back({output, std::move(run)});
}

Buffer Program::allocate(int width, bool per_draw) {
  const int capacity = per_draw ? limits_.step_chunks : limits_.step_tokens;
  const size_t size_bytes = size_t(capacity) * round_up(width, kStrip) * sizeof(float);
  return {buffers_.emplace_back(std::make_shared<Mapping>(size_bytes)), width, capacity, per_draw};
}

RowBuffer Program::rows(int width, bool per_draw) { return {allocate(width, per_draw)}; }

OperandBuffer Program::operands(int width, bool per_draw) { return {allocate(width, per_draw)}; }

void Program::embed(const Matrix& tokens, int first_token, const std::optional<Matrix>& positions,
                    const RowBuffer& output) {
  require_shape(output, tokens.inputs, false);
  if (positions) {
    require_shape(output, positions->inputs, false);
    require(positions->outputs >= limits_.positions, "the table of positions is too short");
  }
  const Embed op{tokens, first_token, positions.value_or(Matrix{}), output.floats()};
  record(output, [=, this](const Step& step, int) { kernels_.embed(pool_, op, step.batch()); });
}

void Program::find_rotations(std::vector<float> frequencies, const RowBuffer& output) {
  require_shape(output, 2 * frequencies.size(), false);
  const auto run = [=, this](const Step& step, int rows) {
    const int* positions = step.batch().positions;
    pool_.for_each(rows, [&](int row) {
      float* cos = output.floats() + size_t(row) * output.width;
      float* sin = cos + frequencies.size();
      for (const float frequency : frequencies) {
        const float angle = positions[row] * frequency;  // in float32, as models are trained
        *cos++ = std::cos(angle);
        *sin++ = std::sin(angle);
      }
    });
  };
  record(output, run);
}

void Program::normalise(const RowBuffer& input, std::vector<float> weight, std::vector<float> bias,
                        float epsilon, bool centre, const OperandBuffer& output) {
  require_shape(input, weight.size(), output.per_draw);
  require_shape(output, weight.size(), input.per_draw);
  require(bias.empty() || bias.size() == weight.size(), "a norm's weight and bias differ in size");
  const auto padded = [&](const std::vector<float>& values) {
    float* copy = weights_.allocate<float>(round_up(input.width, kStrip));
    std::ranges::copy(values, copy);
    return copy;
  };
  const Normalise op{input.floats(), output.data(), padded(weight), padded(bias),
                     input.width,    epsilon,       centre};
  record(output, [=, this](const Step&, int rows) { kernels_.normalise(pool_, op, rows); });
}

void Program::multiply(const Buffer& input, const Matrix& weights, Finish finish,
                       const Buffer& output) {
  require_shape(input, weights.inputs, output.per_draw);
  require_shape(output, weights.outputs, input.per_draw);
  const Matmul op{input.data(), weights, finish, output.data()};
  record(output, [=, this](const Step&, int rows) { kernels_.matmul(pool_, op, rows); });
}

void Program::project(const OperandBuffer& input, const Matrix& weights, bool add,
                      const RowBuffer& output) {
  require(!weights.gated, "gated weights need an activation");
  multiply(input, weights, add ? Finish::kAdd : Finish::kStore, output);
}

void Program::activate(const OperandBuffer& input, const Matrix& weights, Finish activation,
                       const OperandBuffer& output) {
  multiply(input, weights, activation, output);
}

void Program::attend(const RowBuffer& projected, const std::optional<RowBuffer>& rotations,
                     const AttentionLayer& layer, const OperandBuffer& output) {
  const int head_dim = layer.head_dim, block_size = limits_.block_size;
  require(head_dim % 2 == 0 && head_dim <= kMaxHeadDim && block_size % 2 == 0 &&
              block_size * head_dim >= kFewestCellKeys,
          "the kernels don't support this head size and block size");
  require(ceil_div(layer.group_offset + layer.heads, layer.group_size) == layer.kv_heads,
          "the query heads don't match the KV heads");
  require_shape(projected, (layer.heads + 2 * layer.kv_heads) * head_dim, false);
  require_shape(output, layer.heads * head_dim, false);
  if (rotations) require_shape(*rotations, head_dim, false);

  const size_t value_bytes = dtype_ == DType::kBfloat16 ? sizeof(Bf16) : sizeof(float);
  const size_t layer_bytes = value_bytes * 2 * block_size * head_dim * layer.kv_heads;
  const size_t block_bytes = layer_bytes * layer.layers;
  require(layer.layer >= 0 && layer.layer < layer.layers &&
              layer.pool.size() == block_bytes * limits_.blocks,
          "the KV pool's shape doesn't match the model's");

  const Attend op{
      .projected = projected.floats(),
      .rotations = rotations ? rotations->floats() : nullptr,
      .output = output.data(),
      .scratch = attention_scratch_.data(),
      .cells = layer.pool.data() + layer.layer * layer_bytes,
      .block_bytes = block_bytes,
      .block_size = block_size,
      .heads = layer.heads,
      .kv_heads = layer.kv_heads,
      .head_dim = head_dim,
      .group_size = layer.group_size,
      .group_offset = layer.group_offset,
      .scale = layer.scale,
  };
  const auto run = [=, this](const Step& step, int) {
    kernels_.store_kv(pool_, op, step.batch());
    kernels_.attend(pool_, op, step.batch());
  };
  record(output, run);
}

void Program::select_drawn(const RowBuffer& input, const RowBuffer& output) {
  require_shape(input, output.width, false);
  require_shape(output, input.width, true);
  const auto run = [=](const Step& step, int) {
    float* to = output.floats();
    for (const size_t row : step.drawn_rows()) {
      to = std::copy_n(input.floats() + row * input.width, input.width, to);
    }
  };
  record(output, run);
}

void Program::call(const RowBuffer& buffer, std::function<void(int)> callback) {
  record(buffer, [callback](const Step&, int rows) { callback(rows); });
}

void Program::run(const Step& step) {
  for (const Op& op : ops_) {
    if (const int rows = op.output.rows(step)) op.run(step, rows);
  }
}

}  // namespace splitserve
