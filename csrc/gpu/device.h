// One card and one stream: the part of the GPU back end that each vendor implements.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/backend.h"
#include "gpu/cuda/runtime.h"

namespace pflash::gpu {

class Device {
 public:
  static constexpr size_t kGemmWorkspaceBytes = 32 << 20;

  explicit Device(int index);
  ~Device();

  std::string description() const;
  bool is_hopper() const;
  size_t free_bytes() const;
  // Also makes this card the calling thread's current one.
  Stream stream() const;

  uint8_t* acquire(size_t bytes);
  void release(uint8_t* data) noexcept;
  uint8_t* acquire_pinned(size_t bytes);
  void release_pinned(uint8_t* data) noexcept;
  // In any direction, in stream order. Unpinned host memory that is read may be reused as soon as this returns.
  void copy(void* to, const void* from, size_t bytes);
  void zero(void* data, size_t bytes);
  void synchronize();

  // out (+)= in x weights^T on tensor cores, summed in F32. `weights` is F16 [out.width][in.width].
  void gemm(const uint16_t* weights, Rows in, Rows out, Write write, void* workspace);
  // Records the launches of `work` without running them. Calling the result runs them.
  std::function<void()> record(const std::function<void()>& work);

 private:
  struct Handles;
  int index_;
  std::unique_ptr<Handles> handles_;
};

}  // namespace pflash::gpu
