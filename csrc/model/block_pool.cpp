#include "model/block_pool.h"

#include <algorithm>

namespace pflash {

constexpr size_t kSlabBytes = 64 << 20;  // device allocations are slow, so small blocks come many at a time

BlockPool::Block BlockPool::take() {
  std::unique_lock lock(mutex_);
  if (idle_.empty()) {
    const size_t stride = round_up<size_t>(std::max<size_t>(block_bytes_, 1), 256);
    const size_t count = std::clamp<size_t>(kSlabBytes / stride, 1, 64);
    idle_.reserve(total_ + count);  // so that returning a block cannot throw
    uint8_t* slab = slabs_.emplace_back(backend_->allocate(count * stride)).get();
    for (size_t index = count; index-- > 0;) idle_.push_back(slab + index * stride);
    total_ += count;
  }
  uint8_t* data = idle_.back();
  idle_.pop_back();
  lock.unlock();
  return Block(data, [pool = shared_from_this()](uint8_t* returned) {
    const std::lock_guard guard(pool->mutex_);
    pool->idle_.push_back(returned);
  });
}

void BlockPool::make_private(Block& block) {
  if (block.use_count() == 1) return;
  Block own = take();
  backend_->copy(own.get(), block.get(), block_bytes_);
  block = std::move(own);
}

size_t BlockPool::blocks_in_use() const {
  const std::lock_guard guard(mutex_);
  return total_ - idle_.size();
}

}  // namespace pflash
