#include "model/layer_inputs.h"

namespace pflash {

LayerInputs::LayerInputs(Backend& backend, Weights& weights, const DecoderShape& shape, const TensorMap& tensors)
    : backend_(backend), shape_(shape) {
  const int width = shape.width, each = shape.input_width, all = each * static_cast<int>(shape.layers.size());
  backend.check_normed_rows(each, each);
  embedding_ = weights.matrix(tensors, "inputs.embedding", shape.vocabulary, all);
  projection_ = weights.matrix(tensors, "inputs.projection", all, width);
  norm_ = weights.vector(tensors, "inputs.norm", each);
  ones_ = weights.vector(tensors, "inputs.ones", width);
  for (int block = 0; block < shape.loaded_layers; ++block) {
    const std::string prefix = std::to_string(block) + ".input_";
    blocks_.push_back(
        {weights.matrix(tensors, prefix + "gate", each, width), weights.matrix(tensors, prefix + "out", width, each),
         weights.vector(tensors, prefix + "out_norm", width), weights.vector(tensors, prefix + "gain", 1)});
  }
}

// The residual may not fit the activations' type, but its norm does.
Rows LayerInputs::project(const Matrix& weights, Rows residual, Phase phase, Scratch& sums) const {
  const Rows product = sums.floats(backend_, residual.count, weights.rows());
  backend_.matmul(weights, Operand::normed(residual, ones_, shape_.epsilon), product, Write::Replace, phase);
  backend_.undo_norm(residual, shape_.epsilon, product);
  return product;
}

Rows LayerInputs::make(const Batch& batch, Rows embedded, Scratch& kept, Scratch& sums) const {
  const Rows inputs = kept.floats(backend_, embedded.count, embedding_->columns());
  backend_.embed(*embedding_, batch, inputs);
  const auto by_block = [each = shape_.input_width](Rows rows) {
    return Rows{rows.data, rows.type, rows.count * (rows.width / each), each, each};
  };
  // The model divides the projection by the root of the width, which only the norm's epsilon can tell.
  backend_.add_normed({norm_, shape_.epsilon * shape_.width, Write::Add},
                      by_block(project(*projection_, embedded, batch.phase, sums)), by_block(inputs));
  return inputs;
}

void LayerInputs::add(int index, Rows inputs, Rows residual, Phase phase, Scratch& sums, Scratch& gated) const {
  const Block& block = blocks_[index];
  const Rows hidden = gated.activations(backend_, residual.count, shape_.input_width);
  backend_.gate_by_gelu(project(*block.gate, residual, phase, sums),
                        columns_of(inputs, index * hidden.width, hidden.width), hidden);
  const Rows out = sums.floats(backend_, residual.count, residual.width);
  backend_.matmul(*block.out, Operand::plain(hidden), out, Write::Replace, phase);
  backend_.add_normed({block.out_norm, shape_.epsilon, Write::Add, block.gain}, out, residual);
}

}  // namespace pflash
