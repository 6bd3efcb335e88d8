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

// The source of one packed column. Padding has no part.
struct Column {
  const Linear* part = nullptr;
  int output = 0;
};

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

const float* pack_bias(const std::vector<Column>& columns, Arena& arena) {
  float* bias = arena.allocate<float>(columns.size());
  std::ranges::transform(columns, bias, [](Column column) {
    return column.part && column.part->bias ? column.part->bias[column.output] : 0.f;
  });
  return bias;
}

}  // namespace

Matrix pack(std::span<const Linear> parts, bool gated, DType stored, Arena& arena,
            ThreadPool& pool) {
  if (parts.empty() || (gated && (parts.size() != 2 || parts[0].outputs != parts[1].outputs))) {
    throw std::invalid_argument("a matrix needs a part, and a gate needs a partner of its size");
  }
  const int inputs = parts[0].inputs, depth = round_up(inputs, kStrip);
  int outputs = 0;
  bool biased = false;
  for (const Linear& part : parts) {
    if (part.inputs != inputs) throw std::invalid_argument("a matrix's parts differ in inputs");
    if (inputs == 0 || part.outputs == 0) throw std::invalid_argument("a matrix is empty");
    outputs += part.outputs;
    biased |= part.bias != nullptr;
  }

  const std::vector<Column> columns = arrange(parts, gated);
  const int panels = columns.size() / kPanel;
  const bool narrow = stored == DType::kBfloat16;
  const size_t panel_words = size_t(depth) * kPanel / kPlanes / (narrow ? kPerWord<Bf16> : 1);
  const size_t plane_words = panels * panel_words;
  Word* words = arena.allocate<uint32_t>(kPlanes * plane_words);
  pool.for_each(panels, [&](int panel) {
    const auto pack_one = narrow ? pack_panel<Bf16> : pack_panel<float>;
    pack_one(&columns[panel * kPanel], inputs, words + panel * panel_words, plane_words);
  });
  return {
      .words = words,
      .plane_words = plane_words,
      .bias = biased ? pack_bias(columns, arena) : nullptr,
      .outputs = gated ? outputs / 2 : outputs,
      .inputs = inputs,
      .panels = panels,
      .depth = depth,
      .gated = gated,
  };
}

}  // namespace splitserve
