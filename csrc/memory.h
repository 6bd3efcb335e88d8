// Memory that starts as zeros and asks for huge pages: private, or in a file that ranks share.
#pragma once

#include <cstddef>
#include <deque>

namespace splitserve {

class Mapping {
 public:
  // Private, and committed as it is touched.
  explicit Mapping(size_t size_bytes);
  // Part of a file, from a multiple of the huge page size.
  Mapping(int fd, size_t offset_bytes, size_t size_bytes, bool writable);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }

 private:
  size_t mapped_bytes_;
  void* mapped_;
  std::byte* data_;  // the first huge page boundary
};

// Hands out private pieces one after another.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;

  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

 private:
  std::byte* allocate_bytes(size_t size_bytes);

  std::deque<Mapping> slabs_;
  std::byte* next_ = nullptr;
  size_t free_bytes_ = 0;
};

struct Extent {
  size_t offset_bytes = 0;
  size_t size_bytes = 0;
};

// Hands out pieces of an empty memfd one after another, so that a step reads its weights as one
// stream. The file grows as needed.
class FileArena {
 public:
  template <class T>
  struct Piece {
    T* data;  // valid until `finish`
    Extent extent;
  };

  explicit FileArena(int fd) : fd_(fd) {}

  template <class T>
  Piece<T> allocate(size_t count) {
    const auto [data, extent] = allocate_bytes(count * sizeof(T));
    return {reinterpret_cast<T*>(data), extent};
  }

  // Unmaps the file, so that it can be sealed, and cuts it to the huge pages that are in use.
  void finish();

 private:
  Piece<std::byte> allocate_bytes(size_t size_bytes);
  void grow(size_t first_needed_byte);

  int fd_;
  size_t used_bytes_ = 0;
  size_t file_bytes_ = 0;
  size_t window_offset_bytes_ = 0;  // of the last window, which reaches the file's end
  std::deque<Mapping> windows_;
};

// The first `size_bytes` of a file that a `FileArena` filled, read-only and already faulted in.
class FileView {
 public:
  FileView(int fd, size_t size_bytes);

  // Null for an empty extent.
  template <class T>
  const T* at(Extent extent) const {
    return reinterpret_cast<const T*>(bytes_at(extent));
  }

 private:
  const std::byte* bytes_at(Extent extent) const;

  Mapping mapping_;
  size_t size_bytes_;
};

}  // namespace splitserve
