#include "model/pass.h"

#include <algorithm>
#include <set>

#include "model/batch.h"

namespace pflash {
namespace {

constexpr int kFewLogitRows = 8;  // up to here the decode kernel beats expanding the output matrix
constexpr int kShortPassRows = 512;

}  // namespace

Pass::Pass(std::shared_ptr<Decoder> decoder, std::vector<Feed> feeds, Phase phase)
    : decoder_(std::move(decoder)), feeds_(std::move(feeds)) {
  validate(phase);
  int rows = 0;
  BatchBuilder builder;
  for (const Feed& feed : feeds_) {
    prepare(feed);
    builder.add(feed.tokens, feed.sequence->length_, feed.sequence->pages_, feed.sequence->state_.get());
    rows += static_cast<int>(feed.tokens.size());
    logit_rows_ += feed.logit_rows;
  }

  auto& all_memory = decoder_->pass_memory_[phase == Phase::Decode ? 0 : rows <= kShortPassRows ? 1 : 2];
  const auto idle = std::find_if(all_memory.begin(), all_memory.end(), [](auto& m) { return m.use_count() == 1; });
  memory_ = idle != all_memory.end() ? *idle : all_memory.emplace_back(std::make_shared<Decoder::PassMemory>());
  Backend& backend = *decoder_->backend_;
  residual_ = memory_->residual.floats(backend, rows, decoder_->shape_.width);
  if (std::any_of(feeds_.begin(), feeds_.end(), [](const Feed& feed) { return feed.sequence->undo_.state; })) {
    undo_rows_ = memory_->undo_rows.reserve<uint8_t>(backend, std::max<size_t>(1, rows * decoder_->undo_row_bytes()));
  }
  batch_ = builder.upload(backend, memory_->tables, phase);
  for (const Feed& feed : feeds_) feed.sequence->in_pass_ = true;
}

// Holding on to the state makes the sequence go on in a copy.
void Pass::prepare(const Feed& feed) {
  Sequence& sequence = *feed.sequence;
  sequence.require_settled();
  sequence.undo_ = {};
  if (feed.tentative) {
    sequence.bring_back();
    sequence.undo_ = {sequence.length_, sequence.state_, sequence.state_ ? decoder_->undo_pool_->take() : nullptr};
  }
  sequence.prepare(static_cast<int>(feed.tokens.size()));
}

void Pass::keep_for_rewinding() {
  Backend& backend = *decoder_->backend_;
  const size_t bytes = decoder_->undo_row_bytes();
  for (size_t index = 0; index < feeds_.size(); ++index) {
    const Span& span = batch_.spans[index];
    if (uint8_t* kept = feeds_[index].sequence->undo_.rows.get()) {
      backend.copy(kept, undo_rows_ + span.first_row * bytes, span.rows * bytes);
      backend.copy(kept + kMostTentativeTokens * bytes, residual_.row<float>(span.first_row),
                   sizeof(float) * span.rows * residual_.width);
    }
  }
}

void Pass::validate(Phase phase) const {
  decoder_->require_loaded();
  require(!feeds_.empty(), "a pass needs at least one sequence");
  std::set<const Sequence*> seen;
  for (const Feed& feed : feeds_) {
    require(feed.sequence && feed.sequence->page_pool_ == decoder_->page_pool_, "the sequence is another model's");
    require(seen.insert(feed.sequence.get()).second, "a sequence appears twice in one pass");
    require(!feed.tokens.empty(), "every sequence of a pass needs at least one token");
    require(feed.logit_rows >= 0 && feed.logit_rows <= static_cast<int>(feed.tokens.size()),
            "logits were asked for more rows than there are tokens");
    require(!feed.tentative || (phase == Phase::Decode && feed.tokens.size() <= kMostTentativeTokens),
            "only a few decoded tokens can be tentative");
    require(feed.logit_rows == 0 || decoder_->output_, "the model was loaded without its output head");
    for (const int token : feed.tokens) {
      require(token >= 0 && token < decoder_->shape_.vocabulary, "a token id is outside the vocabulary");
    }
  }
}

Rows Pass::run_until(int block) {
  require(memory_ != nullptr, "the pass has finished");
  decoder_->require_loaded();
  require(block >= std::max(next_block_ + is_mixed_, 0) && block <= decoder_->block_count(),
          "the block is behind the pass, or past the model");
  for (; next_block_ < block; ++next_block_) {
    if (next_block_ < 0) {
      decoder_->backend_->embed(*decoder_->embedding_, batch_, residual_);
    } else {
      if (!is_mixed_) run_through_mixer(next_block_);
      decoder_->run_ffn(decoder_->blocks_[next_block_], batch_, residual_);
      is_mixed_ = false;
    }
  }
  return residual_;
}

void Pass::run_through_mixer(int block) {
  require(block < decoder_->block_count(), "the block is past the model");
  run_until(block);
  decoder_->run_mixer(decoder_->blocks_[block], batch_, residual_,
                      decoder_->undo_rows(undo_rows_, residual_.count, block));
  is_mixed_ = true;
}

void Pass::compute_logits(Rows last_rows, Rows logits) {
  Backend& backend = *decoder_->backend_;
  int filled = 0;
  for (size_t index = 0; index < feeds_.size(); ++index) {
    const Span& span = batch_.spans[index];
    const int count = feeds_[index].logit_rows;
    backend.copy(last_rows.row<float>(filled), residual_.row<float>(span.first_row + span.rows - count),
                 sizeof(float) * count * residual_.width);
    filled += count;
  }
  backend.matmul(*decoder_->output_, Operand::normed(last_rows, decoder_->output_norm_, decoder_->shape_.epsilon),
                 logits, Write::Replace, logit_rows_ <= kFewLogitRows ? Phase::Decode : batch_.phase);
}

DeviceLogits Pass::finish() {
  require(memory_ != nullptr, "the pass has finished");
  decoder_->require_loaded();
  Backend& backend = *decoder_->backend_;
  const Rows last_rows = memory_->last_rows.floats(backend, logit_rows_, residual_.width);
  DeviceLogits logits(decoder_->backend_, {memory_, &memory_->logits}, logit_rows_, decoder_->shape_.vocabulary);
  const auto work = [&] {
    run_until(decoder_->block_count());
    if (logit_rows_ > 0) compute_logits(last_rows, logits.rows());
    if (decoder_->predicts()) decoder_->follow_trunk(batch_, residual_);
  };

  if (batch_.phase == Phase::Decode && next_block_ < 0) {
    std::vector<uintptr_t> key{reinterpret_cast<uintptr_t>(memory_.get()), undo_rows_ != nullptr};
    for (const Feed& feed : feeds_) key.insert(key.end(), {feed.tokens.size(), static_cast<size_t>(feed.logit_rows)});
    backend.replay(key, work);
  } else {
    work();
  }
  keep_for_rewinding();

  for (const Feed& feed : feeds_) {
    feed.sequence->length_ += static_cast<int>(feed.tokens.size());
    feed.sequence->in_pass_ = false;
  }
  memory_.reset();
  return logits;
}

}  // namespace pflash
