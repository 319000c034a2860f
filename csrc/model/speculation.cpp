// A stage's side of speculation: taking tokens back, and the multi-token-prediction block.
#include <algorithm>

#include "model/batch.h"
#include "model/stage.h"

namespace pflash {

Rows Stage::kept_projection(const Block& block, uint8_t* undo_rows, int count) const {
  const auto* net = std::get_if<DeltaLayer>(&block.mixer);
  if (!undo_rows || !net) return {};
  const TensorType type = backend()->activation_type();
  return {undo_rows + block.undo_offset, type, count, net->shape.projected_width(),
          static_cast<int>(undo_row_bytes_ / row_bytes(type, 1))};
}

// Only the recurrence runs again, from the state before the feed and the projections that the pass kept.
void Stage::redo(uint8_t* state, uint8_t* undo, int position, int count) {
  BatchBuilder builder;
  builder.add(std::vector<int>(count), position, {}, state);
  const Batch batch = builder.upload(*backend(), aside_.tables, Phase::Decode);
  for (const Block& block : blocks_) {
    if (const auto* net = std::get_if<DeltaLayer>(&block.mixer)) {
      const Rows unused = mixed_.activations(*backend(), count, block.mixer_out->columns());
      backend()->delta_net(*net, batch, kept_projection(block, undo, count), unused);
    }
  }
  if (!predictor_) return;
  const int width = shape_.width;
  const Rows residual{undo + kMostTentativeTokens * undo_row_bytes_, TensorType::F32, count, width, width};
  backend()->shift_rows({output_norm_, shape_.epsilon}, batch, residual, joined_.floats(*backend(), count, width));
}

Stage::Predictor Stage::load_predictor(const TensorMap& tensors) {
  const auto* attention = std::get_if<AttentionShape>(&shape_.predictor->mixer);
  require(output_ && attention && !attention->window,
          "a prediction block needs attention to all tokens, and the output head");
  const int width = shape_.width;
  return {load_block(tensors, "next.", *shape_.predictor, false),
          weights_.vector(tensors, "next.token_norm", width),
          weights_.vector(tensors, "next.hidden_norm", width),
          weights_.vector(tensors, "next.output_norm", width),
          weights_.matrix(tensors, "next.token_in", width, width),
          weights_.matrix(tensors, "next.hidden_in", width, width)};
}

// It overwrites `hidden`.
Rows Stage::join(const Batch& batch, Rows hidden) {
  const Rows joined = joined_.floats(*backend(), hidden.count, hidden.width);
  project(*predictor_->hidden_in, predictor_->hidden_norm, hidden, batch.phase, joined);
  backend()->embed(*embedding_, batch, hidden);
  backend()->matmul(*predictor_->token_in, Operand::normed(hidden, predictor_->token_norm, shape_.epsilon), joined,
                    Write::Add, batch.phase);
  return joined;
}

void Stage::follow_trunk(const Batch& batch, Rows residual) {
  const Block& block = predictor_->block;
  const Rows hidden = projected_.floats(*backend(), residual.count, residual.width);
  backend()->shift_rows({output_norm_, shape_.epsilon}, batch, residual, hidden);
  const Rows projected = project(*block.mixer_in, block.mixer_norm, join(batch, hidden), batch.phase);
  backend()->attention(std::get<AttentionLayer>(block.mixer), batch, projected, {});
}

// Its keys and values go past the sequence's end, where the next pass overwrites them.
std::vector<int> Stage::predict(const std::vector<uint8_t*>& pages, const uint8_t* state, int position,
                                const Lags& lags, int token, int count) {
  Backend& backend = *place_.backend;
  const Rows hidden = aside_.residual.floats(backend, 1, shape_.width);
  const Rows unused = aside_.last_rows.floats(backend, 1, shape_.width);
  const Rows logits = aside_.logits.values.floats(backend, 1, shape_.vocabulary);
  backend.copy(hidden.data, state, hidden.width * sizeof(float));

  std::vector<float> values(logits.width);
  std::vector<int> guesses;
  for (int step = 0; step < count; ++step) {
    BatchBuilder builder;
    builder.add({token}, position + step, pages, hidden.data, lags);
    const Batch batch = builder.upload(backend, aside_.tables, Phase::Decode);
    const Rows residual = join(batch, hidden);
    run_mixer(predictor_->block, batch, residual);
    predictor_->block.feed_forward->add_to(residual, batch.phase, projected_);
    project(*output_, predictor_->output_norm, residual, batch.phase, logits);
    backend.shift_rows({predictor_->output_norm, shape_.epsilon}, batch, residual, unused);  // into `hidden`
    backend.download(values.data(), logits.data, values.size() * sizeof(float));
    guesses.push_back(token = static_cast<int>(std::max_element(values.begin(), values.end()) - values.begin()));
  }
  return guesses;
}

}  // namespace pflash
