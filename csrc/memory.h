// Memory that starts as zeros, is committed as it is touched, and asks for huge pages.
#pragma once

#include <cstddef>
#include <deque>

namespace splitserve {

class Mapping {
 public:
  explicit Mapping(size_t size_bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }

 private:
  size_t mapped_bytes_;
  void* mapped_;
  std::byte* data_;  // the first huge page boundary
};

// Hands out pieces one after another, so that a step reads its weights as one stream.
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

}  // namespace splitserve
