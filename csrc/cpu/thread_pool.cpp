#include "cpu/thread_pool.h"

#include <chrono>
#include <utility>

namespace pflash::cpu {
namespace {

constexpr auto kSpinTime = std::chrono::milliseconds(2);

void relax(int& spins) {
  if (++spins % 64 == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  for (int index = 1; index < threads; ++index) workers_.emplace_back([this] { serve(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int tasks, const std::function<void(int)>& task) {
  if (tasks == 1) return task(0);
  task_ = &task;
  tasks_ = tasks;
  unfinished_ = tasks;
  unclaimed_ = tasks;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  take_tasks();
  for (int spins = 0; unfinished_ > 0;) relax(spins);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks() {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    try {
      (*task_)(tasks_ - left);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    --unfinished_;
  }
}

void ThreadPool::serve() {
  const auto needed = [this] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    take_tasks();
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 0; !needed() && std::chrono::steady_clock::now() < deadline;) relax(spins);
    if (needed()) continue;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, needed);
    --sleepers_;
  }
}

}  // namespace pflash::cpu
