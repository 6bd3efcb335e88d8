#include "packing.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace splitserve {
namespace {

static_assert(std::endian::native == std::endian::little);

enum class Half : uint16_t {};

using splitserve::to_float;

float to_float(Half value) {
  const uint32_t sign = (uint32_t(value) & 0x8000) << 16, rest = (uint32_t(value) & 0x7FFF) << 13;
  const bool finite = rest < 0x7C00u << 13;
  // Scaling moves the exponent to its new bias, and normalises a denormal.
  const float size =
      finite ? std::bit_cast<float>(rest) * 0x1p112f : std::bit_cast<float>(rest | 0x7F800000);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(size) | sign);
}

template <class Source, class Stored>
void convert(const std::byte* from, ptrdiff_t stride_bytes, int count, Stored* to) {
  if (std::is_same_v<Source, Stored> && stride_bytes == sizeof(Source)) {
    std::memcpy(to, from, count * sizeof(Source));
    return;
  }
  for (int i = 0; i < count; ++i) {
    Source value;
    std::memcpy(&value, from + i * stride_bytes, sizeof value);
    to[i] = from_float<Stored>(to_float(value));
  }
}

template <class Stored>
void read_column(Column column, int first, int count, Stored* to) {
  const Linear& part = *column.part;
  const ptrdiff_t stride = part.input_stride_bytes;
  const std::byte* from = part.data + column.output * part.output_stride_bytes + first * stride;
  switch (part.dtype) {
    case DType::kBfloat16:
      return convert<Bf16>(from, stride, count, to);
    case DType::kFloat16:
      return convert<Half>(from, stride, count, to);
    case DType::kFloat32:
      return convert<float>(from, stride, count, to);
  }
}

// Transposes a slice at a time, small enough to stay in the first-level cache.
template <class Stored>
void pack_panel(const Column* columns, int inputs, Word* panel, size_t plane_words) {
  constexpr int kSlice = 128, kPer = kPerWord<Stored>;
  for (int first = 0; first < inputs; first += kSlice) {
    const int count = std::min(kSlice, inputs - first);
    Stored slice[kPanel][kSlice] = {};
    for (int c = 0; c < kPanel; ++c) {
      if (columns[c].part) read_column(columns[c], first, count, slice[c]);
    }
    for (int k = 0; k < count; k += kPer) {
      for (int c = 0; c < kPanel; c += kLineWords) {
        Word* line = panel + word_offset(plane_words, (first + k) / kPer, c);
        for (int i = 0; i < kLineWords; ++i) std::memcpy(line + i, &slice[c + i][k], sizeof(Word));
      }
    }
  }
}

Extent pack_bias(const std::vector<Column>& columns, FileArena& arena) {
  const auto biased = [](Column column) { return column.part && column.part->bias; };
  if (std::ranges::none_of(columns, biased)) return {};
  const auto bias = arena.allocate<float>(columns.size());
  std::ranges::transform(columns, bias.data, [&](Column column) {
    return biased(column) ? column.part->bias[column.output] : 0.f;
  });
  return bias.extent;
}

}  // namespace

std::vector<Column> arrange(std::span<const Linear> parts, bool gated) {
  std::vector<Column> columns;
  if (gated) {
    columns.resize(2 * round_up(parts[0].outputs, kStrip));
    for (int side = 0; side < 2; ++side) {
      for (int output = 0; output < parts[side].outputs; ++output) {
        columns[output / kStrip * kPanel + side * kStrip + output % kStrip] = {&parts[side],
                                                                               output};
      }
    }
  } else {
    for (const Linear& part : parts) {
      for (int output = 0; output < part.outputs; ++output) columns.push_back({&part, output});
    }
    columns.resize(round_up(columns.size(), kPanel));
  }
  return columns;
}

Matrix outline(std::span<const Linear> parts, bool gated) {
  if (parts.empty() || (gated && (parts.size() != 2 || parts[0].outputs != parts[1].outputs))) {
    throw std::invalid_argument("a matrix needs a part, and a gate needs a partner of its size");
  }
  Matrix matrix{};
  matrix.inputs = parts[0].inputs;
  matrix.depth = round_up(matrix.inputs, kStrip);
  matrix.gated = gated;
  for (const Linear& part : parts) {
    if (part.inputs != matrix.inputs)
      throw std::invalid_argument("a matrix's parts differ in inputs");
    if (part.inputs == 0 || part.outputs == 0) throw std::invalid_argument("a matrix is empty");
    matrix.outputs += part.outputs;
  }
  if (gated) matrix.outputs /= 2;
  matrix.panels = ceil_div(matrix.outputs, gated ? kStrip : kPanel);
  return matrix;
}

size_t store(StoredMatrix stored, const std::vector<Column>& columns, FileArena& arena) {
  stored.bias = pack_bias(columns, arena);
  const auto piece = arena.allocate<StoredMatrix>(1);
  *piece.data = stored;
  return piece.extent.offset_bytes;
}

size_t pack(std::span<const Linear> parts, bool gated, DType stored, FileArena& arena,
            ThreadPool& pool) {
  Matrix matrix = outline(parts, gated);
  const std::vector<Column> columns = arrange(parts, gated);
  const bool narrow = stored == DType::kBfloat16;
  const size_t panel_words =
      size_t(matrix.depth) * kPanel / kPlanes / (narrow ? kPerWord<Bf16> : 1);
  matrix.plane_words = matrix.panels * panel_words;
  const auto words = arena.allocate<uint32_t>(kPlanes * matrix.plane_words);
  pool.for_each(matrix.panels, [&](int panel) {
    const auto pack_one = narrow ? pack_panel<Bf16> : pack_panel<float>;
    pack_one(&columns[panel * kPanel], matrix.inputs, words.data + panel * panel_words,
             matrix.plane_words);
  });
  return store({matrix, words.extent}, columns, arena);
}

Matrix matrix_at(const FileView& file, size_t offset_bytes) {
  const StoredMatrix& stored = *file.at<StoredMatrix>({offset_bytes, sizeof(StoredMatrix)});
  Matrix matrix = stored.matrix;
  matrix.words = file.at<uint32_t>(stored.words);
  matrix.bias = file.at<float>(stored.bias);
  for (int i = 0; i < kFactors; ++i) {
    factor_of(matrix, i).values = file.at<std::byte>(stored.factors[i]);
  }
  matrix.order = file.at<int>(stored.order);
  return matrix;
}

}  // namespace splitserve
