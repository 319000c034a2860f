// The one decoder: a list of stages, and the memory of the sequences that pass through them.
#pragma once

#include <memory>
#include <vector>

#include "model/sequence.h"
#include "model/stage.h"

namespace pflash {

struct Placement {
  std::vector<std::shared_ptr<Backend>> backends;  // one for each stage
  std::vector<int> starts;                         // the first block of each stage but the first
  std::shared_ptr<Backend> host;                   // a CPU, which keeps the experts, or else all matrices, of the first
  int host_blocks = 0;                             // so many blocks
};

// A sequence, and the token that follows it.
using Lead = std::pair<std::shared_ptr<Sequence>, int>;

class Decoder {
 public:
  Decoder(const Placement& placement, DecoderShape shape, const TensorMap& tensors);

  Sequence new_sequence() const { return Sequence(page_pool_, state_pool_); }

  const DecoderShape& shape() const { return shape_; }
  int block_count() const { return shape_.loaded_layers; }
  std::vector<int> stage_ends() const;
  // A drafter has only this stage.
  Stage& first_stage() const { return *stages_.front(); }
  size_t kv_bytes_per_token() const { return page_pool_->block_bytes() / kPageTokens; }
  size_t recurrent_bytes() const { return state_pool_->block_bytes(); }
  size_t state_bytes_in_use() const;
  size_t pages_in_use() const { return page_pool_->blocks_in_use(); }
  size_t states_in_use() const { return state_pool_->blocks_in_use(); }
  // Host memory that logits arrive in quickly. Null if there are too many rows, or too many such buffers are held.
  std::shared_ptr<Buffer> lend_host_logits(int rows);
  void synchronize();
  // Frees the matrices and whatever else no sequence needs. No pass can run until `unpark` has succeeded.
  void park();
  void unpark();

  bool predicts() const { return stages_.back()->predicts(); }
  // Guesses at the tokens that follow each lead: `count` by the prediction block, or a draft's whole block. The
  // sequences stay as they are.
  std::vector<std::vector<int>> predict(const std::vector<Lead>& leads, int count);

 private:
  friend class Pass;

  void require_loaded() const { require(!parked_, "the model is parked"); }
  // Through the host, which works between any two devices. It costs little beside the work of a stage.
  void hand_over(Backend& source, Rows from, Backend& destination, Rows to);

  DecoderShape shape_;
  std::vector<std::unique_ptr<Stage>> stages_;
  std::shared_ptr<BlockPool> page_pool_, state_pool_;
  std::vector<std::shared_ptr<Buffer>> host_logits_;
  std::vector<uint8_t> handed_over_;
  bool parked_ = false;
};

}  // namespace pflash
