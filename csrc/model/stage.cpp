#include "model/stage.h"

#include <algorithm>

namespace pflash {

constexpr int kShortPassRows = 512;

Stage::Stage(Place place, const DecoderShape& shape, const TensorMap& tensors)
    : place_(std::move(place)), shape_(shape), weights_(backend()), shuttle_(backend()) {
  const int width = shape_.width;
  const bool is_last = place_.end_block == shape_.loaded_layers, has_predictor = is_last && shape_.predictor;
  if (is_last) output_norm_ = weights_.optional_vector(tensors, "output_norm", width);
  const bool is_tied = tensors.count("output_norm") && !tensors.count("output");
  const Fp8Use head = shape_.fp8.for_head();
  const bool has_draft = is_last && shape_.draft;
  if (place_.first_block == 0 || has_predictor || has_draft || (is_last && is_tied)) {
    embedding_ = weights_.matrix(tensors, "embedding", shape_.vocabulary, width, is_tied ? head : Fp8Use{});
  }
  frequencies_ = weights_.vector(tensors, "frequencies", Weights::size_of(tensors, "frequencies"));
  if (output_norm_) output_ = is_tied ? embedding_ : weights_.matrix(tensors, "output", shape_.vocabulary, width, head);

  if (has_predictor) state_floats_ = round_up<size_t>(width, 64);
  for (int index = place_.first_block; index < place_.end_block; ++index) {
    blocks_.push_back(
        load_block(tensors, std::to_string(index) + ".", shape_.layers[index], index < place_.hosted_end));
  }
  if (shape_.input_width) layer_inputs_.emplace(*backend(), weights_, shape_, tensors);
  stack_delta_nets();
  if (has_predictor) predictor_ = load_predictor(tensors);
  if (shape_.draft) taps_.emplace(weights_, tensors, shape_, place_.first_block, place_.end_block);
  if (has_draft)
    draft_.emplace(*backend(), weights_, tensors, shape_, BlockDraft::Shared{embedding_, output_, page_bytes_});
}

Stage::Block Stage::load_block(const TensorMap& tensors, const std::string& prefix, const LayerShape& layer,
                               bool is_hosted) {
  Block block{};
  std::visit([&](auto shape) { block.mixer = load_mixer(tensors, prefix, shape); }, layer.mixer);
  const int width = shape_.width;
  const int projected_width = std::visit([](auto shape) { return shape.projected_width(); }, layer.mixer);
  const int mixed_width = std::visit([](auto shape) { return shape.mixed_width(); }, layer.mixer);
  const bool recurrent = std::holds_alternative<DeltaShape>(layer.mixer);
  const Fp8Use mixer = recurrent ? shape_.fp8.for_delta_net() : shape_.fp8.for_block();
  block.kept_offset = kept_row_bytes_;
  if (recurrent) kept_row_bytes_ += row_bytes(backend()->activation_type(), round_up(projected_width, 64));
  // Experts are most of a mixture, and few of them are read for a token. So its mixers stay, which every token reads.
  const bool is_whole = is_hosted && !experts_of(layer.feed_forward);
  const auto projection = [&](Projection::Side side, int rows, int columns) {
    const Projection::Spec spec{prefix, side, rows, columns, shape_.epsilon, mixer};
    return std::make_unique<Projection>(is_whole ? place_.host : backend(), spec, tensors);
  };
  block.mixer_in = projection(Projection::Side::In, projected_width, width);
  block.mixer_out = projection(Projection::Side::Out, width, mixed_width);
  const FeedForward::Spec spec{prefix, layer.feed_forward, width, shape_.epsilon, shape_.fp8};
  block.feed_forward = std::make_unique<FeedForward>(is_hosted ? place_.host : backend(), spec, tensors);
  if (is_whole) block.hosted = {block.mixer_in.get(), block.mixer_out.get()};
  if (is_hosted) block.hosted.push_back(block.feed_forward.get());
  for (const BlockPart* part : block.hosted) shuttle_.pin(*part);
  return block;
}

AttentionLayer Stage::load_mixer(const TensorMap& tensors, const std::string& prefix, AttentionShape shape) {
  backend()->check(shape);
  const std::string frequencies = shape.window ? "window_frequencies" : "frequencies";
  if (Weights::size_of(tensors, frequencies) != shape.rotary_size / 2) throw Error("wrong size: " + frequencies);
  if (shape.window && !window_frequencies_) {
    window_frequencies_ = weights_.vector(tensors, frequencies, shape.rotary_size / 2);
  }
  const auto plane_of = [&](TensorType type) {
    require(type == TensorType::F16 || type == TensorType::BF16 || type == TensorType::Q8_0 || type == TensorType::Q4_0,
            "the KV cache cannot have that type");
    require(!is_quantised(type) || shape.head_size % kGroup == 0,
            "a quantised KV cache needs a head size that is a multiple of 32");
    return KvPlane{type, 0, row_bytes(type, shape.head_size)};
  };
  AttentionLayer layer{shape,
                       weights_.optional_vector(tensors, prefix + "bias", shape.projected_width()),
                       weights_.optional_vector(tensors, prefix + "query_norm", shape.head_size),
                       weights_.optional_vector(tensors, prefix + "key_norm", shape.head_size),
                       shape.window ? window_frequencies_ : frequencies_,
                       shape_.epsilon,
                       plane_of(shape_.key_type),
                       plane_of(shape_.value_type)};
  place_planes(layer);
  return layer;
}

void Stage::place_planes(AttentionLayer& layer) {
  const AttentionShape& shape = layer.shape;
  if (!shape.stores()) {
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
      const auto* lender = std::get_if<AttentionLayer>(&block->mixer);
      if (!lender || lender->shape.window != shape.window) continue;
      require(lender->shape.kv_heads == shape.kv_heads && lender->shape.head_size == shape.head_size,
              "a layer borrows keys and values of another shape");
      layer.keys = lender->keys, layer.values = lender->values;
      return;
    }
    throw Error("a layer borrows keys and values that no layer before it has");
  }
  const size_t tokens = size_t{1} * shape.kv_heads * kPageTokens;
  const size_t bytes = (layer.keys.token_bytes + layer.values.token_bytes) * tokens;
  layer.keys.offset = shape.window ? state_bytes() : page_bytes_;
  layer.values.offset = layer.keys.offset + layer.keys.token_bytes * tokens;
  if (!shape.window) {
    page_bytes_ += bytes;
    return;
  }
  require(shape.window > 0 && (!ring_.window || (ring_.window == shape.window && ring_.page_bytes == bytes)),
          "the layers that have a window must be alike");
  ring_ = {shape.window, bytes};
  state_floats_ += ring_.pages() * bytes / sizeof(float);
}

