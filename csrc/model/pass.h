#pragma once

#include <map>
#include <memory>
#include <vector>

#include "model/decoder.h"

namespace pflash {

struct Feed {
  std::shared_ptr<Sequence> sequence;
  std::vector<int> tokens;
  int logit_rows;          // logits are returned for this many of the last tokens
  bool tentative = false;  // the sequence gets only those that Pass::keep gives it
  // In prefill, and in order. They replace the tokens that they cover, and may begin or end outside the feed.
  std::vector<Insert> inserts = {};
};

// One forward pass over a ragged batch. It can stop between blocks while other passes run. Its sequences can be used
// again once it has finished; if it is abandoned, continue from a fork taken before it.
class Pass {
 public:
  // With a `leader`, a prefill of one sequence, this is the next piece of that sequence. It must stay behind the
  // leader, and so can have one stage while the leader has another.
  Pass(std::shared_ptr<Decoder> decoder, std::vector<Feed> feeds, Phase phase, const Pass* leader = nullptr);

  // Before it starts, a decode pass on the drawing's back end takes its tokens from there, in place of its feeds' own.
  void take_tokens(const Drawing& drawing);
  // Starts the blocks before `block` that have not run yet, and returns their output. Blocks that borrow their keys
  // and values run only if logits were asked for.
  Rows run_until(int block);
  // The same, and then the first half of `block`.
  void run_through_mixer(int block);
  // Starts the rest, as far as it changes the sequences or gives logits. A GPU may still be at work when this returns.
  DeviceLogits finish();
  // After that, gives the sequences of some tentative feeds, by index, their first so many tokens. It can be called
  // again for more, and the sequences can be forked in between.
  void keep(const std::map<int, int>& counts);

  int logit_rows() const { return logit_rows_; }
  const Batch& batch() const { return batch_; }
  Decoder& decoder() const { return *decoder_; }

 private:
  void validate(const Pass* leader) const;
  // Drops those that lie outside the feed, and puts placeholders under the others.
  void take_inserts(Feed& feed) const;
  void place_inserts();
  void prepare(const Feed& feed, int position);
  Stage& stage() const { return *decoder_->stages_[stage_]; }
  // Takes the stage's memory in place of the one's before, and brings the residual along.
  void enter(int stage);
  // Runs of neighbouring rows, as the first and the count.
  std::vector<std::pair<int, int>> logit_runs() const;
  void store_last_block();
  void compute_logits(Rows last_rows, Rows logits);
  void replay(int block, const std::function<void()>& work);

  std::shared_ptr<Decoder> decoder_;
  std::vector<Feed> feeds_;
  std::vector<int> positions_;  // of each feed's first token
  Phase phase_;
  int rows_ = 0, logit_rows_ = 0, stage_ = 0;
  // The block to run. -1 is the embedding, and past the last the pass has finished.
  std::shared_ptr<int> next_block_ = std::make_shared<int>(-1);
  std::shared_ptr<const int> leaders_block_;
  bool is_mixed_ = false;     // the next block's first half has run
  bool is_replayed_ = false;  // from the back ends' recordings

  // On the present stage.
  std::shared_ptr<Stage::PassMemory> memory_;  // null once finished
  Batch batch_{};
  Rows residual_{}, features_{};  // a draft's features are the sum of its taps so far

  // What `keep` needs of each stage, if a feed is tentative.
  struct Trace {
    std::shared_ptr<Stage::PassMemory> memory;
    uint8_t* kept_rows;
    Rows residual;
  };
  std::vector<Trace> traces_;
};

}  // namespace pflash
