// Sends weights from a mapped file to the card. The driver would copy them on one thread, far below the bus's rate.
#pragma once

#include "core/backend.h"
#include "cpu/thread_pool.h"
#include "gpu/device.h"

namespace pflash::gpu {

class Uploader {
 public:
  explicit Uploader(Device& device);

  // In stream order. `from` may be reused as soon as this returns.
  void upload(uint8_t* to, const uint8_t* from, size_t bytes);
  // Idle between uploads, so it can prepare what they send.
  cpu::ThreadPool& pool() { return pool_; }

 private:
  Device& device_;
  cpu::ThreadPool pool_;
  Buffer pinned_;  // two pieces: the threads fill one while the card reads the other
  size_t pieces_sent_ = 0;
};

}  // namespace pflash::gpu
