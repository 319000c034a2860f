#pragma once

#include <cublasLt.h>

#include "gpu/kernels.h"
#include "gpu/memory.h"

namespace pflash::gpu {

// NVIDIA's own twin of `gemm` in kernels.h, and the same in FP8.
class Blas {
 public:
  explicit Blas(Memory& memory);
  void gemm(const uint16_t* weights, Rows in, Rows out, Write write, Stream stream);
  // False, with nothing done, if the library cannot apply a scale for each row on this card.
  bool scaled_gemm(Fp8Rows weights, Fp8Rows in, Rows out, Write write, Stream stream);
  // Of the codes alone.
  void unscaled_gemm(Fp8Rows weights, Fp8Rows in, Rows out, Stream stream);

 private:
  // out^T = weights x in^T, because cuBLASLt is column-major. The weights have the type of `in`.
  bool multiply(cublasLtMatmulDesc_t product, const void* weights, Rows in, Rows out, Write write, Stream stream);

  Memory& memory_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
};

}  // namespace pflash::gpu
