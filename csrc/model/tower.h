// The one vision tower: from an image's bytes to the embeddings that a decoder reads.
#pragma once

#include <memory>
#include <vector>

#include "model/encoder_blocks.h"
#include "model/insert.h"

namespace pflash {

struct TowerShape {
  BlocksShape blocks;
  int patch_side;
  int merge;   // a square of patches with this side becomes a token,
  bool pools;  // by their mean. Otherwise they are joined end to end
  bool turns_by_halves;
  float input_epsilon;  // of the norms before the blocks
  int output_width;

  int patch_width() const { return round_up(3 * patch_side * patch_side, kGroup); }
};

// Weight names, in the order of their use. Those in brackets are optional, and so is a matrix's NAME_bias.
//   colour_maps, [pixel_norm], patch, [patch_norm], positions, embedding_norm, [frequencies]
//   those in encoder_blocks.h
//   if it pools: [pooled_factors, pooled_offsets], pooled_norm, which is an RMS norm
//   [hidden], which a GELU follows; output
class Tower {
 public:
  Tower(std::shared_ptr<Backend> backend, const TowerShape& shape, const TensorMap& tensors);

 private:
  friend class TowerPass;

  struct Memory : EncoderBlocks::Memory {
    Scratch bytes, indices, weights, tables;
  };
  struct Linear {
    const Matrix* matrix = nullptr;
    const float* bias = nullptr;
  };

  Linear load_linear(const TensorMap& tensors, const std::string& name, int rows, int columns);
  std::optional<LayerNorm> load_norm(const TensorMap& tensors, const std::string& name, int width, float epsilon);
  std::shared_ptr<Memory> lend_memory();
  std::shared_ptr<Embeddings> lend_embeddings(int count);

  std::shared_ptr<Backend> backend_;
  TowerShape shape_;
  Weights weights_;
  EncoderBlocks blocks_;
  Linear patch_, hidden_, output_;
  std::optional<LayerNorm> pixel_norm_, patch_norm_, embedding_norm_, pooled_norm_;
  const float *colour_maps_, *positions_, *frequencies_ = nullptr, *pooled_factors_;
  int position_count_;
  std::shared_ptr<Memory> memory_;
  std::shared_ptr<Embeddings> embeddings_;  // kept, for freeing memory stalls a GPU and voids its recorded decode steps
};

// Tiles of one size, in host memory. A patch sees those of its own tile.
struct Picture {
  const uint8_t* bytes;  // [tile][line][pixel][colour]
  int tiles, height, width;
  // Which of the tower's positions each patch of a tile gets, and how much of each: [patch][tap].
  std::vector<int> indices;
  std::vector<float> weights;
};

// One picture on its way through a tower. Other work may use the device between its steps.
class TowerPass {
 public:
  TowerPass(std::shared_ptr<Tower> tower, const Picture& picture);

  // Starts the next block. Returns false if none was left.
  bool advance();
  // A row for each token, tile after tile. A GPU may still be at work when this returns.
  std::shared_ptr<Embeddings> finish();

 private:
  Backend& backend() const { return *tower_->backend_; }
  void embed(const Pixels& pixels, const RowBlend& blend);
  void multiply(const Tower::Linear& linear, Rows in, Rows out);
  Batch batch_of(int spans, int rows);
  Rows merged();

  std::shared_ptr<Tower> tower_;
  std::shared_ptr<Tower::Memory> memory_;  // null once finished
  EncoderBlocks::Flow flow_{};
  int next_block_ = 0;
};

}  // namespace pflash
