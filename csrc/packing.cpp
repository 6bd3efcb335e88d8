#include "packing.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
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

// Whether each column of a line has its codes one after another.
bool lies_along_inputs(const Column* columns) {
  return std::all_of(columns, columns + kLineWords,
                     [](Column c) { return c.part && c.part->input_stride_bytes == 1; });
}

// The quick way for such columns: four codes at a time.
template <int Bits>
void pack_code_line_by_fours(const std::byte* const* columns, int first, Word* line) {
  uint32_t words[kLineWords] = {};
  for (int index = 0; index < 32 / Bits; index += 4) {
    uint32_t fours[kLineWords];
    for (int c = 0; c < kLineWords; ++c) std::memcpy(fours + c, columns[c] + first + index, 4);
    for (int c = 0; c < kLineWords; ++c) {
      for (int i = 0; i < 4; ++i) {
        words[c] |= (fours[c] >> 8 * i & 0xFF) << code_shift(Bits, index + i);
      }
    }
  }
  std::memcpy(line, words, sizeof words);
}

// Inputs past the end get code 0, since the operands there are zeros.
void pack_code_line(const Column* columns, int bits, int first, Word* line) {
  const Linear* part = columns[0].part;
  const bool side_by_side =
      part && part == columns[kLineWords - 1].part && part->output_stride_bytes == 1;
  uint32_t words[kLineWords] = {};
  for (int index = 0; part && index < std::min(32 / bits, part->inputs - first); ++index) {
    const auto source = [&](Column column) {
      return column.part->data + column.output * column.part->output_stride_bytes +
             (first + index) * column.part->input_stride_bytes;
    };
    uint8_t codes[kLineWords] = {};
    if (side_by_side) {
      std::memcpy(codes, source(columns[0]), kLineWords);
    } else {
      for (int c = 0; c < kLineWords && columns[c].part; ++c)
        codes[c] = uint8_t(*source(columns[c]));
    }
    const int shift = code_shift(bits, index);
    for (int c = 0; c < kLineWords; ++c) words[c] |= uint32_t{codes[c]} << shift;
  }
  std::memcpy(line, words, sizeof words);
}

// One plane of a band: `kLineWords` columns.
void pack_code_plane(const Column* columns, const Runs& runs, Word* line) {
  const bool by_fours = lies_along_inputs(columns);
  const std::byte* starts[kLineWords] = {};
  for (int c = 0; by_fours && c < kLineWords; ++c) {
    starts[c] = columns[c].part->data + columns[c].output * columns[c].part->output_stride_bytes;
  }
  const int per_word = 32 / runs.code_bits;
  int input = 0;
  for (size_t run = 0; run < runs.lengths.size(); ++run) {
    for (int c = 0; c < kLineWords; ++c) {
      const auto [part, output] = columns[c];
      if (part) line[c] = part->headers[run * part->outputs + output];
    }
    line += kLineWords;
    for (const int end = input + runs.lengths[run]; input < end; input += per_word) {
      if (!by_fours || input + per_word > columns[0].part->inputs) {
        pack_code_line(columns, runs.code_bits, input, line);
      } else if (runs.code_bits == 4) {
        pack_code_line_by_fours<4>(starts, input, line);
      } else {
        pack_code_line_by_fours<8>(starts, input, line);
      }
      line += kLineWords;
    }
  }
}

// A matrix as the file describes it, with extents in place of its pointers.
struct StoredMatrix {
  Matrix matrix;
  Extent words, bias, run_lengths, order;
};

size_t store(const StoredMatrix& stored, FileArena& arena) {
  const auto piece = arena.allocate<StoredMatrix>(1);
  *piece.data = stored;
  return piece.extent.offset_bytes;
}

Extent pack_ints(const std::vector<int>& values, FileArena& arena) {
  if (values.empty()) return {};
  const auto piece = arena.allocate<int>(values.size());
  std::ranges::copy(values, piece.data);
  return piece.extent;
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

// The matrix that the parts make, as yet with no weights.
Matrix outline(std::span<const Linear> parts, bool gated, bool quantized) {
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
    if (bool(part.headers) != quantized)
      throw std::invalid_argument("a matrix's parts differ in kind");
    matrix.outputs += part.outputs;
  }
  if (gated) matrix.outputs /= 2;
  matrix.panels = ceil_div(matrix.outputs, gated ? kStrip : kPanel);
  return matrix;
}

}  // namespace

size_t pack(std::span<const Linear> parts, bool gated, DType stored, FileArena& arena,
            ThreadPool& pool) {
  Matrix matrix = outline(parts, gated, false);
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
  return store({matrix, words.extent, pack_bias(columns, arena), {}, {}}, arena);
}

size_t pack(std::span<const Linear> parts, bool gated, const Runs& runs, FileArena& arena,
            ThreadPool& pool) {
  Matrix matrix = outline(parts, gated, true);
  const auto fits = [](int length) {
    return length > 0 && length <= kLongestRun && length % kStrip == 0;
  };
  if ((runs.code_bits != 4 && runs.code_bits != 8) || !std::ranges::all_of(runs.lengths, fits) ||
      std::accumulate(runs.lengths.begin(), runs.lengths.end(), int64_t{0}) != matrix.depth) {
    throw std::invalid_argument("the runs don't cover a quantised matrix's inputs");
  }
  if (!runs.order.empty() && runs.order.size() != size_t(matrix.inputs)) {
    throw std::invalid_argument("an order needs one entry for each of a matrix's inputs");
  }
  std::vector<Column> columns = arrange(parts, gated);
  columns.resize(round_up(columns.size(), kBand));
  const int bands = columns.size() / kBand;
  const size_t band_words = (runs.lengths.size() + matrix.depth * runs.code_bits / 32) * kLineWords;
  matrix.plane_words = bands * band_words;
  const Extent lengths = pack_ints(runs.lengths, arena), order = pack_ints(runs.order, arena);
  const auto words = arena.allocate<uint32_t>(kPlanes * matrix.plane_words);
  pool.for_each(bands, [&](int band) {
    for (int plane = 0; plane < kPlanes; ++plane) {
      pack_code_plane(&columns[band * kBand + plane * kLineWords], runs,
                      words.data + plane * matrix.plane_words + band * band_words);
    }
  });
  matrix.code_bits = runs.code_bits;
  matrix.runs = runs.lengths.size();
  return store({matrix, words.extent, pack_bias(columns, arena), lengths, order}, arena);
}

Matrix matrix_at(const FileView& file, size_t offset_bytes) {
  const StoredMatrix& stored = *file.at<StoredMatrix>({offset_bytes, sizeof(StoredMatrix)});
  Matrix matrix = stored.matrix;
  matrix.words = file.at<uint32_t>(stored.words);
  matrix.bias = file.at<float>(stored.bias);
  matrix.run_lengths = file.at<int>(stored.run_lengths);
  matrix.order = file.at<int>(stored.order);
  return matrix;
}

}  // namespace splitserve
