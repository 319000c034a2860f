#include "model/decoder.h"

#include <algorithm>
#include <utility>

namespace pflash {

Decoder::Decoder(const Placement& placement, DecoderShape shape, const TensorMap& tensors) : shape_(std::move(shape)) {
  require(shape_.loaded_layers >= 0 && static_cast<size_t>(shape_.loaded_layers) <= shape_.layers.size(),
          "the model has fewer layers than are to be loaded");
  require(placement.backends.size() == placement.starts.size() + 1, "every stage needs a back end");
  require(placement.host_blocks == 0 || placement.host, "blocks on the host need a back end there");
  require(placement.starts.empty() || !shape_.is_indivisible(),
          "a model whose layers share keys and values, or have inputs of their own, cannot be split over devices");
  require(std::is_partitioned(shape_.layers.begin(), shape_.layers.end(), [](auto& layer) { return !layer.borrows(); }),
          "only the last layers can borrow keys and values");
  require(!shape_.draft || !(shape_.predictor || shape_.is_indivisible()),
          "a draft cannot go with a prediction block, nor with layers that share keys and values");
  int first = 0;
  for (size_t index = 0; index < placement.backends.size(); ++index) {
    const int end = index < placement.starts.size() ? placement.starts[index] : block_count();
    require(placement.starts.empty() || (first < end && end <= block_count()), "every stage needs a block");
    const Stage::Place place{placement.backends[index], std::exchange(first, end), end, placement.host,
                             std::min(end, placement.host_blocks)};
    stages_.push_back(std::make_unique<Stage>(place, shape_, tensors));
  }

  const auto pool = [&](size_t (Stage::*bytes)() const, Use use) {
    std::vector<BlockPool::Part> parts;
    for (const auto& stage : stages_) parts.push_back({stage->backend(), (*stage.*bytes)()});
    return BlockPool::create(std::move(parts), use);
  };
  page_pool_ = pool(&Stage::page_bytes, Use::Kv);
  state_pool_ = pool(&Stage::state_bytes, Use::State);
}

std::vector<int> Decoder::stage_ends() const {
  std::vector<int> ends;
  for (const auto& stage : stages_) ends.push_back(stage->end_block());
  return ends;
}

size_t Decoder::state_bytes_in_use() const {
  return page_pool_->blocks_in_use() * page_pool_->block_bytes() +
         state_pool_->blocks_in_use() * state_pool_->block_bytes();
}

std::shared_ptr<Buffer> Decoder::lend_host_logits(int rows) {
  constexpr size_t kMostBuffers = 4;
  constexpr int kMostRows = 16;
  if (rows == 0 || rows > kMostRows) return nullptr;
  for (const auto& buffer : host_logits_) {
    if (buffer.use_count() == 1) return buffer;
  }
  if (host_logits_.size() == kMostBuffers) return nullptr;
  const std::shared_ptr<Backend> backend = stages_.back()->backend();
  Buffer pinned = backend->allocate_on_host(sizeof(float) * kMostRows * shape_.vocabulary, true);
  const auto outlived_by_backend = [backend](Buffer* buffer) { delete buffer; };
  return host_logits_.emplace_back(new Buffer(std::move(pinned)), outlived_by_backend);
}

void Decoder::hand_over(Backend& source, Rows from, Backend& destination, Rows to) {
  if (source.only_counts()) return;
  const size_t bytes = sizeof(float) * from.count * from.width;
  if (handed_over_.size() < bytes) handed_over_.resize(bytes);
  source.download(handed_over_.data(), from.data, bytes);
  destination.upload(to.data, handed_over_.data(), bytes);
}

void Decoder::synchronize() {
  for (const auto& stage : stages_) stage->backend()->synchronize();
}

void Decoder::park() {
  parked_ = true;
  for (const auto& stage : stages_) stage->park();
  for (const auto& pool : {page_pool_, state_pool_}) pool->trim();
}

void Decoder::unpark() {
  if (!parked_) return;
  for (const auto& stage : stages_) stage->unpark();
  synchronize();
  parked_ = false;
}

std::vector<std::vector<int>> Decoder::predict(const std::vector<Lead>& leads, int count) {
  require_loaded();
  require(predicts(), "the model has no prediction block or draft");
  require(!leads.empty() && count > 0, "there is nothing to predict");
  const int last = static_cast<int>(stages_.size()) - 1;
  std::vector<StageLead> on_stage;
  for (const auto& [sequence, token] : leads) {
    require(sequence && sequence->page_pool_ == page_pool_, "the sequence is another model's");
    require(token >= 0 && token < shape_.vocabulary, "a token id is outside the vocabulary");
    sequence->require_settled();
    sequence->make_room(sequence->length_, shape_.draft ? shape_.draft->block_rows : count);
    on_stage.push_back({sequence->pages_on(last), sequence->state_ ? sequence->state_[last] : nullptr,
                        sequence->length_, sequence->lags_, token});
  }
  return stages_[last]->predict(on_stage, count);
}

}  // namespace pflash
