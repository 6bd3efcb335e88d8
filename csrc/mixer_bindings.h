#pragma once

#include <nanobind/nanobind.h>

namespace splitserve {

// Adds methods to `Program`, which must be bound already.
void bind_mixers(nanobind::module_&);

}  // namespace splitserve
