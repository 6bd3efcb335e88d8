#include "probe.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <stdexcept>

namespace splitserve {
namespace {

constexpr size_t kPieceBytes = 1 << 20;

template <class Work>
double seconds_for(Work work) {
  const auto began = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

}  // namespace

Probe::Probe(const std::string& isa, DType dtype, size_t size_bytes, ThreadPool& pool)
    : kernels_(kernels_for(isa)),
      model_kernels_(kernels_for(isa, dtype)),
      pool_(pool),
      pieces_(ceil_div(size_bytes, kPieceBytes)),
      memory_(pieces_ * kPieceBytes) {
  // Pages that were never written would all be the one page of zeros.
  pool_.for_each(pieces_, [&](int piece) {
    std::memset(memory_.data() + piece * kPieceBytes, 1, kPieceBytes);
  });
}

double Probe::read_bytes_per_s(int streams, int prefetch_bytes) {
  if (streams < 1 || 64 % streams != 0) throw std::invalid_argument("streams must divide 64");
  const auto read_piece = [&](int piece) {
    const auto* words = reinterpret_cast<const Word*>(memory_.data() + piece * kPieceBytes);
    kernels_.read(words, kPieceBytes / sizeof(Word), streams, prefetch_bytes);
  };
  return pieces_ * kPieceBytes / seconds_for([&] { pool_.for_each(pieces_, read_piece); });
}

double Probe::flops_per_s() {
  constexpr int kBurstsPerThread = 200, kRounds = 20'000;
  std::atomic<double> flops = 0;
  const double seconds = seconds_for([&] {
    pool_.for_each(kBurstsPerThread * pool_.threads(),
                   [&](int) { flops += model_kernels_.saturate(kRounds); });
  });
  return flops / seconds;
}

}  // namespace splitserve
