// Blocks on their way to the host or back. They go a slice at a time, so that the device can do other work in between.
#pragma once

#include <algorithm>

#include "model/block_pool.h"

namespace pflash {

struct Transit {
  std::shared_ptr<BlockPool> pool;
  std::vector<BlockPool::Block> blocks;
  std::shared_ptr<uint8_t[]> host;  // where they lie end to end
  bool is_to_host;
  size_t moved = 0;

  // Returns whether all has arrived.
  bool advance(size_t most_bytes) {
    const size_t size = pool->block_bytes(), total = blocks.size() * size;
    for (const size_t end = moved + std::min(most_bytes, total - moved); moved < end;) {
      const BlockPool::Slice slice{moved % size, std::min(size - moved % size, end - moved)};
      is_to_host ? pool->download(host.get() + moved, blocks[moved / size], slice)
                 : pool->upload(blocks[moved / size], host.get() + moved, slice);
      moved += slice.bytes;
    }
    pool->synchronize();  // pinned memory is read after an upload returns
    return moved == total;
  }
};

}  // namespace pflash
