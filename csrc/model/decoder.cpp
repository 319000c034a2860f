#include "model/decoder.h"

namespace pflash {

Decoder::Decoder(std::shared_ptr<Backend> backend, DecoderShape shape, const TensorMap& tensors)
    : backend_(std::move(backend)), shape_(std::move(shape)), weights_(backend_) {
  const int width = shape_.width;
  const bool is_tied = tensors.count("output_norm") && !tensors.count("output");
  const Fp8Use head = shape_.fp8.for_head();
  embedding_ = weights_.matrix(tensors, "embedding", shape_.vocabulary, width, is_tied ? head : Fp8Use{});
  frequencies_ = weights_.vector(tensors, "frequencies", shape_.attention.rotary_size / 2);
  output_norm_ = weights_.optional_vector(tensors, "output_norm", width);
  if (output_norm_) output_ = is_tied ? embedding_ : weights_.matrix(tensors, "output", shape_.vocabulary, width, head);

  const bool predicts = output_norm_ && tensors.count("next.token_in");
  size_t page_bytes = 0, state_floats = predicts ? round_up(width, 64) : 0;
  for (const bool recurrent : shape_.recurrent) {
    blocks_.push_back(load_block(tensors, std::to_string(blocks_.size()) + ".", recurrent, page_bytes, state_floats));
  }
  if (predicts) predictor_ = load_predictor(tensors, page_bytes);
  page_pool_ = BlockPool::create(backend_, page_bytes, Use::Kv);
  state_pool_ = BlockPool::create(backend_, state_floats * sizeof(float), Use::State);
  undo_pool_ =
      BlockPool::create(backend_, kMostTentativeTokens * (undo_row_bytes() + width * sizeof(float)), Use::State);
}

Decoder::Block Decoder::load_block(const TensorMap& tensors, const std::string& prefix, bool recurrent,
                                   size_t& page_bytes, size_t& state_floats) {
  const int width = shape_.width;
  const int projected_width = recurrent ? shape_.delta.projected_width() : shape_.attention.projected_width();
  const int mixed_width = recurrent ? shape_.delta.value_heads * shape_.delta.value_size
                                    : shape_.attention.heads * shape_.attention.head_size;
  const Fp8Use ffn = shape_.fp8.for_block(), mixer = recurrent ? shape_.fp8.for_delta_net() : ffn;
  Block block{};
  if (recurrent) {
    block.mixer = load_delta_net(tensors, prefix, state_floats);
  } else {
    block.mixer = load_attention(tensors, prefix, page_bytes);
  }
  block.mixer_norm = weights_.vector(tensors, prefix + "mixer_norm", width);
  block.mixer_in = weights_.matrix(tensors, prefix + "mixer_in", projected_width, width, mixer);
  block.mixer_out = weights_.matrix(tensors, prefix + "mixer_out", width, mixed_width, mixer);
  block.ffn_norm = weights_.vector(tensors, prefix + "ffn_norm", width);
  block.ffn_in = weights_.matrix(tensors, prefix + "ffn_in", 2 * shape_.ffn_width, width, ffn);
  block.ffn_out = weights_.matrix(tensors, prefix + "ffn_out", width, shape_.ffn_width, ffn);
  return block;
}

AttentionLayer Decoder::load_attention(const TensorMap& tensors, const std::string& prefix, size_t& page_bytes) {
  const AttentionShape& shape = shape_.attention;
  backend_->check(shape);
  const auto add_plane = [&](TensorType type) {
    require(type == TensorType::F16 || type == TensorType::BF16 || type == TensorType::Q8_0 || type == TensorType::Q4_0,
            "the KV cache cannot have that type");
    require(!is_quantised(type) || shape.head_size % kGroup == 0,
            "a quantised KV cache needs a head size that is a multiple of 32");
    const KvPlane plane{type, page_bytes, row_bytes(type, shape.head_size)};
    page_bytes += plane.token_bytes * shape.kv_heads * kPageTokens;
    return plane;
  };
  return {shape,
          weights_.optional_vector(tensors, prefix + "bias", shape.projected_width()),
          weights_.optional_vector(tensors, prefix + "query_norm", shape.head_size),
          weights_.optional_vector(tensors, prefix + "key_norm", shape.head_size),
          frequencies_,
          shape_.epsilon,
          add_plane(shape_.key_type),
          add_plane(shape_.value_type)};
}

DeltaLayer Decoder::load_delta_net(const TensorMap& tensors, const std::string& prefix, size_t& state_floats) {
  const DeltaShape& shape = shape_.delta;
  backend_->check(shape);
  const size_t offset = state_floats;
  state_floats += shape.state_floats();
  return {shape,
          weights_.vector(tensors, prefix + "convolution", shape.taps * shape.channels()),
          weights_.vector(tensors, prefix + "decay_rate", shape.value_heads),
          weights_.vector(tensors, prefix + "decay_bias", shape.value_heads),
          weights_.vector(tensors, prefix + "state_norm", shape.value_size),
          shape_.epsilon,
          offset};
}

Rows Decoder::project(const Matrix& weights, const float* norm, Rows residual, Phase phase, Rows out) {
  if (!out.data) out = projected_.activations(*backend_, residual.count, weights.rows());
  backend_->matmul(weights, Operand::normed(residual, norm, shape_.epsilon), out, Write::Replace, phase);
  return out;
}

void Decoder::run_block(const Block& block, const Batch& batch, Rows residual, Rows kept) {
  Backend& backend = *backend_;
  const Rows projected = project(*block.mixer_in, block.mixer_norm, residual, batch.phase, kept);
  const Rows mixed = mixed_.activations(backend, residual.count, block.mixer_out->columns());
  if (const auto* attention = std::get_if<AttentionLayer>(&block.mixer)) {
    backend.attention(*attention, batch, projected, mixed);
  } else {
    backend.delta_net(std::get<DeltaLayer>(block.mixer), batch, projected, mixed);
  }
  backend.matmul(*block.mixer_out, Operand::plain(mixed), residual, Write::Add, batch.phase);

  const Rows gate_then_up = project(*block.ffn_in, block.ffn_norm, residual, batch.phase);
  backend.matmul(*block.ffn_out, Operand::swiglu(gate_then_up), residual, Write::Add, batch.phase);
}

std::shared_ptr<Buffer> Decoder::lend_host_logits(int rows) {
  constexpr size_t kMostBuffers = 4;
  if (rows == 0 || rows > kMostTentativeTokens) return nullptr;
  for (const auto& buffer : host_logits_) {
    if (buffer.use_count() == 1) return buffer;
  }
  if (host_logits_.size() == kMostBuffers) return nullptr;
  Buffer pinned = backend_->allocate_on_host(sizeof(float) * kMostTentativeTokens * shape_.vocabulary, true);
  const auto outlived_by_backend = [backend = backend_](Buffer* buffer) { delete buffer; };
  return host_logits_.emplace_back(new Buffer(std::move(pinned)), outlived_by_backend);
}

void Decoder::release_scratch() {
  for (Scratch* scratch : {&projected_, &mixed_, &joined_}) *scratch = {};
  for (auto& memory : pass_memory_) memory.clear();
  aside_ = {};
}

void Decoder::park() {
  parked_ = true;
  weights_.park();
  backend_->release_scratch();
  release_scratch();
  for (const auto& pool : {page_pool_, state_pool_, undo_pool_}) pool->trim();
}

void Decoder::unpark() {
  if (!parked_) return;
  weights_.unpark();
  backend_->synchronize();
  parked_ = false;
}

size_t Decoder::state_bytes_in_use() const {
  return page_pool_->blocks_in_use() * page_pool_->block_bytes() +
         state_pool_->blocks_in_use() * state_pool_->block_bytes();
}

}  // namespace pflash
