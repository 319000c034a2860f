// Chooses among a GPU's ways to multiply with a matrix, and runs that one.
#pragma once

#include "gpu/device.h"
#include "gpu/gpu_backend.h"
#include "gpu/kernels.h"
#include "gpu/memory.h"

namespace pflash::gpu {

class Products {
 public:
  Products(Backend& backend, Device& device, Memory& memory, KernelChoice choice);

  bool multiplies_fp8() const { return fp8_product_ != nullptr; }
  void prefer_integers(bool prefers) { prefers_integers_ = prefers; }

  void multiply(const Matrix& weights, const Operand& in, Rows out, Write write, Phase phase);
  // out = SwiGLU(weights x in). Returns false, and does nothing, unless one kernel does both and gains by it.
  bool multiply_and_gate(const Matrix& weights, const Operand& in, Rows out, Phase phase);
  void stage_halves(const Operand& in, Rows halves, Phase phase);

  // A small kernel costs a decode step about as much whatever it does. So in a recording, the last product's pieces
  // wait for the next operation. If they are of these rows, the caller now has to gather them. If not, none are
  // returned.
  Pieces take_pieces(Rows rows, TensorType type);

 private:
  void multiply_quantised(const Matrix& weights, const Operand& in, const Memory::Product& memory, Rows out,
                          Write write, Phase phase);
  void multiply_integers(const Matrix& weights, const Operand& in, const Memory::Product& memory, Rows out,
                         Write write);
  void multiply_expanded(const Matrix& weights, Rows in, const Memory::Product& memory, Rows out, Write write);
  void expand_rows(const Matrix& weights, int begin, int count, uint16_t* out);

  Device& device_;
  Memory& memory_;
  bool prefers_integers_ = false;
  ProductCard card_{};
  Pieces waiting_{};
  std::function<decltype(gemm)> gemm_ = gemm;
  std::function<void(const Matrix&, const Operand&, const Memory::Product&, Rows, Write, Stream)> fp8_product_;
};

}  // namespace pflash::gpu
