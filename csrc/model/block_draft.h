// A DFlash draft, which guesses a whole block of tokens in one pass.
//
// It reads no tokens but the last. For each earlier one, it has keys and values that are made from the target's
// residual at a few taps. Those lie in the target's pages, so they are cached, saved and taken back with them.
#pragma once

#include <map>

#include "model/batch.h"
#include "model/shape.h"
#include "model/weights.h"

namespace pflash {

// Where a sequence ends, and the token that follows. Its pages have room for guesses.
struct StageLead {
  std::vector<uint8_t*> pages;
  const uint8_t* state;
  int position;
  Lags lags;
  int token;
};

// One stage's share of the taps. Weight names: draft.tap.N, and draft.shrink, which keeps a residual within F16.
class DraftTaps {
 public:
  // Tap N is the input of block N, and belongs to the stage that makes it.
  DraftTaps(Weights& weights, const TensorMap& tensors, const DecoderShape& shape, int first_block, int end_block);

  // Adds to `features` if the block's input is tapped.
  void read(Backend& backend, int block, Rows residual, Rows features, Phase phase, Scratch& scratch) const;

 private:
  std::map<int, const Matrix*> matrices_;
  const float* shrink_;
};

// Weight names, after "draft.":
//   frequencies, features_norm, output_norm; embedding and output if it has its own
//   N.mixer_norm, N.queries_in, N.keys_values_in, N.query_norm, N.key_norm, N.mixer_out, N.ffn_norm, N.ffn_in,
//   N.ffn_out DFlash2: N.mixer_taps, N.mixer_changes, N.ffn_taps, N.ffn_changes, gate, predecessors, successors
class BlockDraft {
 public:
  struct Shared {
    const Matrix *embedding, *output;  // the target's
    size_t& page_bytes;                // which it adds its planes to
  };

  BlockDraft(Backend& backend, Weights& weights, const TensorMap& tensors, const DecoderShape& shape, Shared shared);

  void store(const Batch& batch, Rows features, Scratch& scratch) const;
  // One fewer than a block for each lead.
  std::vector<std::vector<int>> guess(const std::vector<StageLead>& leads);
  void release_scratch() { memory_ = {}; }

 private:
  // Half a layer. With `changes`, its input and its output are each mixed along the block.
  struct Half {
    const float *norm, *taps;
    const Matrix *changes, *out;
  };
  struct Layer {
    Half mixer, ffn;
    AttentionLayer attention;
    const Matrix *queries_in, *keys_values_in, *ffn_in;
  };
  struct Memory {
    Scratch tables, residual, changes, input, projected, mixed, sums, logits, gates, best;
  };

  // `middle` takes the half's input to that of its last product.
  void add_half(const Half& half, Rows residual, const std::function<Operand(const Operand&)>& middle);
  void run_layers(const Batch& batch, Rows residual);
  void guess_some(const StageLead* leads, int count, std::vector<std::vector<int>>& guesses);
  // Of a row's shortlist, the token that best follows `previous`.
  int select(int previous, const RatedToken* best, const float* gate) const;

  Backend& backend_;
  const DraftShape& shape_;
  const Matrix *embedding_, *output_, *gate_ = nullptr;
  const float *features_norm_, *output_norm_;
  std::vector<Layer> layers_;
  Tensor predecessors_{}, successors_{};  // they stay in their file, since few of their rows are read
  Memory memory_;
};

}  // namespace pflash
