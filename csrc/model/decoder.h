// The one decoder: pre-norm blocks of a mixer (attention or gated delta net) and a SwiGLU feed-forward network.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "model/sequence.h"
#include "model/weights.h"

namespace pflash {

struct DecoderShape {
  int vocabulary, width, ffn_width;
  float epsilon;
  AttentionShape attention;
  DeltaShape delta;
  std::vector<bool> recurrent;  // per block to load: delta net, or attention
  TensorType key_type = TensorType::F16, value_type = TensorType::F16;
};

// Weight names:
//   embedding, frequencies; output_norm and output (a drafter has neither; tied models have no `output`)
//   N.mixer_norm, N.mixer_in, N.mixer_out, N.ffn_norm, N.ffn_in (gate, then up), N.ffn_out
//   attention: N.bias, N.query_norm, N.key_norm, all optional
//   delta net: N.convolution, N.decay_rate, N.decay_bias, N.state_norm
class Decoder {
 public:
  Decoder(std::shared_ptr<Backend> backend, DecoderShape shape, const TensorMap& tensors);

  Sequence new_sequence() const { return Sequence(page_pool_, state_pool_); }

  const DecoderShape& shape() const { return shape_; }
  int block_count() const { return static_cast<int>(blocks_.size()); }
  const std::shared_ptr<Backend>& backend() const { return backend_; }
  size_t kv_bytes_per_token() const { return page_pool_->block_bytes() / kPageTokens; }
  size_t recurrent_bytes() const { return state_pool_->block_bytes(); }
  size_t state_bytes_in_use() const;
  const float* frequencies() const { return frequencies_; }
  // The next pass allocates it again.
  void release_scratch();

 private:
  friend class Pass;

  struct Block {
    const float *mixer_norm, *ffn_norm;
    const Matrix *mixer_in, *mixer_out, *ffn_in, *ffn_out;
    std::variant<AttentionLayer, DeltaLayer> mixer;
  };

  // What a pass must keep while another one runs.
  struct PassMemory {
    Scratch residual, tables, last_rows, logits;
  };

  AttentionLayer load_attention(const TensorMap& tensors, const std::string& prefix, size_t& page_bytes);
  DeltaLayer load_delta_net(const TensorMap& tensors, const std::string& prefix, size_t& state_floats);
  void run_block(const Block& block, const Batch& batch, Rows residual);

  std::shared_ptr<Backend> backend_;
  DecoderShape shape_;
  Weights weights_;
  const Matrix *embedding_, *output_ = nullptr;
  const float *frequencies_, *output_norm_;
  std::vector<Block> blocks_;
  std::shared_ptr<BlockPool> page_pool_, state_pool_;
  Scratch projected_, mixed_;  // dead between blocks
  std::vector<std::shared_ptr<PassMemory>> pass_memory_;
};

}  // namespace pflash
