#pragma once

#include <vector>

#include "model/block_pool.h"

namespace pflash {

// Collects the spans of a batch on the host.
class BatchBuilder {
 public:
  void add(const std::vector<int>& tokens, int position, const std::vector<BlockPool::Block>& pages, void* recurrent);
  // The batch is valid until `memory` is used again.
  Batch upload(Backend& backend, Scratch& memory, Phase phase) const;

 private:
  std::vector<Span> spans_;
  std::vector<RowInfo> rows_;
  std::vector<uint8_t*> pages_;
};

}  // namespace pflash
