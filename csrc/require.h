// Checks that are made as an op is recorded.
#pragma once

#include <stdexcept>

#include "program.h"

namespace splitserve {

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

inline void require_shape(const Buffer& buffer, size_t width, bool per_logit_row) {
  require(size_t(buffer.width) == width && buffer.per_logit_row == per_logit_row,
          "an op's weights and activations differ in shape");
}

inline void require_columns(const Buffer& buffer, int first, int count) {
  require(first >= 0 && count >= 0 && first <= buffer.width - count,
          "an op's weights and activations differ in shape");
}

}  // namespace splitserve
