#include "model/sequence.h"

namespace pflash {

void Sequence::require_settled() const { require(!in_pass_, "the sequence is in a pass that has not finished"); }

Sequence Sequence::fork() const {
  require_settled();
  return *this;
}

void Sequence::spill() {
  require_settled();
  if (!state_) return;
  auto host = std::make_shared<std::vector<uint8_t>>(state_pool_->block_bytes());
  state_pool_->backend().download(host->data(), state_.get(), host->size());
  spilled_state_ = std::move(host);
  state_.reset();
}

void Sequence::prepare(int tokens) {
  require_settled();
  const size_t pages = ceil_div(length_ + tokens, kPageTokens);
  while (pages_.size() < pages) pages_.push_back(page_pool_->take());
  for (size_t page = length_ / kPageTokens; page < pages; ++page) page_pool_->make_private(pages_[page]);

  const size_t state_bytes = state_pool_->block_bytes();
  if (state_) {
    state_pool_->make_private(state_);
  } else if (state_bytes > 0) {
    BlockPool::Block state = state_pool_->take();
    if (spilled_state_) {
      state_pool_->backend().upload(state.get(), spilled_state_->data(), state_bytes);
    } else {
      state_pool_->backend().zero(state.get(), state_bytes);
    }
    state_ = std::move(state);
    spilled_state_.reset();
  }
}

}  // namespace pflash
