// Everything that the CPU back end allocates for itself. The real back end computes in this memory, and the counting
// one only asks for it.
#pragma once

#include "cpu/kernels.h"

namespace pflash::cpu {

// It owns copies of its parts, because their file may change.
struct HostMatrix final : Matrix {
  HostMatrix(const std::vector<Tensor>& tensors, const Fp8Use& fp8) : Matrix(tensors, fp8), parts(tensors) {}
  std::vector<Tensor> in_host_memory() const override { return parts; }

  std::vector<Tensor> parts;
  std::vector<Buffer> storage;
};

inline const std::vector<Tensor>& parts_of(const Matrix& matrix) {
  return static_cast<const HostMatrix&>(matrix).parts;
}

class Memory {
 public:
  static constexpr TensorType kActivationType = TensorType::F32;

  // Writes a part in its stored type.
  using Fill = std::function<void(const Tensor&, TensorType, uint8_t*)>;

  struct Product {
    Rows staged;            // the operand after its step, which may be where it lay
    QuantGroup* quantised;  // the same as integers, or null
  };

  // But for the ratings, a row is a slot of a token, and they are sorted by expert.
  struct Experts {
    Rows ratings;
    Rows sorted;            // the inputs, and then the results
    Rows hidden;            // gate, then up
    QuantGroup* quantised;  // either as integers, or null
  };

  Memory(Backend& backend, const Kernels& kernels) : backend_(backend), kernels_(kernels) {}

  static size_t footprint(size_t bytes) { return bytes; }
  std::unique_ptr<Matrix> matrix(const std::vector<Tensor>& parts, const Fp8Use& fp8, const Fill& fill = nullptr);

  // Each is valid until the next operation asks for its own.
  Product product(const Matrix& weights, const Operand& in, Phase phase, bool emulates_integers = false);
  Experts experts(const ExpertLayer& layer, const Operand& in, Phase phase);
  void attention(const AttentionLayer&, const Batch&, Rows) {}
  Rows delta_net(const DeltaLayer& layer, const Batch& batch, Rows out);  // one span after its convolution
  void advanced_states(const DeltaStack& stack, const Batch& batch, Rows) { delta_net(stack.layers[0], batch, {}); }
  Rows attention_mass(const MassTask& task);  // the logits of some queries at a time
  void release_scratch();

 private:
  Backend& backend_;
  const Kernels& kernels_;
  Scratch staged_, quantised_, convolved_, logits_, ratings_, sorted_, hidden_;
};

}  // namespace pflash::cpu
