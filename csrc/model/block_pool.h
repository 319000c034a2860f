#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "core/backend.h"

namespace pflash {

// Reference-counted device blocks of one size. A block returns to the pool when its last owner drops it. It has a part
// on each stage's back end; on the host the parts lie end to end, as one stage would have them.
class BlockPool : public Reclaimable, public std::enable_shared_from_this<BlockPool> {
 public:
  struct Part {
    std::shared_ptr<Backend> backend;
    size_t bytes;
  };
  using Block = std::shared_ptr<uint8_t*[]>;  // the address of each part
  // Of a block as it lies on the host.
  struct Slice {
    size_t start, bytes;
  };

  static std::shared_ptr<BlockPool> create(std::vector<Part> parts, Use use);

  Block take();
  // Copy on write: afterwards the caller is the only owner of `block`.
  void make_private(Block& block);
  // Frees the slabs that no block is taken from, and the idle blocks on the host.
  void trim() override;

  // The memory of a single block is used again. Fresh memory takes several times as long to fill, and what is freed
  // stays with the allocating thread's arena.
  std::shared_ptr<uint8_t[]> take_on_host(size_t blocks, bool pinned);
  void download(uint8_t* to, const Block& from, Slice slice) const;
  void upload(const Block& to, const uint8_t* from, Slice slice) const;
  void zero(const Block& block) const;
  void synchronize() const;

  size_t block_bytes() const { return block_bytes_; }
  size_t blocks_in_use() const { return in_use_; }

 private:
  struct Slab {
    std::vector<Buffer> parts;
    uint64_t taken = 0;  // a bit per block
  };

  BlockPool(std::vector<Part> parts, Use use);
  template <class Visit>
  void for_each_piece(const Block& block, Slice slice, Visit visit) const;

  std::vector<Part> parts_;
  Use use_;
  size_t block_bytes_ = 0, per_slab_;
  std::mutex mutex_;  // any thread may drop a block
  std::list<Slab> slabs_;
  std::list<Slab>::iterator first_open_ = slabs_.end();  // all before it are full
  std::list<Buffer> idle_on_host_;
  std::atomic<size_t> in_use_{0};
};

}  // namespace pflash
