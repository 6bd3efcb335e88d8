// Threads that share out loops. A loop waits for its items and never for a thread, so a worker that
// is asleep or has lost its core delays nothing that it has not already begun.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace splitserve {

// A word that threads wait on: they spin, then yield, then sleep.
class alignas(64) Signal {
 public:
  uint32_t load() const { return value_.load(); }
  void add(uint32_t amount);
  void wait_while(uint32_t value);

 private:
  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

class ThreadPool {
 public:
  // `threads` counts the caller, which works too.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const;
  // Only between loops. Threads that are left out stay asleep, ready for a later call.
  void set_threads(int threads);

  // Calls `body(item)` once for each item below `count`. `body` must not throw.
  template <class Body>
  void for_each(int count, const Body& body) {
    run(count, &body, [](const void* body, int item) { (*static_cast<const Body*>(body))(item); });
  }

  static constexpr int kMaxThreads = 1024;

 private:
  using Call = void (*)(const void* body, int item);

  // One thread's run of consecutive items. It takes them from the front, and others from the back.
  struct alignas(64) Share {
    struct alignas(8) Range {
      int begin, end;
    };
    std::atomic<Range> items{};
    Signal wake;

    int take(bool front);  // -1 when none is left
  };

  void run(int count, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::unique_ptr<Share[]> shares_;
  std::vector<std::thread> workers_;
  int threads_ = 1;
  std::atomic<bool> stopping_{false};

  // The current loop. `body_` and `call_` are read only by a thread that holds one of its items.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> sharers_{0};
  Signal finished_;  // items, over the pool's life
};

}  // namespace splitserve
