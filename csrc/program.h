// A forward pass: recorded once, an op at a time, and replayed for each step.
//
// Recording checks that the shapes agree, so that replaying needs no checks beyond `Step`'s.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "packing.h"
#include "step.h"

namespace splitserve {

// Room for an activation, with a row for each token of a step, or for each that gets logits.
struct Buffer {
  std::shared_ptr<Mapping> memory;
  int width;
  int capacity;  // rows
  bool per_logit_row;

  void* data() const { return memory->data(); }
  int rows(const Step& step) const {
    return per_logit_row ? step.logit_rows().size() : step.tokens();
  }
};

// The two layouts that `kernels.h` describes.
struct RowBuffer : Buffer {
  float* floats() const { return static_cast<float*>(data()); }
};
struct OperandBuffer : Buffer {};

// One layer's pages in the KV pool, and the query heads that read them.
struct AttentionLayer {
  std::span<std::byte> pool;
  int layers;
  int layer;  // within a block
  int cache_group;
  int heads;
  int kv_heads;
  int head_dim;
  int group_size;
  int group_offset;
  float scale;
  std::vector<float> query_norm, key_norm;  // both empty, or both of `head_dim` weights
  float norm_epsilon;
};

// With no weights it changes nothing.
struct Norm {
  std::vector<float> weight, bias;
  float epsilon;
  bool centre;
};

class Program {
 public:
  Program(const std::string& isa, DType dtype, const Limits& limits, ThreadPool& pool);

  // Its matrices last as long as the program.
  const FileView& map_weights(int fd, size_t size_bytes);
  RowBuffer rows(int width, bool per_logit_row);
  OperandBuffer operands(int width, bool per_logit_row);

  // Each of these records an op.
  void embed(const std::optional<Matrix>& tokens, int first_token,
             const std::optional<Matrix>& positions, const RowBuffer& output);
  void find_rotations(std::vector<float> frequencies, const RowBuffer& output);
  void normalise(const RowBuffer& input, const Norm& norm, const OperandBuffer& output);
  void normalise_in_place(const RowBuffer& rows, const Norm& norm);
  void reorder(const OperandBuffer& input, const std::vector<int>& sources,
               const OperandBuffer& output);
  // Writes as many columns as the weights have, from `first_column` on.
  void project(const OperandBuffer& input, const Matrix& weights, bool add, const RowBuffer& output,
               int first_column);
  // With `gates`, those are activated and multiply the matmul's result.
  void activate(const OperandBuffer& input, const Matrix& weights, Finish activation,
                const std::optional<RowBuffer>& gates, const OperandBuffer& output);
  // Stores every token's KV. An output that is `per_logit_row` takes only those rows' queries.
  void attend(const RowBuffer& projected, const std::optional<RowBuffer>& rotations,
              const AttentionLayer& layer, const OperandBuffer& output);
  void select_logit_rows(const RowBuffer& input, const RowBuffer& output);
  // Calls `callback` with the number of rows that `buffer` holds, on the thread that runs the step.
  void call(const RowBuffer& buffer, std::function<void(int)> callback);
  // While this is set, recorded ops work on the rows of every data-parallel group.
  bool on_all_groups = false;

  const Limits& limits() const { return limits_; }
  // The counts are of every data-parallel group's rows together.
  void run(const Step& step, int all_tokens, int all_logit_rows);

 private:
  // An op is skipped when its output has no rows.
  struct Op {
    Buffer output;
    bool on_all_groups;
    std::function<void(const Step&, int rows)> run;
  };

  void record(const Buffer& output, std::function<void(const Step&, int rows)> run);
  Buffer allocate(int width, bool per_logit_row);
  void multiply(const Buffer& input, const Matmul& op, const Buffer& output);
  void normalise(const RowBuffer& input, const Norm& norm, const Buffer& output, bool to_rows);
  // A copy that lasts as long as the program, padded with zeros to whole strips of `width`.
  template <class T>
  const T* keep(const std::vector<T>& values, int width);

  const ModelKernels& kernels_;
  const DType dtype_;
  const Limits limits_;
  ThreadPool& pool_;
  std::deque<FileView> weights_;
  Arena constants_;
  Mapping attention_scratch_{kAttentionScratchBytes};
  Mapping zero_page_{2 * sizeof(float) * limits_.block_size * kMaxHeadDim};
  std::vector<std::shared_ptr<Mapping>> buffers_;  // all that ops may point into
  std::vector<Op> ops_;
};

}  // namespace splitserve
