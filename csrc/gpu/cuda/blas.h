#pragma once

#include <cublasLt.h>

#include "core/backend.h"
#include "gpu/runtime.h"

namespace pflash::gpu {

// NVIDIA's own twin of `gemm` in kernels.h.
class Blas {
 public:
  explicit Blas(Backend& backend);
  void gemm(const uint16_t* weights, Rows in, Rows out, Write write, Stream stream);

 private:
  Backend& backend_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  Scratch workspace_;
};

}  // namespace pflash::gpu