DeltaLayer Stage::load_mixer(const TensorMap& tensors, const std::string& prefix, DeltaShape shape) {
  backend()->check(shape);
  const size_t offset = state_floats_;
  state_floats_ += shape.state_floats();
  return {shape,
          weights_.vector(tensors, prefix + "convolution", shape.taps * shape.channels()),
          weights_.vector(tensors, prefix + "decay_rate", shape.value_heads),
          weights_.vector(tensors, prefix + "decay_bias", shape.value_heads),
          weights_.vector(tensors, prefix + "state_norm", shape.value_size),
          shape_.epsilon,
          offset};
}

void Stage::apply(const Block& block, const BlockPart& part, Rows in, Rows out, Phase phase,
                  const Shuttle::Parts& next) {
  const bool is_hosted = std::count(block.hosted.begin(), block.hosted.end(), &part);
  is_hosted ? shuttle_.apply(part, next, in, out, phase, projected_) : part.apply(in, out, phase, projected_);
}

Rows Stage::project(const Block& block, Rows residual, Phase phase, Rows out) {
  if (!out.data) out = projected_.activations(*backend(), residual.count, block.mixer_in->rows());
  apply(block, *block.mixer_in, residual, out, phase);
  return out;
}

Rows Stage::project(const Matrix& weights, const float* norm, Rows residual, Phase phase, Rows out) {
  backend()->matmul(weights, Operand::normed(residual, norm, shape_.epsilon), out, Write::Replace, phase);
  return out;
}

