#pragma once

#include <memory>
#include <vector>

#include "model/decoder.h"

namespace pflash {

struct Feed {
  std::shared_ptr<Sequence> sequence;
  std::vector<int> tokens;
  int logit_rows;          // logits are returned for this many of the last tokens
  bool tentative = false;  // Decoder::rewind can take some of them back
};

// One forward pass over a ragged batch. It can stop between blocks while other passes run. Its sequences can be used
// again once it has finished; if it is abandoned, continue from a fork taken before it.
class Pass {
 public:
  Pass(std::shared_ptr<Decoder> decoder, std::vector<Feed> feeds, Phase phase);

  // Runs the blocks before `block` that have not run yet, and returns the input of `block`.
  Rows run_until(int block);
  // The same, and then the first half of `block`.
  void run_through_mixer(int block);
  // Starts the rest. A GPU may still be at work when this returns.
  DeviceLogits finish();

  int logit_rows() const { return logit_rows_; }
  const Batch& batch() const { return batch_; }
  Decoder& decoder() const { return *decoder_; }

 private:
  void validate(Phase phase) const;
  void prepare(const Feed& feed);
  void keep_for_rewinding();
  void compute_logits(Rows last_rows, Rows logits);

  std::shared_ptr<Decoder> decoder_;
  std::vector<Feed> feeds_;
  std::shared_ptr<Decoder::PassMemory> memory_;  // null once finished
  Batch batch_{};
  Rows residual_{};
  uint8_t* undo_rows_ = nullptr;  // if a feed is tentative and the model has recurrent state
  int logit_rows_ = 0;
  int next_block_ = -1;    // -1 is the embedding
  bool is_mixed_ = false;  // the next block's first half has run
};

}  // namespace pflash
