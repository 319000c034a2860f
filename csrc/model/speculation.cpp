// A stage's side of speculation: keeping tentative tokens, and the multi-token-prediction block.
#include <cstring>

#include "model/batch.h"
#include "model/stage.h"

namespace pflash {

Rows Stage::kept_projection(const Block& block, uint8_t* kept_rows, int count) const {
  const auto* net = std::get_if<DeltaLayer>(&block.mixer);
  if (!kept_rows || !net) return {};
  const TensorType type = backend()->activation_type();
  return {kept_rows + block.kept_offset, type, count, net->shape.projected_width(),
          static_cast<int>(kept_row_bytes_ / row_bytes(type, 1))};
}

void Stage::stack_delta_nets() {
  for (const Block& block : blocks_) {
    if (const auto* net = std::get_if<DeltaLayer>(&block.mixer)) delta_nets_.layers.push_back(*net);
  }
  for (const DeltaLayer& net : delta_nets_.layers) {
    require(std::memcmp(&net.shape, &delta_nets_.layers[0].shape, sizeof(DeltaShape)) == 0, "the delta nets differ");
  }
  const size_t bytes = sizeof(DeltaLayer) * delta_nets_.layers.size();
  delta_nets_on_device_ = backend()->allocate(bytes, Use::Weights);
  backend()->upload(delta_nets_on_device_.get(), delta_nets_.layers.data(), bytes);
  delta_nets_.on_device = reinterpret_cast<DeltaLayer*>(delta_nets_on_device_.get());
}

// Only the recurrence runs again, from the projections that the pass kept.
void Stage::advance(const std::vector<Span>& spans, uint8_t* kept_rows, Rows residual) {
  Backend& backend = *place_.backend;
  if (!delta_nets_.layers.empty()) {
    Span* on_device = aside_->tables.reserve<Span>(backend, spans.size());
    backend.upload(on_device, spans.data(), sizeof(Span) * spans.size());
    const int stride = static_cast<int>(kept_row_bytes_ / row_bytes(backend.activation_type(), 1));
    const int width = stride / static_cast<int>(delta_nets_.layers.size());
    backend.advance_states(delta_nets_, {Phase::Decode, spans, {on_device, nullptr, nullptr}},
                           {kept_rows, backend.activation_type(), residual.count, width, stride});
  }
  if (!predictor_) return;
  const Rows last_rows = aside_->residual.floats(backend, static_cast<int>(spans.size()), residual.width);
  BatchBuilder builder;
  int filled = 0;
  for (const Span& span : spans) {
    backend.copy(last_rows.row<float>(filled++), residual.row<float>(span.first_row + span.rows - 1),
                 sizeof(float) * residual.width);
    builder.add({0}, 0, {}, span.recurrent);
  }
  backend.shift_rows({output_norm_, shape_.epsilon}, builder.upload(backend, aside_->tables, Phase::Decode), last_rows,
                     joined_.floats(backend, filled, residual.width));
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

void Stage::follow_trunk(const Batch& batch, Rows residual, Rows features) {
  if (draft_) return draft_->store(batch, features, projected_);
  const Block& block = predictor_->block;
  const Rows hidden = projected_.floats(*backend(), residual.count, residual.width);
  backend()->shift_rows({output_norm_, shape_.epsilon}, batch, residual, hidden);
  const Rows projected = project(block, join(batch, hidden), batch.phase);
  backend()->attention(std::get<AttentionLayer>(block.mixer), batch, projected, {});
}

// Its keys and values go past each sequence's end, where the next pass overwrites them.
std::vector<std::vector<int>> Stage::predict(const std::vector<StageLead>& leads, int count) {
  if (draft_) return draft_->guess(leads);
  Backend& backend = *place_.backend;
  const int rows = static_cast<int>(leads.size());
  const Rows hidden = aside_->residual.floats(backend, rows, shape_.width);
  const Rows unused = aside_->last_rows.floats(backend, rows, shape_.width);
  DeviceLogits logits(place_.backend, {aside_, &aside_->logits}, rows, shape_.vocabulary);
  for (int row = 0; row < rows; ++row)
    backend.copy(hidden.row<float>(row), leads[row].state, hidden.width * sizeof(float));

  std::vector<std::vector<int>> guesses(rows);
  for (int step = 0; step < count; ++step) {
    BatchBuilder builder;
    for (int row = 0; row < rows; ++row) {
      const StageLead& lead = leads[row];
      builder.add({step ? guesses[row].back() : lead.token}, lead.position + step, lead.pages, hidden.row<float>(row),
                  lead.lags);
    }
    const Batch batch = builder.upload(backend, aside_->tables, Phase::Decode);
    const Rows residual = join(batch, hidden);
    run_mixer(predictor_->block, batch, residual);
    predictor_->block.feed_forward->apply(residual, residual, batch.phase, projected_);
    project(*output_, predictor_->output_norm, residual, batch.phase, logits.rows());
    backend.shift_rows({predictor_->output_norm, shape_.epsilon}, batch, residual, unused);  // into `hidden`
    const std::vector<int> best = logits.best();
    for (int row = 0; row < rows; ++row) guesses[row].push_back(best[row]);
  }
  return guesses;
}

}  // namespace pflash
