// A layer of latent attention or of the gated delta rule, as `Program` is given it.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace splitserve {

// One layer's pages in a pool of `[blocks][layers][heads][page_bytes]`.
struct LayerPages {
  std::span<std::byte> pool;
  int layers;
  int layer;  // within a block
  int cache_group;
  int heads;
  size_t page_bytes;

  size_t block_bytes() const { return page_bytes * heads * layers; }
  std::byte* first() const { return pool.data() + page_bytes * heads * layer; }
  bool fits(int blocks) const {
    return layer >= 0 && layer < layers && pool.size() == block_bytes() * blocks;
  }
};

// Whether a page has room for `values` for each of its tokens, and for any scales.
inline bool holds_tokens(size_t page_bytes, KVFormat format, size_t exact_bytes, int block_size,
                         int values) {
  if (format == KVFormat::kExact) return page_bytes == exact_bytes * values * block_size;
  return page_bytes >= (values + sizeof(Word)) * block_size && page_bytes % sizeof(Word) == 0;
}

struct LatentLayer {
  LayerPages pages;
  KVFormat format;
  Matrix key_up, value_up;  // each head's outputs in turn, padded to whole panels
  int heads;
  int value_dim;
  float scale, rope_scale;
  std::vector<float> norm;  // of the latent vector
  float norm_epsilon;
};

struct DeltaRuleLayer {
  LayerPages pages;
  int key_dim;
  int conv_size;
  std::vector<float> taps;  // `[the queries', keys' and values' channels][conv_size]`
  std::vector<float> log_rates, decay_bias;  // for each value head
  std::vector<float> norm;                   // of one value head's result
  float norm_epsilon;
};

}  // namespace splitserve
