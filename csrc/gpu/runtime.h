// CUDA and HIP name the same calls alike, but for the prefix.
#pragma once

#ifdef PFLASH_HIP
#include <hip/hip_runtime_api.h>
#include <hip/hip_vector_types.h>
#define PFLASH_API(name) hip##name
#else
#include <cuda_runtime.h>
#define PFLASH_API(name) cuda##name
#endif

#include <string>

#include "core/error.h"

namespace pflash::gpu {

using Stream = PFLASH_API(Stream_t);
using Status = PFLASH_API(Error_t);

// An error that is not fatal must not be reported again by the next launch.
inline bool failed(Status status) {
  if (status != PFLASH_API(Success)) static_cast<void>(PFLASH_API(GetLastError)());
  return status != PFLASH_API(Success);
}

inline void check(Status status, const char* action) {
  if (failed(status))
    throw Error(std::string("the GPU could not ") + action + ": " + PFLASH_API(GetErrorString)(status));
}

// Owns a handle of the runtime or of a vendor's library.
template <class Handle, auto Destroy>
class Owned {
 public:
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle_) static_cast<void>(Destroy(handle_));
  }
  Handle* out() { return &handle_; }
  operator Handle() const { return handle_; }

 private:
  Handle handle_ = nullptr;
};

}  // namespace pflash::gpu
