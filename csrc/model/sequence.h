#pragma once

#include <memory>
#include <vector>

#include "model/block_pool.h"

namespace pflash {

// Everything a decoder remembers about the tokens so far: KV pages and recurrent state.
class Sequence {
 public:
  Sequence(std::shared_ptr<BlockPool> pages, std::shared_ptr<BlockPool> states)
      : page_pool_(std::move(pages)), state_pool_(std::move(states)) {}

  int length() const { return length_; }

  // A snapshot, which is itself a sequence. It shares all memory with this one until either is extended.
  Sequence fork() const;
  // Moves the recurrent state to the host. The next pass brings it back.
  void spill();

 private:
  friend class Pass;

  // Makes room for `tokens` more in memory that no fork shares. A failure leaves the sequence as it was.
  void prepare(int tokens);
  void require_settled() const;

  std::shared_ptr<BlockPool> page_pool_, state_pool_;
  std::vector<BlockPool::Block> pages_;
  BlockPool::Block state_;
  std::shared_ptr<const std::vector<uint8_t>> spilled_state_;
  int length_ = 0;
  bool in_pass_ = false;  // the layers are at different positions
};

}  // namespace pflash
