#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "model/block_pool.h"
#include "model/insert.h"
#include "model/transit.h"

namespace pflash {

// Everything a decoder remembers about the tokens so far: KV pages, and recurrent state, which includes the keys and
// values of the layers that have a window.
class Sequence {
 public:
  Sequence(std::shared_ptr<BlockPool> pages, std::shared_ptr<BlockPool> states)
      : page_pool_(std::move(pages)), state_pool_(std::move(states)) {}

  int length() const { return length_; }

  // A snapshot, which is itself a sequence. It shares all memory with this one until either is extended.
  Sequence fork() const;
  // Moves the recurrent state to the host, and the KV pages if asked. The next pass brings them back, if nobody has.
  // A call moves up to `most_bytes` of each, and returns whether all has arrived. The sequence stays usable meanwhile.
  bool spill(bool pinned, bool pages_too, size_t most_bytes = SIZE_MAX);
  bool bring_back(size_t most_bytes = SIZE_MAX);
  bool has_state_on_device() const { return state_ != nullptr; }
  bool is_on_host() const { return spilled_pages_ != nullptr; }
  // A snapshot of the first `length` tokens. Recurrent state cannot be wound back, so it needs a model without any.
  Sequence prefix(int length) const;

  // For saving and restoring, a sequence is a list of blocks: its KV pages, then its recurrent state if it has one.
  int block_count() const;
  size_t block_bytes(int block) const;
  void read_block(int block, BlockPool::Slice slice, uint8_t* host) const;
  // They are saved beside the blocks.
  const Lags& lags() const { return lags_; }
  void restore_lags(Lags lags) { lags_ = std::move(lags); }
  // Gives an empty sequence a length, and blocks that must then all be written.
  void start_restoring(int length);
  void write_block(int block, BlockPool::Slice slice, const uint8_t* host);

  // On the device and on the host together. What the sequences share counts once.
  static size_t bytes_held(const std::vector<std::shared_ptr<Sequence>>& sequences);

 private:
  friend class Decoder;
  friend class Pass;

  bool is_page(int block) const { return block < static_cast<int>(pages_.size()); }

  std::vector<uint8_t*> pages_on(int stage) const;
  // For `tokens` more from `position` on, in memory that no fork shares. A failure leaves the sequence as it was.
  void make_room(int position, int tokens);
  void require_settled() const;
  void require_within(int block, BlockPool::Slice slice) const;
  // Each goes on with the transit, or begins it in place of another. Once that has ended, it is returned.
  std::optional<Transit> send_to_host(const std::shared_ptr<BlockPool>& pool, std::vector<BlockPool::Block> blocks,
                                      bool pinned, size_t most_bytes);
  std::optional<Transit> fetch(const std::shared_ptr<BlockPool>& pool, size_t blocks,
                               const std::shared_ptr<uint8_t[]>& host, size_t most_bytes);

  std::shared_ptr<BlockPool> page_pool_, state_pool_;
  std::vector<BlockPool::Block> pages_;
  BlockPool::Block state_;
  std::shared_ptr<uint8_t[]> spilled_state_, spilled_pages_;  // never written once they are here
  std::optional<Transit> transit_;
  Lags lags_;
  int length_ = 0;
  int tokens_in_passes_ = 0;  // while there are any, the layers are at different positions
};

}  // namespace pflash
