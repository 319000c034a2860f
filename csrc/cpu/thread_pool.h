#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace pflash::cpu {

// Runs numbered tasks on the caller and `threads - 1` workers. Workers spin briefly before they sleep, because a decode
// step is a few hundred jobs of well under a millisecond each.
class ThreadPool {
 public:
  struct Stretch {
    const uint8_t* data;
    size_t bytes;
  };

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }
  // Returns when all tasks are done, and rethrows the first exception of any. Thread n starts on the nth equal share of
  // the tasks, and then helps with the others.
  void run(int tasks, const std::function<void(int)>& task);
  // Returns at once. Until the next job, thread n fetches the nth equal share of each stretch into its cache. That is
  // only a hint to the CPU, so the memory may be freed meanwhile.
  void fetch_while_idle(const std::vector<Stretch>& stretches);

 private:
  struct alignas(64) Share {
    std::atomic<uint64_t> unclaimed{0};  // the first task, and above it the end
  };
  struct Hint {
    std::atomic<uintptr_t> address{0};
    std::atomic<size_t> bytes{0};
  };

  void announce();
  void serve(int thread);
  void take_tasks(int thread);
  void follow_hints(int thread, unsigned round) const;

  // A job waits for its tasks, not for the workers, so a worker that was descheduled while idle delays nothing.
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::array<Hint, 48> hints_;
  alignas(64) std::atomic<unsigned> round_{0};  // counts jobs and sets of hints
  std::atomic<size_t> hint_count_{0};
  std::atomic<bool> stopping_{false};
  const std::function<void(int)>* task_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
};

}  // namespace pflash::cpu
