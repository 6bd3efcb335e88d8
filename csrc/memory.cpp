#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <system_error>

#include "kernels/formats.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace splitserve {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kSlabBytes = size_t{256} << 20;
constexpr size_t kMostSpareFileBytes = size_t{16} << 20;
// Older C libraries lack the names. Linux has had them since 5.14 and 6.1.
constexpr int kMadvPopulateRead = 22;
constexpr int kMadvCollapse = 25;
constexpr int kCollapseTries = 4;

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

void check(bool succeeded, const char* doing) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), doing);
}

// Most systems deny huge pages to shared memory (`shmem_enabled` is `never`), but MADV_COLLAPSE
// ignores that setting. Each huge page needs one small page to start from. A refusal costs a little
// speed.
void back_with_huge_pages(int fd, size_t offset_bytes, std::byte* data, size_t size_bytes) {
  for (size_t at = 0; at < size_bytes; at += kHugePageBytes) {
    check(pwrite(fd, "", 1, offset_bytes + at) == 1, "allocating memory for the weights");
  }
  madvise(data, size_bytes, MADV_HUGEPAGE);
  for (int tries = 0; tries < kCollapseTries; ++tries) {
    if (madvise(data, size_bytes, kMadvCollapse) == 0 || errno != EAGAIN) break;
  }
}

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

Mapping::Mapping(int fd, size_t offset_bytes, size_t size_bytes, bool writable)
    : Mapping(size_bytes) {
  // Before Linux 6.7, a sealed file can only be mapped privately. Its pages are still shared.
  const int protection = writable ? PROT_READ | PROT_WRITE : PROT_READ;
  const int flags = (writable ? MAP_SHARED : MAP_PRIVATE) | MAP_FIXED;
  check(mmap(data_, size_bytes, protection, flags, fd, offset_bytes) != MAP_FAILED,
        "mapping the weights");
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

FileArena::Piece<std::byte> FileArena::allocate_bytes(size_t size_bytes) {
  const Extent extent{used_bytes_, size_bytes};
  const size_t taken_bytes = round_up(size_bytes, kLineBytes) + kGuardBytes;
  used_bytes_ += taken_bytes;
  if (used_bytes_ > file_bytes_) grow(extent.offset_bytes);
  std::byte* piece = windows_.back().data() + (extent.offset_bytes - window_offset_bytes_);
  forbid(piece + size_bytes, taken_bytes - size_bytes);
  return {piece, extent};
}

void FileArena::grow(size_t first_needed_byte) {
  const size_t old_bytes = file_bytes_;
  file_bytes_ = round_up(used_bytes_ + std::min(old_bytes, kMostSpareFileBytes), kHugePageBytes);
  check(ftruncate(fd_, file_bytes_) == 0, "allocating memory for the weights");
  window_offset_bytes_ = first_needed_byte / kHugePageBytes * kHugePageBytes;
  std::byte* window =
      windows_.emplace_back(fd_, window_offset_bytes_, file_bytes_ - window_offset_bytes_, true)
          .data();
  back_with_huge_pages(fd_, old_bytes, window + (old_bytes - window_offset_bytes_),
                       file_bytes_ - old_bytes);
}

void FileArena::finish() {
  windows_.clear();
  used_bytes_ = file_bytes_ = round_up(used_bytes_, kHugePageBytes);
  check(ftruncate(fd_, file_bytes_) == 0, "freeing the weights' spare memory");
}

FileView::FileView(int fd, size_t size_bytes)
    : mapping_(fd, 0, size_bytes, false), size_bytes_(size_bytes) {
  madvise(mapping_.data(), size_bytes, MADV_HUGEPAGE);
  madvise(mapping_.data(), size_bytes, kMadvPopulateRead);  // or else the first step does it
  forbid(mapping_.data(), size_bytes);
}

const std::byte* FileView::bytes_at(Extent extent) const {
  if (extent.offset_bytes > size_bytes_ || extent.size_bytes > size_bytes_ - extent.offset_bytes) {
    throw std::invalid_argument("a piece lies beyond the end of the packed weights");
  }
  if (extent.size_bytes == 0) return nullptr;
  std::byte* piece = mapping_.data() + extent.offset_bytes;
  allow(piece, extent.size_bytes);
  return piece;
}

}  // namespace splitserve
