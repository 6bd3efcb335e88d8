// Quantised weights, from a checkpoint's bit fields to the bands of `kernels/formats.h`.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>
#include <utility>

#include "packing.h"
#include "require.h"

namespace splitserve {
namespace {

using Sixteen [[gnu::vector_size(16)]] = uint32_t;  // codes, a byte each

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void merge(uint8_t* to, T bits) {
  bits |= load<T>(to);
  std::memcpy(to, &bits, sizeof bits);
}

// Each byte's values of `Width` bits, in a byte each.
template <int Width>
constexpr auto kSpread = [] {
  std::array<uint64_t, 256> table{};
  for (uint64_t byte = 0; byte < 256; ++byte) {
    for (int i = 0; i < 8 / Width; ++i) table[byte] |= (byte >> i * Width) % (1 << Width) << 8 * i;
  }
  return table;
}();

// Merges one field of `blocks` blocks into `codes`, from `to_bit` up.
template <int Width>
void read_field(const uint8_t* from, const Encoding& encoding, BitField field, int blocks,
                int to_bit, uint8_t* codes) {
  constexpr int kEach = 8 / Width, kMask = (1 << Width) - 1;
  using Spread = std::conditional_t<
      Width == 1, uint64_t,
      std::conditional_t<Width == 2, uint32_t, std::conditional_t<Width == 4, uint16_t, uint8_t>>>;
  int size = encoding.block_size / kEach;
  const int run = field.run, block_bytes = encoding.block_bytes;
  if (size == block_bytes) size *= std::exchange(blocks, 1);  // nothing lies between the blocks
  for (from += field.start; blocks > 0; --blocks, from += block_bytes, codes += size * kEach) {
    if (run == 1 && Width == 8) {
      for (int i = 0; i < size; ++i) codes[i] |= from[i];
    } else if (run == 1) {
      for (int i = 0; i < size; ++i)
        merge(codes + i * kEach, Spread(kSpread<Width>[from[i]] << to_bit));
    } else {
      for (int first = 0; first < size; first += run) {
        for (int i = 0; i < run; i += sizeof(Sixteen)) {
          const auto bytes = load<Sixteen>(from + first + i);
          for (int part = 0; part < kEach; ++part) {
            merge(codes + first * kEach + part * run + i,
                  (bytes >> part * Width & kMask * 0x01010101u) << to_bit);
          }
        }
      }
    }
  }
}

// The codes of a band's columns, one column at a time and a byte each.
class BandReader {
 public:
  BandReader(const Encoding& encoding, int inputs, const Column* columns)
      : encoding_(encoding),
        skipped_(encoding.first_input % encoding.block_size),
        blocks_(ceil_div(skipped_ + inputs, encoding.block_size)),
        codes_(blocks_ * encoding.block_size + kCodeBlock) {
    const int first_byte = encoding.first_input / encoding.block_size * encoding.block_bytes;
    ptrdiff_t strides[kBand] = {};
    for (int c = 0; c < kBand; ++c) {
      const auto [part, output] = columns[c];
      if (!part) continue;
      strides[c] = part->input_stride_bytes;
      rows_[c] = reinterpret_cast<const uint8_t*>(part->data) + output * part->output_stride_bytes +
                 first_byte * strides[c];
    }
    const auto is_strided = [](Column c) { return c.part && c.part->input_stride_bytes != 1; };
    if (std::any_of(columns, columns + kBand, is_strided)) copy_rows(strides);
  }

  // Whole blocks of `kCodeBlock` may be read from the result.
  const uint8_t* read(int column) {
    const uint8_t* from = rows_[column];
    std::ranges::fill(codes_, 0);
    int to_bit = 0;
    for (const BitField field : encoding_.fields) {
      constexpr std::array kReaders{read_field<1>, read_field<2>, read_field<4>, read_field<8>};
      kReaders[__builtin_ctz(field.width)](from, encoding_, field, blocks_, to_bit, codes_.data());
      to_bit += field.width;
    }
    if (encoding_.is_signed) {
      for (uint8_t& code : codes_) code ^= 0x80;
    }
    return codes_.data() + skipped_;
  }

