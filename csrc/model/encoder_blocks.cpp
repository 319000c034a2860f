#include "model/encoder_blocks.h"

namespace pflash {

EncoderBlocks::EncoderBlocks(Backend& backend, Weights& weights, const BlocksShape& shape, const TensorMap& tensors)
    : backend_(backend), weights_(weights), shape_(shape) {
  if (shape.blocks == 0) return;
  const int width = shape.width;
  require(shape.heads > 0 && width % shape.heads == 0, "the heads must divide the width");
  backend.check_both_ways(shape.attention());
  if (shape.is_gated) backend.check_normed_rows(width, shape.ffn_width);
  for (int index = 0; index < shape.blocks; ++index) {
    const std::string prefix = std::to_string(index) + ".";
    blocks_.push_back({load_half(tensors, prefix + "mixer", 3 * width, width),
                       load_half(tensors, prefix + "ffn", (1 + shape.is_gated) * shape.ffn_width, shape.ffn_width),
                       weights.optional_vector(tensors, prefix + "head_norms", 3 * width / shape.heads)});
    const Block& block = blocks_.back();
    require(block.mixer.norm && (block.ffn.norm || index + 1 == shape.blocks), "only the last norm may be missing");
  }
  if (auto& last = blocks_.back().ffn.norm) last->replaces = true;
}

LayerNorm EncoderBlocks::load_norm(const TensorMap& tensors, const std::string& name, const float* offsets) const {
  const float* weight = weights_.vector(tensors, name, shape_.width);
  const float* bias = weights_.vector(tensors, name + "_bias", shape_.width);
  return {weight, bias, shape_.epsilon, offsets, nullptr, shape_.post_norm, shape_.centred_norms};
}

std::vector<EncoderBlocks::Part> EncoderBlocks::load_parts(const TensorMap& tensors, const std::string& name, int rows,
                                                           int columns) const {
  const auto bounds = tensors.find(name + "_bounds");
  if (bounds == tensors.end() || !tensors.count(name)) return {{weights_.matrix(tensors, name, rows, columns)}};
  const std::vector<Tensor>& stacked = tensors.at(name);
  require(bounds->second.size() == stacked.size() && rows % stacked.size() == 0, "every tensor needs its bounds");
  std::vector<Part> parts;
  for (const Tensor& listed : bounds->second) {
    float values[4];
    require(listed.columns == 4, "a tensor has four bounds");
    dequantize_row(listed, 0, values);
    const std::string own = name + "." + std::to_string(parts.size());
    parts.push_back({weights_.matrix({{own, {stacked[parts.size()]}}}, own, rows / stacked.size(), columns),
                     Bounds{values[0], values[1]}, Bounds{values[2], values[3]}});
  }
  return parts;
}

EncoderBlocks::Half EncoderBlocks::load_half(const TensorMap& tensors, const std::string& name, int projected_width,
                                             int mixed_width) const {
  const std::vector<Part> out = load_parts(tensors, name + "_out", shape_.width, mixed_width);
  Half half{load_parts(tensors, name + "_in", projected_width, shape_.width),
            out[0],
            projected_width,
            weights_.optional_vector(tensors, name + "_in_bias", projected_width),
            weights_.optional_vector(tensors, name + "_result_norm", shape_.width),
            {}};
  const float* bias = weights_.optional_vector(tensors, name + "_out_bias", shape_.width);
  if (tensors.count(name + "_norm")) half.norm = load_norm(tensors, name + "_norm", bias);
  require(out.size() == 1 && (half.result_norm ? !bias : !half.out.input && half.norm),
          "a result with a norm can have no bias, and one without can have no bounds");
  return half;
}

EncoderBlocks::Flow EncoderBlocks::start(Memory& memory, const Batch& batch, int rows) const {
  Rows normed = memory.normed.activations(backend_, rows, shape_.width);
  normed.stride = normed.width;
  return {&memory, batch, memory.residual.floats(backend_, rows, shape_.width), normed};
}

void EncoderBlocks::multiply(const Part& part, Rows in, Rows out, Memory& memory) const {
  const Rows bounded = part.input ? memory.bounded.activations(backend_, in.count, in.width) : in;
  if (part.input) backend_.adjust({*part.input}, in, bounded);
  backend_.matmul(*part.matrix, Operand::plain(bounded), out, Write::Replace, Phase::Prefill);
  if (part.output) backend_.adjust({*part.output}, out, out);
}

Rows EncoderBlocks::project(const Half& half, Activation activation, const Flow& flow) const {
  const Rows projected = flow.memory->projected.activations(backend_, flow.normed.count, half.projected_width);
  int first = 0;
  for (const Part& part : half.in) {
    multiply(part, flow.normed, columns_of(projected, first, part.matrix->rows()), *flow.memory);
    first += part.matrix->rows();
  }
  if (half.in_bias || activation != Activation::None) backend_.activate(activation, half.in_bias, projected);
  return projected;
}

Rows EncoderBlocks::gate(const Half& half, Rows gates_then_factors) const {
  const Rows gates = columns_of(gates_then_factors, 0, shape_.ffn_width);
  const Rows factors = columns_of(gates_then_factors, shape_.ffn_width, shape_.ffn_width);
  if (half.result_norm && !half.out.input) {  // nothing notices that a row has been scaled down
    backend_.gate_by_gelu(gates, factors, gates);
  } else {
    backend_.activate(Activation::TanhGelu, nullptr, gates);
    backend_.adjust({{}, factors}, gates, gates);
  }
  return gates;
}

void EncoderBlocks::add_back(const Half& half, Rows mixed, const Flow& flow) const {
  if (half.result_norm) {
    const Rows result = flow.memory->result.floats(backend_, mixed.count, shape_.width);
    multiply(half.out, mixed, result, *flow.memory);
    backend_.add_normed({half.result_norm, shape_.epsilon, Write::Add}, result, flow.residual);
  } else {
    backend_.matmul(*half.out.matrix, Operand::plain(mixed), flow.residual, Write::Add, Phase::Prefill);
  }
  if (half.norm) backend_.layer_norm(*half.norm, flow.residual, flow.normed);
}

void EncoderBlocks::run(int index, const Flow& flow) const {
  const Block& block = blocks_.at(index);
  const Rows projected = project(block.mixer, Activation::None, flow);
  if (std::optional<GridHeads> heads = flow.grid) {
    heads->norms = block.head_norms;
    backend_.turn_heads(*heads, shape_.attention(), projected);
  }
  const Rows mixed = flow.memory->mixed.activations(backend_, projected.count, shape_.width);
  backend_.attend_both_ways(shape_.attention(), flow.batch, projected, mixed);
  add_back(block.mixer, mixed, flow);
  const Rows hidden = project(block.ffn, shape_.is_gated ? Activation::None : shape_.activation, flow);
  add_back(block.ffn, shape_.is_gated ? gate(block.ffn, hidden) : hidden, flow);
}

}  // namespace pflash
