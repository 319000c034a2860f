#include "model/block_pool.h"

#include <algorithm>

namespace pflash {

constexpr size_t kSlabBytes = 64 << 20;  // device allocations are slow, so small blocks come many at a time

static size_t stride_of(size_t bytes) { return round_up<size_t>(std::max<size_t>(bytes, 1), 256); }

BlockPool::BlockPool(std::vector<Part> parts, Use use) : parts_(std::move(parts)), use_(use) {
  for (const Part& part : parts_) block_bytes_ += part.bytes;
  per_slab_ = std::clamp<size_t>(kSlabBytes / stride_of(block_bytes_), 1, 64);
}

std::shared_ptr<BlockPool> BlockPool::create(std::vector<Part> parts, Use use) {
  std::shared_ptr<BlockPool> pool(new BlockPool(std::move(parts), use));
  for (const Part& part : pool->parts_) part.backend->watch(pool);
  return pool;
}

// The oldest slabs fill first, so that the newest can be freed.
BlockPool::Block BlockPool::take() {
  const uint64_t full = ~uint64_t{0} >> (64 - per_slab_);
  const auto is_open = [&](const Slab& slab) { return slab.taken != full; };
  std::unique_lock lock(mutex_);
  while ((first_open_ = std::find_if(first_open_, slabs_.end(), is_open)) == slabs_.end()) {
    lock.unlock();  // allocating may trim this pool
    std::vector<Buffer> memory;
    for (const Part& part : parts_) memory.push_back(part.backend->allocate(per_slab_ * stride_of(part.bytes), use_));
    lock.lock();
    const auto added = slabs_.insert(slabs_.end(), {std::move(memory)});
    if (first_open_ == slabs_.end()) first_open_ = added;
  }
  const auto slab = first_open_;
  const int index = __builtin_ctzll(~slab->taken);
  slab->taken |= uint64_t{1} << index;
  ++in_use_;
  lock.unlock();
  Block block(new uint8_t*[parts_.size()], [pool = shared_from_this(), slab, index](uint8_t** addresses) {
    delete[] addresses;
    const std::lock_guard guard(pool->mutex_);
    slab->taken &= ~(uint64_t{1} << index);
    pool->first_open_ = pool->slabs_.begin();
    --pool->in_use_;
  });
  for (size_t part = 0; part < parts_.size(); ++part) {
    block[part] = slab->parts[part].get() + index * stride_of(parts_[part].bytes);
  }
  return block;
}

void BlockPool::make_private(Block& block) {
  if (block.use_count() == 1) return;
  Block own = take();
  for (size_t part = 0; part < parts_.size(); ++part)
    parts_[part].backend->copy(own[part], block[part], parts_[part].bytes);
  block = std::move(own);
}

void BlockPool::trim() {
  const std::lock_guard guard(mutex_);
  slabs_.remove_if([](const Slab& slab) { return slab.taken == 0; });
  first_open_ = slabs_.begin();
  idle_on_host_.clear();
}

std::shared_ptr<uint8_t[]> BlockPool::take_on_host(size_t blocks, bool pinned) {
  Backend& backend = *parts_.front().backend;
  if (blocks != 1 || pinned) return backend.allocate_on_host(blocks * block_bytes_, pinned);
  std::list<Buffer> taken;  // a node of the idle list, so that giving it back cannot fail
  if (const std::lock_guard guard(mutex_); !idle_on_host_.empty()) {
    taken.splice(taken.end(), idle_on_host_, idle_on_host_.begin());
  }
  if (taken.empty()) taken.push_back(backend.allocate_on_host(block_bytes_, false));
  uint8_t* data = taken.front().get();
  return {data, [pool = shared_from_this(), taken = std::move(taken)](uint8_t*) mutable {
            const std::lock_guard guard(pool->mutex_);
            pool->idle_on_host_.splice(pool->idle_on_host_.begin(), taken);
          }};
}

// Visits the slice's piece of each part with its back end, its address there, its place in the slice and its size.
template <class Visit>
void BlockPool::for_each_piece(const Block& block, Slice slice, Visit visit) const {
  size_t part_start = 0;
  for (size_t part = 0; part < parts_.size(); part_start += parts_[part++].bytes) {
    const size_t first = std::max(slice.start, part_start);
    const size_t end = std::min(slice.start + slice.bytes, part_start + parts_[part].bytes);
    if (first < end) visit(*parts_[part].backend, block[part] + (first - part_start), first - slice.start, end - first);
  }
}

void BlockPool::download(uint8_t* to, const Block& from, Slice slice) const {
  for_each_piece(from, slice, [to](Backend& backend, uint8_t* piece, size_t at, size_t bytes) {
    backend.download(to + at, piece, bytes);
  });
}

void BlockPool::upload(const Block& to, const uint8_t* from, Slice slice) const {
  for_each_piece(to, slice, [from](Backend& backend, uint8_t* piece, size_t at, size_t bytes) {
    backend.upload(piece, from + at, bytes);
  });
}

void BlockPool::zero(const Block& block) const {
  for (size_t part = 0; part < parts_.size(); ++part) parts_[part].backend->zero(block[part], parts_[part].bytes);
}

void BlockPool::synchronize() const {
  for (const Part& part : parts_) part.backend->synchronize();
}

}  // namespace pflash
