#include "model/sequence.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace pflash {

void Sequence::require_settled() const {
  require(tokens_in_passes_ == 0, "the sequence is in a pass that has not finished");
}

Sequence Sequence::fork() const {
  require_settled();
  Sequence copy = *this;
  copy.transit_.reset();
  if (!spilled_pages_) copy.pages_.resize(ceil_div(length_, kPageTokens));  // guesses may have reached further
  return copy;
}

std::optional<Transit> Sequence::send_to_host(const std::shared_ptr<BlockPool>& pool,
                                              std::vector<BlockPool::Block> blocks, bool pinned, size_t most_bytes) {
  if (!(transit_ && transit_->is_to_host && transit_->pool == pool)) {
    auto host = pool->take_on_host(blocks.size(), pinned);
    transit_ = Transit{pool, std::move(blocks), std::move(host), true};
  }
  return transit_->advance(most_bytes) ? std::exchange(transit_, std::nullopt) : std::nullopt;
}

std::optional<Transit> Sequence::fetch(const std::shared_ptr<BlockPool>& pool, size_t blocks,
                                       const std::shared_ptr<uint8_t[]>& host, size_t most_bytes) {
  if (!(transit_ && transit_->host == host)) {
    std::vector<BlockPool::Block> taken(blocks);
    for (auto& block : taken) block = pool->take();
    transit_ = Transit{pool, std::move(taken), host, false};
  }
  return transit_->advance(most_bytes) ? std::exchange(transit_, std::nullopt) : std::nullopt;
}

bool Sequence::spill(bool pinned, bool pages_too, size_t most_bytes) {
  require_settled();
  if (pages_too && !pages_.empty()) {
    pages_.resize(ceil_div(length_, kPageTokens));
    const auto arrived = send_to_host(page_pool_, pages_, pinned, most_bytes);
    if (!arrived) return false;
    spilled_pages_ = arrived->host;
    pages_.clear();
  }
  if (!state_) return true;
  const auto arrived = send_to_host(state_pool_, {state_}, pinned, most_bytes);
  if (arrived) spilled_state_ = arrived->host, state_.reset();
  return arrived.has_value();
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

void Sequence::require_within(int block, BlockPool::Slice slice) const {
  require(slice.start <= block_bytes(block) && slice.bytes <= block_bytes(block) - slice.start,
          "the slice lies outside its block");
}

void Sequence::read_block(int block, BlockPool::Slice slice, uint8_t* host) const {
  require_settled();
  require_within(block, slice);
  if (is_page(block)) {
    page_pool_->download(host, pages_[block], slice);
  } else if (state_) {
    state_pool_->download(host, state_, slice);
  } else {
    std::copy_n(spilled_state_.get() + slice.start, slice.bytes, host);
  }
}

void Sequence::start_restoring(int length) {
  require(length_ == 0 && length > 0, "only an empty sequence can be restored");
  require_settled();
  make_room(0, length);
  length_ = length;
}

void Sequence::write_block(int block, BlockPool::Slice slice, const uint8_t* host) {
  require_within(block, slice);
  const BlockPool::Block& target = is_page(block) ? pages_[block] : state_;
  require(target.use_count() == 1, "a block that is shared or spilled cannot be written");
  (is_page(block) ? page_pool_ : state_pool_)->upload(target, host, slice);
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

bool Sequence::bring_back(size_t most_bytes) {
  if (transit_ && transit_->is_to_host) transit_.reset();  // what it has moved is about to change
  if (spilled_pages_) {
    auto arrived = fetch(page_pool_, ceil_div(length_, kPageTokens), spilled_pages_, most_bytes);
    if (!arrived) return false;
    pages_ = std::move(arrived->blocks);
    spilled_pages_.reset();
  }
  if (spilled_state_) {
    const auto arrived = fetch(state_pool_, 1, spilled_state_, most_bytes);
    if (!arrived) return false;
    state_ = arrived->blocks[0];
    spilled_state_.reset();
  } else if (!state_ && state_pool_->block_bytes() > 0) {
    BlockPool::Block state = state_pool_->take();
    state_pool_->zero(state);
    state_ = std::move(state);
  }
  return true;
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
