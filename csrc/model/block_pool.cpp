#include "model/block_pool.h"

#include <algorithm>

namespace pflash {

constexpr size_t kSlabBytes = 64 << 20;  // device allocations are slow, so small blocks come many at a time

BlockPool::BlockPool(std::shared_ptr<Backend> backend, size_t block_bytes, Use use)
    : backend_(std::move(backend)),
      use_(use),
      block_bytes_(block_bytes),
      stride_(round_up<size_t>(std::max<size_t>(block_bytes, 1), 256)),
      per_slab_(std::clamp<size_t>(kSlabBytes / stride_, 1, 64)) {}

std::shared_ptr<BlockPool> BlockPool::create(std::shared_ptr<Backend> backend, size_t block_bytes, Use use) {
  std::shared_ptr<BlockPool> pool(new BlockPool(std::move(backend), block_bytes, use));
  pool->backend_->watch(pool);
  return pool;
}

// The oldest slabs fill first, so that the newest can be freed.
BlockPool::Block BlockPool::take() {
  const uint64_t full = ~uint64_t{0} >> (64 - per_slab_);
  const auto is_open = [&](const Slab& slab) { return slab.taken != full; };
  std::unique_lock lock(mutex_);
  while ((first_open_ = std::find_if(first_open_, slabs_.end(), is_open)) == slabs_.end()) {
    lock.unlock();  // allocating may trim this pool
    Buffer memory = backend_->allocate(per_slab_ * stride_, use_);
    lock.lock();
    const auto added = slabs_.insert(slabs_.end(), {std::move(memory)});
    if (first_open_ == slabs_.end()) first_open_ = added;
  }
  const auto slab = first_open_;
  const int index = __builtin_ctzll(~slab->taken);
  slab->taken |= uint64_t{1} << index;
  ++in_use_;
  lock.unlock();
  return Block(slab->memory.get() + index * stride_, [pool = shared_from_this(), slab, index](uint8_t*) {
    const std::lock_guard guard(pool->mutex_);
    slab->taken &= ~(uint64_t{1} << index);
    pool->first_open_ = pool->slabs_.begin();
    --pool->in_use_;
  });
}

void BlockPool::make_private(Block& block) {
  if (block.use_count() == 1) return;
  Block own = take();
  backend_->copy(own.get(), block.get(), block_bytes_);
  block = std::move(own);
}

void BlockPool::trim() {
  const std::lock_guard guard(mutex_);
  slabs_.remove_if([](const Slab& slab) { return slab.taken == 0; });
  first_open_ = slabs_.begin();
}

}  // namespace pflash
