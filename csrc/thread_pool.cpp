#include "thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <stdexcept>
#include <string>

namespace splitserve {
namespace {

// Most waits end within an item's time. A longer one means that the step is over, or that the
// awaited thread has no core, and then the best help is to free this one.
constexpr int kSpins = 200;
constexpr std::chrono::microseconds kYieldFor{200};

// On a busy machine the caller runs most short loops alone, and ThreadSanitizer would see no race
// in them. So there, the last item of each share waits for its owner.
#if defined(__SANITIZE_THREAD__)
constexpr int kItemsLeftToOwner = 1;
#else
constexpr int kItemsLeftToOwner = 0;
#endif

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

void Signal::add(uint32_t amount) {
  value_ += amount;
  if (sleepers_ > 0) futex(value_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void Signal::wait_while(uint32_t value) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (value_ != value) return;
    relax();
  }
  const auto bedtime = std::chrono::steady_clock::now() + kYieldFor;
  while (std::chrono::steady_clock::now() < bedtime) {
    if (value_ != value) return;
    std::this_thread::yield();
  }
  ++sleepers_;
  while (value_ == value) futex(value_, FUTEX_WAIT_PRIVATE, value);
  --sleepers_;
}

// Taking an item only acquires the loop; `finished_` publishes the results. A release here would
// order one thread's items before another's, and hide their races from ThreadSanitizer.
int ThreadPool::Share::take(bool front) {
  Range left = items.load(std::memory_order_relaxed);
  while (left.end - left.begin > (front ? 0 : kItemsLeftToOwner)) {
    const Range rest{left.begin + front, left.end - !front};
    if (items.compare_exchange_weak(left, rest, std::memory_order_acquire)) {
      return front ? left.begin : rest.end;
    }
  }
  return -1;
}

ThreadPool::ThreadPool(int threads) : shares_(new Share[kMaxThreads]) {
  try {
    set_threads(threads);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

int ThreadPool::threads() const { return threads_; }

void ThreadPool::set_threads(int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    throw std::invalid_argument("threads must be from 1 to " + std::to_string(kMaxThreads));
  }
  for (int thread = int(workers_.size()) + 1; thread < threads; ++thread) {
    workers_.emplace_back(&ThreadPool::serve, this, thread);
  }
  threads_ = threads;
}

void ThreadPool::run(int count, const void* body, Call call) {
  const int sharers = std::min(count, threads_);
  if (sharers <= 1) {
    for (int item = 0; item < count; ++item) call(body, item);
    return;
  }
  const uint32_t goal = finished_.load() + count;
  body_ = body;
  call_ = call;
  sharers_.store(sharers, std::memory_order_relaxed);
  const auto boundary = [&](int thread) { return int(int64_t{count} * thread / sharers); };
  for (int thread = 0; thread < sharers; ++thread) {
    shares_[thread].items.store({boundary(thread), boundary(thread + 1)},
                                std::memory_order_release);
    if (thread > 0) shares_[thread].wake.add(1);
  }
  work(0);
  for (uint32_t seen; (seen = finished_.load()) != goal;) finished_.wait_while(seen);
}

// A latecomer may find a later loop's items here, which is harmless: once it holds one, that loop
// lasts until it reports.
void ThreadPool::work(int thread) {
  const int sharers = std::max(sharers_.load(std::memory_order_relaxed), thread + 1);
  uint32_t done = 0;
  for (int turn = 0; turn < sharers; ++turn) {
    Share& share = shares_[(thread + turn) % sharers];
    for (int item; (item = share.take(turn == 0)) >= 0; ++done) call_(body_, item);
  }
  if (done > 0) finished_.add(done);
}

void ThreadPool::serve(int thread) {
  pthread_setname_np(pthread_self(), "splitserve-cpu");
  Signal& wake = shares_[thread].wake;
  for (uint32_t seen = 0;;) {
    wake.wait_while(seen);
    seen = wake.load();
    if (stopping_) return;
    work(thread);
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  for (size_t worker = 0; worker < workers_.size(); ++worker) {
    shares_[worker + 1].wake.add(1);
    workers_[worker].join();
  }
}

}  // namespace splitserve
