#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "kernels/formats.h"

namespace splitserve {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kSlabBytes = size_t{256} << 20;

}  // namespace

Mapping::Mapping(size_t size_bytes)
    : mapped_bytes_(size_bytes + kHugePageBytes),
      mapped_(mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (mapped_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<std::byte*>(round_up(uintptr_t(mapped_), kHugePageBytes));
  // Only whole huge pages, so that a small buffer stays small. A refusal costs a little speed.
  madvise(data_, size_bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
}

Mapping::~Mapping() { munmap(mapped_, mapped_bytes_); }

std::byte* Arena::allocate_bytes(size_t size_bytes) {
  size_bytes = round_up(size_bytes, kLineBytes);
  if (size_bytes > free_bytes_) {
    const size_t slab_bytes = std::max(size_bytes, kSlabBytes);
    next_ = slabs_.emplace_back(slab_bytes).data();
    free_bytes_ = slab_bytes;
  }
  std::byte* piece = next_;
  next_ += size_bytes;
  free_bytes_ -= size_bytes;
  return piece;
}

}  // namespace splitserve
