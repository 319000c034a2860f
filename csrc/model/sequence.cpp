#include "model/sequence.h"

#include <algorithm>
#include <unordered_set>

namespace pflash {

void Sequence::require_settled() const {
  require(tokens_in_passes_ == 0, "the sequence is in a pass that has not finished");
}

Sequence Sequence::fork() const {
  require_settled();
  Sequence copy = *this;
  if (!spilled_pages_) copy.pages_.resize(ceil_div(length_, kPageTokens));  // guesses may have reached further
  return copy;
}

void Sequence::spill(bool pinned, bool pages_too) {
  require_settled();
  if (pages_too && !pages_.empty()) {
    pages_.resize(ceil_div(length_, kPageTokens));
    const size_t bytes = page_pool_->block_bytes();
    Buffer host = page_pool_->allocate_on_host(pages_.size(), pinned);
    for (size_t page = 0; page < pages_.size(); ++page) {
      page_pool_->download(host.get() + page * bytes, pages_[page]);
    }
    spilled_pages_ = std::move(host);
    pages_.clear();
  }
  if (!state_) return;
  Buffer host = state_pool_->allocate_on_host(1, pinned);
  state_pool_->download(host.get(), state_);
  spilled_state_ = std::move(host);
  state_.reset();
}

Sequence Sequence::prefix(int length) const {
  require(length >= 0 && length <= length_, "the prefix is longer than the sequence");
  require(length == length_ || state_pool_->block_bytes() == 0, "recurrent state cannot be wound back");
  require(!spilled_pages_, "the sequence's pages are on the host");
  Sequence shorter = fork();
  shorter.length_ = length;
  shorter.lags_.erase(shorter.lags_.upper_bound(length), shorter.lags_.end());
  shorter.pages_.resize(ceil_div(length, kPageTokens));
  return shorter;
}

int Sequence::block_count() const {
  require(!spilled_pages_, "the sequence's pages are on the host");
  return static_cast<int>(pages_.size()) + (state_ || spilled_state_);
}

size_t Sequence::block_bytes(int block) const {
  require(block >= 0 && block < block_count(), "the sequence has no such block");
  return (is_page(block) ? page_pool_ : state_pool_)->block_bytes();
}

void Sequence::read_block(int block, uint8_t* host) const {
  require_settled();
  const size_t bytes = block_bytes(block);
  if (is_page(block)) {
    page_pool_->download(host, pages_[block]);
  } else if (state_) {
    state_pool_->download(host, state_);
  } else {
    std::copy_n(spilled_state_.get(), bytes, host);
  }
}

void Sequence::start_restoring(int length) {
  require(length_ == 0 && length > 0, "only an empty sequence can be restored");
  require_settled();
  make_room(0, length);
  length_ = length;
}

void Sequence::write_block(int block, const uint8_t* host) {
  require(block >= 0 && block < block_count(), "the sequence has no such block");
  const BlockPool::Block& target = is_page(block) ? pages_[block] : state_;
  require(target.use_count() == 1, "a block that is shared or spilled cannot be written");
  (is_page(block) ? page_pool_ : state_pool_)->upload(target, host);
}

size_t Sequence::bytes_held(const std::vector<std::shared_ptr<Sequence>>& sequences) {
  std::unordered_set<const void*> seen{nullptr};
  size_t bytes = 0;
  const auto count = [&](const void* block, const BlockPool& pool) {
    if (seen.insert(block).second) bytes += pool.block_bytes();
  };
  for (const auto& sequence : sequences) {
    require(sequence != nullptr, "a sequence is missing");
    for (const auto& page : sequence->pages_) count(page.get(), *sequence->page_pool_);
    count(sequence->state_.get(), *sequence->state_pool_);
    count(sequence->spilled_state_.get(), *sequence->state_pool_);
  }
  return bytes;
}

void Sequence::bring_back() {
  if (spilled_pages_) {
    const size_t bytes = page_pool_->block_bytes();
    std::vector<BlockPool::Block> pages(ceil_div(length_, kPageTokens));
    for (auto& page : pages) page = page_pool_->take();
    for (size_t page = 0; page < pages.size(); ++page) {
      page_pool_->upload(pages[page], spilled_pages_.get() + page * bytes);
    }
    page_pool_->synchronize();  // pinned memory is read after the call returns
    pages_ = std::move(pages);
    spilled_pages_.reset();
  }

  if (state_ || state_pool_->block_bytes() == 0) return;
  BlockPool::Block state = state_pool_->take();
  if (spilled_state_) {
    state_pool_->upload(state, spilled_state_.get());
    state_pool_->synchronize();
  } else {
    state_pool_->zero(state);
  }
  state_ = std::move(state);
  spilled_state_.reset();
}

std::vector<uint8_t*> Sequence::pages_on(int stage) const {
  std::vector<uint8_t*> addresses;
  for (const BlockPool::Block& page : pages_) addresses.push_back(page[stage]);
  return addresses;
}

void Sequence::make_room(int position, int tokens) {
  bring_back();
  const size_t pages = ceil_div(position + tokens, kPageTokens);
  while (pages_.size() < pages) pages_.push_back(page_pool_->take());
  for (size_t page = position / kPageTokens; page < pages; ++page) page_pool_->make_private(pages_[page]);
  if (state_) state_pool_->make_private(state_);
}

}  // namespace pflash
