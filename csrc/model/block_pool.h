#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "core/backend.h"

namespace pflash {

// Reference-counted device blocks of one size. A block returns to the pool when its last owner drops it.
class BlockPool : public Reclaimable, public std::enable_shared_from_this<BlockPool> {
 public:
  using Block = std::shared_ptr<uint8_t>;

  static std::shared_ptr<BlockPool> create(std::shared_ptr<Backend> backend, size_t block_bytes, Use use);

  Block take();
  // Copy on write: afterwards the caller is the only owner of `block`.
  void make_private(Block& block);
  // Frees the slabs that no block is taken from.
  void trim() override;

  Backend& backend() const { return *backend_; }
  size_t block_bytes() const { return block_bytes_; }
  size_t blocks_in_use() const { return in_use_; }

 private:
  struct Slab {
    Buffer memory;
    uint64_t taken = 0;  // a bit per block
  };

  BlockPool(std::shared_ptr<Backend> backend, size_t block_bytes, Use use);

  std::shared_ptr<Backend> backend_;
  Use use_;
  size_t block_bytes_, stride_, per_slab_;
  std::mutex mutex_;  // any thread may drop a block
  std::list<Slab> slabs_;
  std::list<Slab>::iterator first_open_ = slabs_.end();  // all before it are full
  std::atomic<size_t> in_use_{0};
};

}  // namespace pflash
