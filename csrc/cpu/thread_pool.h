#pragma once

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
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }
  // Returns when all tasks are done, and rethrows the first exception of any.
  void run(int tasks, const std::function<void(int)>& task);

 private:
  void serve();
  void take_tasks();

  std::vector<std::thread> workers_;
  const std::function<void(int)>* task_ = nullptr;
  int tasks_ = 0;
  // A job waits for its tasks, not for the workers, so a worker that was descheduled while idle delays nothing.
  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
};

}  // namespace pflash::cpu
