// The decoder's side of speculation: taking tokens back, and the multi-token-prediction block.
#include <algorithm>
#include <utility>

#include "model/batch.h"
#include "model/decoder.h"

namespace pflash {

Rows Decoder::undo_rows(uint8_t* memory, int count, int block) const {
  const auto* net = std::get_if<DeltaLayer>(&blocks_[block].mixer);
  if (!memory || !net) return {};
  const TensorType type = backend_->activation_type();
  return {memory + blocks_[block].undo_offset, type, count, net->shape.projected_width(),
          static_cast<int>(undo_row_bytes_ / row_bytes(type, 1))};
}

// Only the recurrence runs again, from the state before the feed and the projections that the pass kept.
void Decoder::rewind(Sequence& sequence, int length) {
  sequence.require_settled();
  require(sequence.page_pool_ == page_pool_, "the sequence is another model's");
  require(sequence.undo_.length >= 0 && sequence.undo_.length < length && length <= sequence.length_,
          "only a part of the last tentative feed can be taken back");
  Sequence::Undo undo = std::exchange(sequence.undo_, {});
  if (length == sequence.length_) return;
  if (undo.state) {
    const int count = length - undo.length;
    sequence.state_ = std::move(undo.state);
    state_pool_->make_private(sequence.state_);
    BatchBuilder builder;
    builder.add(std::vector<int>(count), undo.length, {}, sequence.state_.get());
    const Batch batch = builder.upload(*backend_, aside_.tables, Phase::Decode);
    for (int block = 0; block < block_count(); ++block) {
      if (const auto* net = std::get_if<DeltaLayer>(&blocks_[block].mixer)) {
        const Rows unused = mixed_.activations(*backend_, count, blocks_[block].mixer_out->columns());
        backend_->delta_net(*net, batch, undo_rows(undo.rows.get(), count, block), unused);
      }
    }
    if (predictor_) {
      const int width = shape_.width;
      const Rows residual{undo.rows.get() + kMostTentativeTokens * undo_row_bytes(), TensorType::F32, count, width,
                          width};
      backend_->shift_rows({output_norm_, shape_.epsilon}, batch, residual, joined_.floats(*backend_, count, width));
    }
  }
  sequence.length_ = length;
  sequence.pages_.resize(ceil_div(length, kPageTokens));
}

Decoder::Predictor Decoder::load_predictor(const TensorMap& tensors, Offsets& next) {
  require(output_ && std::holds_alternative<AttentionShape>(shape_.predictor->mixer),
          "a prediction block needs attention, and the output head");
  const int width = shape_.width;
  return {load_block(tensors, "next.", *shape_.predictor, next),
          weights_.vector(tensors, "next.token_norm", width),
          weights_.vector(tensors, "next.hidden_norm", width),
          weights_.vector(tensors, "next.output_norm", width),
          weights_.matrix(tensors, "next.token_in", width, width),
          weights_.matrix(tensors, "next.hidden_in", width, width)};
}

// It overwrites `hidden`.
Rows Decoder::join(const Batch& batch, Rows hidden) {
  const Rows joined = joined_.floats(*backend_, hidden.count, hidden.width);
  project(*predictor_->hidden_in, predictor_->hidden_norm, hidden, batch.phase, joined);
  backend_->embed(*embedding_, batch, hidden);
  backend_->matmul(*predictor_->token_in, Operand::normed(hidden, predictor_->token_norm, shape_.epsilon), joined,
                   Write::Add, batch.phase);
  return joined;
}

void Decoder::follow_trunk(const Batch& batch, Rows residual) {
  const Block& block = predictor_->block;
  const Rows hidden = projected_.floats(*backend_, residual.count, residual.width);
  backend_->shift_rows({output_norm_, shape_.epsilon}, batch, residual, hidden);
  const Rows projected = project(*block.mixer_in, block.mixer_norm, join(batch, hidden), batch.phase);
  backend_->attention(std::get<AttentionLayer>(block.mixer), batch, projected, {});
}

// Its keys and values go past the sequence's end, where the next pass overwrites them.
std::vector<int> Decoder::predict(Sequence& sequence, int token, int count) {
  require_loaded();
  require(predicts() && sequence.page_pool_ == page_pool_, "the sequence's model has no prediction block");
  require(token >= 0 && token < shape_.vocabulary && count >= 0, "a token id is outside the vocabulary");
  Backend& backend = *backend_;
  sequence.prepare(count);
  const Rows hidden = aside_.residual.floats(backend, 1, shape_.width);
  const Rows unused = aside_.last_rows.floats(backend, 1, shape_.width);
  const Rows logits = aside_.logits.values.floats(backend, 1, shape_.vocabulary);
  backend.copy(hidden.data, sequence.state_.get(), hidden.width * sizeof(float));

  std::vector<float> values(logits.width);
  std::vector<int> guesses;
  for (int step = 0; step < count; ++step) {
    BatchBuilder builder;
    builder.add({token}, sequence.length_ + step, sequence.pages_, hidden.data);
    const Batch batch = builder.upload(backend, aside_.tables, Phase::Decode);
    const Rows residual = join(batch, hidden);
    run_mixer(predictor_->block, batch, residual);
    run_ffn(predictor_->block, batch, residual);
    project(*output_, predictor_->output_norm, residual, batch.phase, logits);
    backend.shift_rows({predictor_->output_norm, shape_.epsilon}, batch, residual, unused);  // into `hidden`
    backend.download(values.data(), logits.data, values.size() * sizeof(float));
    guesses.push_back(token = static_cast<int>(std::max_element(values.begin(), values.end()) - values.begin()));
  }
  return guesses;
}

}  // namespace pflash
