// A short vector for each token and block, which the block's output gates and then adds to itself. The vector is the
// sum of a second embedding and a normed projection of the first.
#pragma once

#include "model/shape.h"
#include "model/weights.h"

namespace pflash {

// Weight names: inputs.embedding, inputs.projection, inputs.norm, inputs.ones (as wide as the model), and for each
// block N.input_gate, N.input_out, N.input_out_norm and N.input_gain.
class LayerInputs {
 public:
  // `weights` and `shape` must outlive this object.
  LayerInputs(Backend& backend, Weights& weights, const DecoderShape& shape, const TensorMap& tensors);

  // Those of all blocks, side by side. They lie in `kept`.
  Rows make(const Batch& batch, Rows embedded, Scratch& kept, Scratch& sums) const;
  void add(int block, Rows inputs, Rows residual, Phase phase, Scratch& sums, Scratch& gated) const;

 private:
  struct Block {
    const Matrix *gate, *out;
    const float *out_norm, *gain;
  };

  Rows project(const Matrix& weights, Rows residual, Phase phase, Scratch& sums) const;

  Backend& backend_;
  const DecoderShape& shape_;
  const Matrix *embedding_, *projection_;
  const float *norm_, *ones_;
  std::vector<Block> blocks_;
};

}  // namespace pflash