Rows Stage::mix(const Block& block, const Batch& batch, Rows projected, const Windows* windows) {
  Backend& backend = *place_.backend;
  const Rows mixed = mixed_.activations(backend, projected.count, block.mixer_out->columns());
  if (const auto* attention = std::get_if<AttentionLayer>(&block.mixer)) {
    attention->shape.window ? windows->attend(backend, *attention, projected, mixed)
                            : backend.attention(*attention, batch, projected, mixed);
  } else {
    backend.delta_net(std::get<DeltaLayer>(block.mixer), batch, projected, mixed);
  }
  return mixed;
}

void Stage::store_mixer(int index, const Batch& batch, Rows residual, PassMemory& memory) {
  const Block& block = blocks_[index - place_.first_block];
  const Rows projected = project(block, residual, batch.phase);
  const auto* attention = std::get_if<AttentionLayer>(&block.mixer);
  if (attention && !attention->shape.window) return backend()->attention(*attention, batch, projected, {});
  mix(block, batch, projected, &memory.windows);
}

void Stage::run_mixer(const Block& block, const Batch& batch, Rows residual, Rows kept, const Windows* windows) {
  const Rows mixed = mix(block, batch, project(block, residual, batch.phase, kept), windows);
  apply(block, *block.mixer_out, mixed, residual, batch.phase);
}

void Stage::run_mixer(int index, const Batch& batch, Rows residual, PassMemory& memory, uint8_t* kept_rows) {
  if (layer_inputs_ && index == 0)
    memory.layer_inputs = layer_inputs_->make(batch, residual, memory.inputs, projected_);
  const Block& block = blocks_[index - place_.first_block];
  run_mixer(block, batch, residual, kept_projection(block, kept_rows, residual.count), &memory.windows);
}

void Stage::run_ffn(int index, const Batch& batch, Rows residual, const PassMemory& memory) {
  const Block* block = &blocks_[index - place_.first_block];
  const Shuttle::Parts none;
  apply(*block, *block->feed_forward, residual, residual, batch.phase,
        index + 1 < place_.end_block ? block[1].hosted : none);
  if (layer_inputs_) layer_inputs_->add(index, memory.layer_inputs, residual, batch.phase, projected_, mixed_);
}

void Stage::compute_logits(Rows last_rows, Rows logits, Phase phase) {
  project(*output_, output_norm_, last_rows, phase, logits);
  if (shape_.logit_cap > 0) backend()->cap_softly(shape_.logit_cap, logits);
}

std::shared_ptr<Stage::PassMemory> Stage::lend_memory(Phase phase, int rows) {
  auto& all = pass_memory_[phase == Phase::Decode ? 0 : rows <= kShortPassRows ? 1 : 2];
  const auto idle = std::find_if(all.begin(), all.end(), [](auto& memory) { return memory.use_count() == 1; });
  return idle != all.end() ? *idle : all.emplace_back(std::make_shared<PassMemory>());
}

void Stage::release_scratch() {
  for (Scratch* scratch : {&projected_, &mixed_, &joined_}) *scratch = {};
  for (auto& memory : pass_memory_) memory.clear();
  *aside_ = {};
  if (draft_) draft_->release_scratch();
  shuttle_.release_scratch();
}

template <class Visit>
void Stage::for_each_weights(Visit visit) {
  visit(weights_);
  const auto visit_block = [&](const Block& block) {
    visit(block.mixer_in->weights()), visit(block.mixer_out->weights()), visit(block.feed_forward->weights());
  };
  std::for_each(blocks_.begin(), blocks_.end(), visit_block);
  if (predictor_) visit_block(predictor_->block);
}

void Stage::park() {
  for_each_weights([](const Weights& weights) { weights.park(); });
  backend()->release_scratch();
  release_scratch();
}

void Stage::unpark() {
  for_each_weights([](const Weights& weights) { weights.unpark(); });
}

}  // namespace pflash
