// The product on either side of a mixer.
#pragma once

#include "model/block_part.h"

namespace pflash {

// Weight names, after the prefix: mixer_norm and mixer_in, or mixer_out and an optional mixer_out_norm.
class Projection final : public BlockPart {
 public:
  enum class Side { In, Out };  // from the residual, or added to it
  struct Spec {
    std::string prefix;
    Side side;
    int rows, columns;
    float epsilon;
    Fp8Use fp8;
  };

  Projection(std::shared_ptr<Backend> backend, Spec spec, const TensorMap& tensors);

  void apply(Rows in, Rows out, Phase phase, Scratch& scratch) const override;
  Write write() const override { return spec_.side == Side::In ? Write::Replace : Write::Add; }
  std::unique_ptr<BlockPart> copy_on(std::shared_ptr<Backend> device) const override {
    return std::make_unique<Projection>(std::move(device), spec_, weights_.in_host_memory());
  }
  int rows() const { return spec_.rows; }
  int columns() const { return spec_.columns; }

 private:
  Spec spec_;
  const float* norm_;
  const Matrix* matrix_;
};

}  // namespace pflash
