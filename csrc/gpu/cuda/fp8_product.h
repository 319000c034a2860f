#pragma once

#include "gpu/cuda/blas.h"

namespace pflash::gpu {

// Prefill's matrix product on the FP8 tensor cores.
class Fp8Product {
 public:
  // With `fuses_scales`, cuBLASLt applies the scales where it can. Otherwise a second kernel does.
  Fp8Product(Backend& backend, std::shared_ptr<Blas> blas, bool fuses_scales)
      : backend_(backend), blas_(std::move(blas)), fuses_scales_(fuses_scales) {}

  void operator()(const Matrix& matrix, const Operand& in, const Memory::Product& memory, Rows out, Write write,
                  Stream stream);

 private:
  Backend& backend_;
  std::shared_ptr<Blas> blas_;
  bool fuses_scales_;
};

}  // namespace pflash::gpu