 private:
  // AWQ's codes are transposed, so the columns take turns, to share the cache lines that they read.
  void copy_rows(const ptrdiff_t* strides) {
    constexpr int kTurnBytes = 8;
    const int size = blocks_ * encoding_.block_bytes, padded = size + kLineBytes;
    copy_.resize(size_t(kBand) * padded);
    for (int first = 0; first < size; first += kTurnBytes) {
      const int count = std::min(kTurnBytes, size - first);
      for (int c = 0; c < kBand; ++c) {
        if (!rows_[c]) continue;
        const ptrdiff_t stride = strides[c];
        const uint8_t* from = rows_[c] + first * stride;
        uint8_t* to = &copy_[c * padded + first];
        for (int i = 0; i < count; ++i) to[i] = from[i * stride];
      }
    }
    for (int c = 0; c < kBand; ++c) rows_[c] = &copy_[c * padded];
  }

  const Encoding& encoding_;
  const int skipped_, blocks_;
  const uint8_t* rows_[kBand] = {};  // each column's first block
  std::vector<uint8_t> codes_, copy_;
};

template <int Width>
void write_field(const uint8_t* codes, int from_bit, Word* words) {
  uint32_t merged[Width] = {};
  for (int step = 0; step < kCodeBlock / kStepInputs; ++step) {
    const uint32_t bits = load<uint32_t>(codes + step * kStepInputs) >> from_bit;
    merged[step % Width] |= (bits & ((1u << Width) - 1) * 0x01010101) << step / Width * Width;
  }
  for (int line = 0; line < Width; ++line) words[line * kLineWords] = merged[line];
}

template <int Bits>
void write_codes(const uint8_t* codes, int blocks, Word* words) {
  constexpr int kLow = low_field_bits(Bits);
  for (; blocks > 0; --blocks, codes += kCodeBlock, words += Bits * kLineWords) {
    write_field<kLow>(codes, 0, words);
    if constexpr (Bits > kLow) write_field<Bits - kLow>(codes, kLow, words + kLow * kLineWords);
  }
}

// From a word for each column to a byte for each. Returns whether any code is FP8's NaN.
bool transpose_fp8(Word* lines, size_t count) {
  uint8_t is_nan = 0;
  for (; count > 0; --count, lines += kLineWords) {
    uint8_t from[kLineBytes], to[kStepInputs][kLineWords];
    std::memcpy(from, lines, kLineBytes);
    for (int c = 0; c < kLineWords; ++c) {
      for (int k = 0; k < kStepInputs; ++k) to[k][c] = from[c * kStepInputs + k];
    }
    for (const uint8_t code : from) is_nan |= (code & 0x7F) == 0x7F;
    std::memcpy(lines, to, kLineBytes);
  }
  return is_nan;
}

template <class Bits>
void write_factors(const Column* columns, int which, int spans, std::byte* band) {
  for (int c = 0; c < kBand; ++c) {
    if (!columns[c].part) continue;
    const FactorView view = columns[c].part->factors[which];
    const std::byte* from = view.data + columns[c].output * view.output_stride_bytes;
    for (int span = 0; span < spans; ++span, from += view.span_stride_bytes) {
      std::memcpy(band + (span * kBand + c) * sizeof(Bits), from, sizeof(Bits));
    }
  }
}

void check(const Encoding& encoding, const Matrix& matrix, const std::vector<int>& order) {
  int bits = 0;
  for (const auto [start, width, run] : encoding.fields) {
    const int size = encoding.block_size * width / 8;
    require((width == 1 || width == 2 || width == 4 || width == 8) && size > 0 &&
                encoding.block_size * width % 8 == 0 && start >= 0 &&
                start + size <= encoding.block_bytes &&
                (run == 1 || (run > 0 && run % sizeof(Sixteen) == 0 && size % run == 0)),
            "a field of codes doesn't fit its block");
    bits += width;
  }
  require(bits > 0 && bits <= 8 && encoding.codes != Codes::kNone, "a code has 1 to 8 bits");
  require(order.empty() || (std::ssize(order) == matrix.inputs && matrix.inputs % kStrip == 0),
          "an order needs one entry for each of a matrix's inputs");
  require(matrix.run >= kStrip, "a scale must cover whole strips of inputs");
  require(matrix.scales.fine.spans > 0, "quantised weights need scales");
}

}  // namespace

size_t pack(std::span<const Linear> parts, bool gated, const Encoding& encoding,
            const std::array<Factor, kFactors>& factors, const std::vector<int>& order,
            FileArena& arena, ThreadPool& pool) {
  StoredMatrix stored{outline(parts, gated)};
  Matrix& matrix = stored.matrix;
  matrix.codes = encoding.codes;
  matrix.zero = encoding.zero;
  for (int i = 0; i < kLineBytes; ++i) matrix.table[i] = encoding.table[i % 16];
  matrix.run = kLongestRun;
  for (int i = 0; i < kFactors; ++i) {
    const Factor& factor = factor_of(matrix, i) = factors[i];
    if (factor.spans > 1) matrix.run = std::gcd(matrix.run, factor.first_span);
    if (factor.spans > 2) matrix.run = std::gcd(matrix.run, factor.span);
  }
  check(encoding, matrix, order);

  std::vector<Column> columns = arrange(parts, gated);
  columns.resize(round_up(columns.size(), kBand));
  const size_t bands = columns.size() / kBand;
  const int bits = code_bits(matrix.codes), blocks = ceil_div(matrix.depth, kCodeBlock);
  const size_t band_words = size_t(blocks) * bits * kLineWords;
  matrix.plane_words = bands * band_words;
  const auto words = arena.allocate<uint32_t>(kPlanes * matrix.plane_words);
  const auto band_bytes = [&](int i) {
    return factors[i].spans * kBand * size_of(factors[i].type);
  };
  std::byte* values[kFactors] = {};
  for (int i = 0; i < kFactors; ++i) {
    if (factors[i].spans == 0) continue;
    const auto piece = arena.allocate<std::byte>(bands * band_bytes(i));
    values[i] = piece.data;
    stored.factors[i] = piece.extent;
  }

  std::atomic<bool> has_nan = false;
  pool.for_each(bands, [&](size_t band) {
    constexpr std::array kWriters{write_codes<2>, write_codes<3>, write_codes<4>,
                                  write_codes<5>, write_codes<6>, write_codes<8>};
    const Column* first = &columns[band * kBand];
    BandReader reader(encoding, matrix.inputs, first);
    for (int plane = 0; plane < kPlanes; ++plane) {
      Word* lines = words.data + plane * matrix.plane_words + band * band_words;
      for (int c = 0; c < kLineWords; ++c) {
        const int column = plane * kLineWords + c;
        if (first[column].part)
          kWriters[std::min(bits, 7) - 2](reader.read(column), blocks, lines + c);
      }
      if (matrix.codes == Codes::kFp8 && transpose_fp8(lines, blocks * bits)) has_nan = true;
    }
    for (int i = 0; i < kFactors; ++i) {
      constexpr std::array kBySize{write_factors<uint8_t>, write_factors<uint16_t>,
                                   write_factors<uint32_t>};
      if (!values[i]) continue;
      kBySize[size_of(factors[i].type) / 2](first, i, factors[i].spans,
                                            values[i] + band * band_bytes(i));
    }
  });
  require(!has_nan, "its FP8 weights include a NaN");
  stored.words = words.extent;
  if (!order.empty()) {
    const auto piece = arena.allocate<int>(order.size());
    std::ranges::copy(order, piece.data);
    stored.order = piece.extent;
  }
  return store(stored, columns, arena);
}

}  // namespace splitserve
