#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/backend.h"

namespace pflash {

// Reference-counted device blocks of one size. A block returns to the pool when its last owner drops it.
class BlockPool : public std::enable_shared_from_this<BlockPool> {
 public:
  using Block = std::shared_ptr<uint8_t>;

  BlockPool(std::shared_ptr<Backend> backend, size_t block_bytes)
      : backend_(std::move(backend)), block_bytes_(block_bytes) {}

  Block take();
  // Copy on write: afterwards the caller is the only owner of `block`.
  void make_private(Block& block);

  Backend& backend() const { return *backend_; }
  size_t block_bytes() const { return block_bytes_; }
  size_t blocks_in_use() const;

 private:
  std::shared_ptr<Backend> backend_;
  size_t block_bytes_;
  mutable std::mutex mutex_;  // any thread may drop a block
  std::vector<Buffer> slabs_;
  std::vector<uint8_t*> idle_;
  size_t total_ = 0;
};

}  // namespace pflash
