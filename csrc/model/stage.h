// A run of a decoder's blocks on one back end. A block is pre-norm: a mixer (attention or gated delta net), and then a
// feed-forward network.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "model/block_draft.h"
#include "model/feed_forward.h"
#include "model/insert.h"
#include "model/layer_inputs.h"
#include "model/logits.h"
#include "model/projection.h"
#include "model/shape.h"
#include "model/shuttle.h"
#include "model/windows.h"

namespace pflash {

// Weight names:
//   embedding, frequencies, and window_frequencies if some layers have a window
//   output_norm and output (a drafter has neither; tied models have no `output`)
//   after N.: those in projection.h, feed_forward.h and layer_inputs.h
//   attention: N.bias, N.query_norm, N.key_norm, all optional
//   delta net: N.convolution, N.decay_rate, N.decay_bias, N.state_norm
//   an optional multi-token-prediction block: an attention block with N = next, and next.token_norm, next.token_in,
//   next.hidden_norm, next.hidden_in, next.output_norm
// The first stage has the embedding. The last has the output head, and the prediction block or a draft's layers.
class Stage {
 public:
  struct Place {
    std::shared_ptr<Backend> backend;
    int first_block, end_block;
    std::shared_ptr<Backend> host;  // of the blocks before `hosted_end`: their experts, or all their matrices
    int hosted_end;
  };

  // What a pass must keep while another one runs.
  struct PassMemory {
    Scratch residual, tables, last_rows, kept_rows, inputs, features;
    Windows windows;
    Rows layer_inputs{};  // in `inputs`
    DeviceLogits::Memory logits;
  };

  // `shape` must outlive the stage.
  Stage(Place place, const DecoderShape& shape, const TensorMap& tensors);

  const std::shared_ptr<Backend>& backend() const { return place_.backend; }
  int end_block() const { return place_.end_block; }
  const float* frequencies() const { return frequencies_; }
  bool has_output() const { return output_; }
  bool predicts() const { return predictor_ || draft_; }
  const RingShape& ring() const { return ring_; }
  bool waits_for_host() const { return place_.first_block < place_.hosted_end; }
  // Whether all that a block's first half does is on the device.
  bool can_replay_mixer(int index) const {
    return blocks_[index - place_.first_block].hosted.size() <= 1 && !(layer_inputs_ && index == 0);
  }

  // Its shares of a KV page, of a recurrent state, and of what a tentative pass keeps of each row: the projections of
  // all delta nets, side by side.
  size_t page_bytes() const { return page_bytes_; }
  size_t state_bytes() const { return sizeof(float) * state_floats_; }
  size_t kept_row_bytes() const { return kept_row_bytes_; }

  // Memory that no other pass has, for as long as the caller holds it.
  std::shared_ptr<PassMemory> lend_memory(Phase phase, int rows);
  void embed(const Batch& batch, Rows residual) { backend()->embed(*embedding_, batch, residual); }
  // A delta net's projection is kept in `kept_rows`, unless that is null.
  void run_mixer(int block, const Batch& batch, Rows residual, PassMemory& memory, uint8_t* kept_rows);
  // Changes the sequences as that does, but not the residual.
  void store_mixer(int block, const Batch& batch, Rows residual, PassMemory& memory);
  void run_ffn(int block, const Batch& batch, Rows residual, const PassMemory& memory);
  void compute_logits(Rows last_rows, Rows logits, Phase phase);
  // Lets a draft read the input of that block.
  void tap(int block, Rows residual, Rows features, Phase phase) {
    if (taps_) taps_->read(*backend(), block, residual, features, phase, mixed_);
  }
  // Brings the keys and values of the prediction block, or of the draft, up to date with the trunk.
  void follow_trunk(const Batch& batch, Rows residual, Rows features);

  // Takes the spans' states through their rows of a tentative pass, which left `kept_rows` and `residual`.
  void advance(const std::vector<Span>& spans, uint8_t* kept_rows, Rows residual);
  std::vector<std::vector<int>> predict(const std::vector<StageLead>& leads, int count);

  void release_scratch();
  void park();
  void unpark();

 private:
  struct Block {
    std::unique_ptr<Projection> mixer_in, mixer_out;
    std::variant<AttentionLayer, DeltaLayer> mixer;
    std::unique_ptr<FeedForward> feed_forward;
    Shuttle::Parts hosted;  // in the order of their use
    size_t kept_offset;     // of a delta net's projection, in a kept row
  };

  // At each position it reads the token there and the trunk's output at the position before, which is zero at the
  // start. A sequence carries its last such output at the start of this stage's recurrent state.
  struct Predictor {
    Block block;
    const float *token_norm, *hidden_norm, *output_norm;
    const Matrix *token_in, *hidden_in;
  };

  Block load_block(const TensorMap& tensors, const std::string& prefix, const LayerShape& layer, bool is_hosted);
  void stack_delta_nets();
  Predictor load_predictor(const TensorMap& tensors);
  AttentionLayer load_mixer(const TensorMap& tensors, const std::string& prefix, AttentionShape shape);
  // Gives the layer its keys and values: in every page, in a ring of its own, or an earlier layer's.
  void place_planes(AttentionLayer& layer);
  DeltaLayer load_mixer(const TensorMap& tensors, const std::string& prefix, DeltaShape shape);
  Rows mix(const Block& block, const Batch& batch, Rows projected, const Windows* windows);
  void run_mixer(const Block& block, const Batch& batch, Rows residual, Rows kept = {},
                 const Windows* windows = nullptr);
  void apply(const Block& block, const BlockPart& part, Rows in, Rows out, Phase phase,
             const Shuttle::Parts& next = {});
  Rows project(const Block& block, Rows residual, Phase phase, Rows out = {});
  Rows project(const Matrix& weights, const float* norm, Rows residual, Phase phase, Rows out);
  // The prediction block's input.
  Rows join(const Batch& batch, Rows hidden);
  Rows kept_projection(const Block& block, uint8_t* kept_rows, int count) const;
  template <class Visit>
  void for_each_weights(Visit visit);

  Place place_;
  const DecoderShape& shape_;
  Weights weights_;
  const Matrix *embedding_ = nullptr, *output_ = nullptr;
  const float *frequencies_, *window_frequencies_ = nullptr, *output_norm_ = nullptr;
  std::vector<Block> blocks_;
  size_t page_bytes_ = 0, state_floats_ = 0, kept_row_bytes_ = 0;
  DeltaStack delta_nets_{};
  Buffer delta_nets_on_device_;
  RingShape ring_;
  std::optional<LayerInputs> layer_inputs_;
  std::optional<Predictor> predictor_;
  std::optional<DraftTaps> taps_;
  std::optional<BlockDraft> draft_;
  Scratch projected_, mixed_, joined_;                                  // dead between blocks
  std::vector<std::shared_ptr<PassMemory>> pass_memory_[3];             // of decode passes, short ones and long ones
  std::shared_ptr<PassMemory> aside_ = std::make_shared<PassMemory>();  // for advancing and predicting
  Shuttle shuttle_;
};

}  // namespace pflash
