#include "model/encoder.h"

#include "model/batch.h"

namespace pflash {

Encoder::Encoder(std::shared_ptr<Backend> backend, const EncoderShape& shape, const TensorMap& tensors)
    : backend_(std::move(backend)),
      shape_(shape),
      weights_(backend_),
      blocks_(*backend_, weights_, shape.blocks, tensors) {
  const int width = shape.blocks.width;
  embedding_ = weights_.matrix(tensors, "embedding", shape.vocabulary, width);
  const float* positions = weights_.vector(tensors, "positions", shape.positions * width);
  embedding_norm_ = blocks_.load_norm(tensors, "embedding_norm", positions);
}

Batch Encoder::upload(const std::vector<int>& tokens, const std::vector<int>& lengths) {
  require(!lengths.empty(), "a pass needs at least one text");
  for (const int token : tokens) {
    require(token >= 0 && token < shape_.vocabulary, "a token id is outside the vocabulary");
  }
  BatchBuilder builder;
  auto next = tokens.begin();
  for (const int length : lengths) {
    require(length > 0 && length <= shape_.positions, "a text is empty, or longer than the model's positions");
    require(length <= tokens.end() - next, "the lengths do not add up to the tokens");
    builder.add({next, next + length}, 0, {}, nullptr);
    next += length;
  }
  require(next == tokens.end(), "the lengths do not add up to the tokens");
  return builder.upload(*backend_, tables_, Phase::Prefill);
}

std::vector<float> Encoder::embed(const std::vector<int>& tokens, const std::vector<int>& lengths, int first, int end) {
  require(0 <= first && first <= end && end <= shape_.blocks.blocks, "the model has fewer blocks than are to run");
  Backend& backend = *backend_;
  const EncoderBlocks::Flow flow = blocks_.start(memory_, upload(tokens, lengths), static_cast<int>(tokens.size()));
  const Rows pooled = pooled_.floats(backend, static_cast<int>(lengths.size()), flow.residual.width);

  backend.embed(*embedding_, flow.batch, flow.residual);
  embedding_norm_.positions = flow.batch.tables.rows;
  backend.layer_norm(embedding_norm_, flow.residual, flow.normed);
  for (int index = first; index < end; ++index) blocks_.run(index, flow);
  backend.pool_spans(shape_.pooling, flow.batch, flow.residual, pooled);

  std::vector<float> values(lengths.size() * pooled.width);
  backend.download(values.data(), pooled.data, values.size() * sizeof(float));
  return values;
}

}  // namespace pflash
