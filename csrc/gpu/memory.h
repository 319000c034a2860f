// Everything that a GPU back end allocates for itself. The real back end runs its kernels in this memory, and the
// counting one only asks for it. No size shrinks as rows or keys are added, so the largest work needs the most.
#pragma once

#include "core/backend.h"
#include "gpu/layouts.h"

namespace pflash::gpu {

// Whether products go through NVIDIA's own means: its library, and the quantised product.
inline bool uses_library(const std::string& kind, bool portable) { return kind == "cuda" && !portable; }

const std::vector<DeviceTensor>& runs_of(const Matrix& matrix);

class Memory {
 public:
  static constexpr TensorType kActivationType = TensorType::F16;
  static constexpr size_t kLibraryBytes = 32 << 20;

  struct Staging {
    uint8_t* data;
    size_t bytes;  // of at least one row
  };
  // Sends the parts that make up a run to the device.
  using Fill = std::function<void(const Matrix&, const std::vector<Tensor>&, const DeviceTensor&, Staging)>;

  // What a product does not need is null. Where cards differ, it has memory for each one's way.
  struct Product {
    Rows staged;          // the operand after its step
    Fp8Rows rounded;      // the same, for FP8
    int8_t* codes;        // and for gemv,
    float* group_scales;  // with two floats for each group
    float* partials;      // of the quantised product
    Rows interleaved;     // its operand, if there are tokens for a wide set
    // A long prefill converts a matrix before it multiplies. A tall one, such as the output head, goes in slabs of
    // rows.
    uint8_t* slab;
    int slab_rows;
    // Room for the operand, if integers could multiply. They need no more of it than F16, so a plan holds for both.
    IntegerStripe* integers;
  };
  struct DeltaNet {
    Rows convolved;
    void* factors;
  };

  Memory(Backend& backend, bool uses_library) : backend_(backend), uses_library_(uses_library) {}

  static size_t footprint(size_t bytes);
  std::unique_ptr<Matrix> matrix(const std::vector<Tensor>& parts, const Fp8Use& fp8, Fill fill = nullptr);

  // Each is valid until the next operation asks for its own.
  Product product(const Matrix& weights, const Operand& in, Phase phase);
  ExpertMemory experts(const ExpertLayer& layer, const Operand& in, Phase phase);
  uint8_t* attention(const AttentionLayer& layer, const Batch& batch, Rows out);
  DeltaNet delta_net(const DeltaLayer& layer, const Batch& batch, Rows out);
  Rows advanced_states(const DeltaStack& stack, const Batch& batch, Rows projected);  // convolved, side by side
  float* attention_mass(const MassTask& task);
  void* library() { return library_.reserve<uint8_t>(backend_, kLibraryBytes); }
  void release_scratch();

  // As many of the heads as are widened to F16 at a time.
  static AttentionShape widened_part(const AttentionShape& whole, int length);

 private:
  struct DeviceMatrix;
  friend const std::vector<DeviceTensor>& runs_of(const Matrix& matrix);

  Backend& backend_;
  bool uses_library_;
  Scratch staging_;  // weights pass through it while the others are in use
  Scratch staged_, codes_, group_scales_, workspace_, experts_, library_;
};

}  // namespace pflash::gpu
