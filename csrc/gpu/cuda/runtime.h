#pragma once

#include <cuda_runtime.h>

#include <string>

#include "core/error.h"

namespace pflash::gpu {

using Stream = cudaStream_t;

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // an error that is not fatal must not be reported again by the next launch
  throw Error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

}  // namespace pflash::gpu
