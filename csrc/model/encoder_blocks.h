// Blocks of attention both ways and a GELU network, for text encoders and vision towers alike.
#pragma once

#include <optional>
#include <vector>

#include "model/weights.h"

namespace pflash {

struct BlocksShape {
  int width, blocks, heads, ffn_width;
  float epsilon;
  Activation activation;
  // As in BERT, the residual goes on from each norm. Otherwise only the next half of a block reads it, and the last
  // norm, if there is one, gives the output.
  bool post_norm;
  bool centred_norms = true;  // layer norms, and not RMS norms
  bool is_gated = false;      // `ffn_in` has gates, then factors. Its activation is the tanh-GELU

  AttentionShape attention() const { return {heads, heads, width / heads, 0, false, false}; }
};

// Weight names. A norm is named after what it follows, and has a NAME_bias. A matrix may have one.
//   N.mixer_in (queries, keys, then values), N.mixer_out, N.mixer_norm, N.ffn_in, N.ffn_out, N.ffn_norm
// Optional:
//   N.head_norms; N.mixer_result_norm and N.ffn_result_norm, RMS norms on what a half adds
//   NAME_bounds: for each tensor of a matrix, the least and the most of its input, and then of its output
class EncoderBlocks {
 public:
  struct Memory {
    Scratch residual, normed, projected, mixed, result, bounded;
  };
  // A pass between two blocks.
  struct Flow {
    Memory* memory;
    Batch batch;
    Rows residual, normed;  // the second has no gaps between its rows
    std::optional<GridHeads> grid = {};
  };

  // `weights` must outlive the blocks.
  EncoderBlocks(Backend& backend, Weights& weights, const BlocksShape& shape, const TensorMap& tensors);

  LayerNorm load_norm(const TensorMap& tensors, const std::string& name, const float* offsets) const;
  Flow start(Memory& memory, const Batch& batch, int rows) const;
  void run(int block, const Flow& flow) const;

 private:
  // A matrix, or one of its tensors if they have bounds.
  struct Part {
    const Matrix* matrix;
    std::optional<Bounds> input = {}, output = {};
  };
  // Half of a block. The norm's offset is the bias of `out`.
  struct Half {
    std::vector<Part> in;
    Part out;
    int projected_width;
    const float *in_bias, *result_norm;
    std::optional<LayerNorm> norm;
  };
  struct Block {
    Half mixer, ffn;
    const float* head_norms;
  };

  std::vector<Part> load_parts(const TensorMap& tensors, const std::string& name, int rows, int columns) const;
  Half load_half(const TensorMap& tensors, const std::string& name, int projected_width, int mixed_width) const;
  void multiply(const Part& part, Rows in, Rows out, Memory& memory) const;
  Rows project(const Half& half, Activation activation, const Flow& flow) const;
  Rows gate(const Half& half, Rows gates_then_factors) const;
  void add_back(const Half& half, Rows mixed, const Flow& flow) const;

  Backend& backend_;
  Weights& weights_;
  BlocksShape shape_;
  std::vector<Block> blocks_;
};

}  // namespace pflash
