// The text encoder: from tokens to one vector for each text.
#pragma once

#include <memory>
#include <vector>

#include "model/encoder_blocks.h"

namespace pflash {

struct EncoderShape {
  int vocabulary, positions;
  BlocksShape blocks;
  Pooling pooling;
};

// Weight names: embedding, positions, embedding_norm, and those in encoder_blocks.h.
class Encoder {
 public:
  Encoder(std::shared_ptr<Backend> backend, const EncoderShape& shape, const TensorMap& tensors);

  // One pass over texts that lie end to end, through the blocks from `first` up to `end`. Returns [text][width].
  std::vector<float> embed(const std::vector<int>& tokens, const std::vector<int>& lengths, int first, int end);

 private:
  Batch upload(const std::vector<int>& tokens, const std::vector<int>& lengths);

  std::shared_ptr<Backend> backend_;
  EncoderShape shape_;
  Weights weights_;
  EncoderBlocks blocks_;
  const Matrix* embedding_;
  LayerNorm embedding_norm_;
  EncoderBlocks::Memory memory_;
  Scratch tables_, pooled_;
};

}  // namespace pflash
