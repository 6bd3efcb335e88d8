// Copies many pieces with stores that bypass the cache. memcpy does that only for one huge piece;
// below that it reads each line before overwriting it, and evicts what a running step is using.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace nb = nanobind;

namespace {

#if defined(__x86_64__)
constexpr size_t kLineBytes = 64;
constexpr size_t kPrefetchBytes = 2048;  // the hardware's own prefetch stops at each page's end

__attribute__((target("avx"))) void stream(char* target, const char* source, size_t size) {
  size_t done = -reinterpret_cast<uintptr_t>(target) % kLineBytes;
  std::memcpy(target, source, done);
  for (; done + kLineBytes <= size; done += kLineBytes) {
    _mm_prefetch(source + done + kPrefetchBytes, _MM_HINT_T0);
    const auto* from = reinterpret_cast<const __m256i*>(source + done);
    auto* to = reinterpret_cast<__m256i*>(target + done);
    const __m256i low = _mm256_loadu_si256(from), high = _mm256_loadu_si256(from + 1);
    _mm256_stream_si256(to, low);
    _mm256_stream_si256(to + 1, high);
  }
  std::memcpy(target + done, source + done, size - done);
}

void copy(char* target, const char* source, size_t size) {
  if (size >= 16 * kLineBytes && __builtin_cpu_supports("avx")) {
    stream(target, source, size);
  } else {
    std::memcpy(target, source, size);
  }
}

void publish() { _mm_sfence(); }
#else
void copy(char* target, const char* source, size_t size) { std::memcpy(target, source, size); }
void publish() {}
#endif

using Pieces = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;

void copy_pieces(const Pieces& pieces) {
  nb::gil_scoped_release released;
  for (size_t i = 0; i < pieces.shape(0); ++i) {
    copy(reinterpret_cast<char*>(pieces(i, 1)), reinterpret_cast<const char*>(pieces(i, 0)),
         size_t(pieces(i, 2)));
  }
  publish();
}

}  // namespace

NB_MODULE(_stream_copy, m) { m.def("copy_pieces", copy_pieces); }
