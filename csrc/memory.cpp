#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "kernels/formats.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace splitserve {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kSlabBytes = size_t{256} << 20;

// AddressSanitizer knows nothing of what `mmap` gives, so it is told where each piece ends.
#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kGuardBytes = size_t{16} << 10;
void forbid(std::byte* from, size_t bytes) { __asan_poison_memory_region(from, bytes); }
void allow(std::byte* from, size_t bytes) { __asan_unpoison_memory_region(from, bytes); }
#else
constexpr size_t kGuardBytes = 0;
void forbid(std::byte*, size_t) {}
void allow(std::byte*, size_t) {}
#endif

}  // namespace

Mapping::Mapping(size_t size_bytes)
    : mapped_bytes_(size_bytes + kHugePageBytes + 2 * kGuardBytes),
      mapped_(mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (mapped_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<std::byte*>(round_up(uintptr_t(mapped_) + kGuardBytes, kHugePageBytes));
  // Only whole huge pages, so that a small buffer stays small. A refusal costs a little speed.
  madvise(data_, size_bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  forbid(data_ - kGuardBytes, kGuardBytes);
  forbid(data_ + size_bytes, kGuardBytes);
}

Mapping::~Mapping() {
  allow(static_cast<std::byte*>(mapped_), mapped_bytes_);
  munmap(mapped_, mapped_bytes_);
}

std::byte* Arena::allocate_bytes(size_t size_bytes) {
  const size_t taken_bytes = round_up(size_bytes, kLineBytes) + kGuardBytes;
  if (taken_bytes > free_bytes_) {
    const size_t slab_bytes = std::max(taken_bytes, kSlabBytes);
    next_ = slabs_.emplace_back(slab_bytes).data();
    free_bytes_ = slab_bytes;
  }
  std::byte* piece = next_;
  forbid(piece + size_bytes, taken_bytes - size_bytes);
  next_ += taken_bytes;
  free_bytes_ -= taken_bytes;
  return piece;
}

}  // namespace splitserve
