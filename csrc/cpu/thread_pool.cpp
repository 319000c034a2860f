#include "cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace pflash::cpu {
namespace {

constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr size_t kCacheLine = 64;

void relax(int& spins) {
  if (++spins % 64 == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// Returns -1 if none is left. The owner takes from the front and helpers from the back, so that it keeps its stream.
int claim(std::atomic<uint64_t>& unclaimed, bool is_owner) {
  for (uint64_t range = unclaimed;;) {
    const auto first = static_cast<int>(range & 0xffffffff), end = static_cast<int>(range >> 32);
    if (first == end) return -1;
    if (unclaimed.compare_exchange_weak(range, is_owner ? range + 1 : range - (uint64_t{1} << 32))) {
      return is_owner ? first : end - 1;
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)) {
  for (int index = 1; index < threads; ++index) workers_.emplace_back([this, index] { serve(index); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  announce();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::announce() {
  ++round_;
  if (sleepers_ == 0) return;
  const std::lock_guard lock(mutex_);
  wake_.notify_all();
}

void ThreadPool::run(int tasks, const std::function<void(int)>& task) {
  if (tasks == 1) return task(0);
  task_ = &task;
  hint_count_.store(0, std::memory_order_relaxed);
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto start = [&](uint64_t thread) { return (thread * tasks + threads() - 1) / threads(); };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].unclaimed.store(start(thread) | start(thread + 1) << 32, std::memory_order_release);
  }
  announce();
  take_tasks(0);
  for (int spins = 0; unfinished_ > 0;) relax(spins);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(int thread) {
  for (int step = 0; step < threads(); ++step) {
    std::atomic<uint64_t>& unclaimed = shares_[(thread + step) % threads()].unclaimed;
    int done = 0;
    for (int index; (index = claim(unclaimed, step == 0)) >= 0; ++done) {
      try {
        (*task_)(index);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        if (!failure_) failure_ = std::current_exception();
      }
    }
    if (done > 0) unfinished_ -= done;
  }
}

void ThreadPool::fetch_while_idle(const std::vector<Stretch>& stretches) {
  const size_t count = std::min(stretches.size(), hints_.size());
  for (size_t index = 0; index < count; ++index) {
    hints_[index].address.store(reinterpret_cast<uintptr_t>(stretches[index].data), std::memory_order_relaxed);
    hints_[index].bytes.store(stretches[index].bytes, std::memory_order_relaxed);
  }
  hint_count_ = count;
  announce();
}

void ThreadPool::follow_hints(int thread, unsigned round) const {
  for (size_t index = 0; index < hint_count_; ++index) {
    const size_t bytes = hints_[index].bytes / threads();
    const uintptr_t start = hints_[index].address + thread * bytes;
    for (size_t at = 0; at < bytes; at += kCacheLine) {
      if (round_.load(std::memory_order_relaxed) != round) return;
      __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);  // into the L2 cache
    }
  }
}

void ThreadPool::serve(int thread) {
  for (unsigned round = round_; !stopping_; round = round_) {
    const auto is_called = [&] { return round_ != round; };
    take_tasks(thread);
    follow_hints(thread, round);
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 0; !is_called() && std::chrono::steady_clock::now() < deadline;) relax(spins);
    if (is_called()) continue;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, is_called);
    --sleepers_;
  }
}

}  // namespace pflash::cpu
