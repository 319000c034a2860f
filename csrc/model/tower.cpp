#include "model/tower.h"

#include "model/batch.h"

namespace pflash {
namespace {

constexpr int kMostPatches = 1 << 18;  // keeps a kernel's indices within 32 bits

template <class T>
const T* upload(Backend& backend, Scratch& memory, const T* values, size_t count, int copies = 1) {
  T* device = memory.reserve<T>(backend, copies * count);
  for (int copy = 0; copy < copies; ++copy) backend.upload(device + copy * count, values, count * sizeof(T));
  return device;
}

}  // namespace

Tower::Tower(std::shared_ptr<Backend> backend, const TowerShape& shape, const TensorMap& tensors)
    : backend_(std::move(backend)),
      shape_(shape),
      weights_(backend_),
      blocks_(*backend_, weights_, shape.blocks, tensors) {
  require(shape.patch_side > 0 && shape.merge > 0 && shape.blocks.width > 0, "a tower's sizes must be positive");
  const int width = shape.blocks.width, merged = shape.pools ? width : width * shape.merge * shape.merge;
  colour_maps_ = weights_.vector(tensors, "colour_maps", 6);
  pixel_norm_ = load_norm(tensors, "pixel_norm", shape.patch_width(), shape.input_epsilon);
  patch_ = load_linear(tensors, "patch", width, shape.patch_width());
  patch_norm_ = load_norm(tensors, "patch_norm", width, shape.input_epsilon);
  position_count_ = Weights::size_of(tensors, "positions") / width;
  positions_ = weights_.vector(tensors, "positions", position_count_ * width);
  embedding_norm_ = load_norm(tensors, "embedding_norm", width, shape.input_epsilon);
  if (shape.blocks.blocks > 0 && tensors.count("frequencies")) {
    const int head_size = shape.blocks.attention().head_size;
    require(head_size % 4 == 0, "a head that is turned on two axes needs a size that is a multiple of 4");
    frequencies_ = weights_.vector(tensors, "frequencies", head_size / 4);
  }
  pooled_factors_ = weights_.optional_vector(tensors, "pooled_factors", width);
  pooled_norm_ = load_norm(tensors, "pooled_norm", width, shape.blocks.epsilon);
  if (tensors.count("hidden")) hidden_ = load_linear(tensors, "hidden", merged, merged);
  output_ = load_linear(tensors, "output", shape.output_width, merged);

  require(embedding_norm_ && pooled_norm_.has_value() == shape.pools, "the tower lacks a norm, or has one too many");
  embedding_norm_->replaces = shape.blocks.blocks == 0;
  embedding_norm_->is_centred = shape.blocks.centred_norms;
  if (patch_norm_) patch_norm_->replaces = true;
  if (pooled_norm_) {
    pooled_norm_->is_centred = false;
    pooled_norm_->offsets = weights_.optional_vector(tensors, "pooled_offsets", width);
  }
}

Tower::Linear Tower::load_linear(const TensorMap& tensors, const std::string& name, int rows, int columns) {
  return {weights_.matrix(tensors, name, rows, columns), weights_.optional_vector(tensors, name + "_bias", rows)};
}

std::optional<LayerNorm> Tower::load_norm(const TensorMap& tensors, const std::string& name, int width, float epsilon) {
  if (!tensors.count(name)) return std::nullopt;
  const float* weight = weights_.vector(tensors, name, width);
  return LayerNorm{weight, weights_.vector(tensors, name + "_bias", width), epsilon, nullptr, nullptr, false};
}

std::shared_ptr<Tower::Memory> Tower::lend_memory() {
  if (memory_.use_count() != 1) memory_ = std::make_shared<Memory>();  // what another pass holds is freed with it
  return memory_;
}

std::shared_ptr<Embeddings> Tower::lend_embeddings(int count) {
  if (embeddings_.use_count() == 1) {
    embeddings_->resize(count);
    return embeddings_;
  }
  auto made = std::make_shared<Embeddings>(backend_, count, shape_.output_width);
  if (!embeddings_) embeddings_ = made;
  return made;
}

TowerPass::TowerPass(std::shared_ptr<Tower> tower, const Picture& picture) : tower_(std::move(tower)) {
  const TowerShape& shape = tower_->shape_;
  const int side = shape.patch_side, step = side * shape.merge;
  require(picture.tiles > 0 && picture.height > 0 && picture.width > 0 && picture.height % step == 0 &&
              picture.width % step == 0,
          "a picture must be made of whole tokens");
  const PatchOrder order{picture.height / side, picture.width / side, shape.merge};
  require(1.0 * picture.tiles * order.rows * order.columns <= kMostPatches, "the picture has too many patches");
  const int patches = order.rows * order.columns, taps = static_cast<int>(picture.indices.size() / patches);
  require(picture.indices.size() == size_t{1} * taps * patches && picture.weights.size() == picture.indices.size(),
          "every patch needs equally many positions");
  for (const int index : picture.indices) {
    require(index >= 0 && index < tower_->position_count_, "a position is outside the tower's");
  }

  memory_ = tower_->lend_memory();
  flow_ = tower_->blocks_.start(*memory_, batch_of(picture.tiles, patches), picture.tiles * patches);
  if (tower_->frequencies_) {
    flow_.grid = {nullptr, shape.blocks.epsilon, order, tower_->frequencies_, shape.turns_by_halves};
  }
  const size_t bytes = size_t{3} * picture.tiles * picture.height * picture.width, entries = picture.indices.size();
  const Pixels pixels{upload(backend(), memory_->bytes, picture.bytes, bytes), order, side, tower_->colour_maps_};
  embed(pixels,
        {tower_->positions_, taps, upload(backend(), memory_->indices, picture.indices.data(), entries, picture.tiles),
         upload(backend(), memory_->weights, picture.weights.data(), entries, picture.tiles)});
}

Batch TowerPass::batch_of(int spans, int rows) {
  BatchBuilder builder;
  const std::vector<int> no_tokens(rows);
  for (int span = 0; span < spans; ++span) builder.add(no_tokens, 0, {}, nullptr);
  return builder.upload(backend(), memory_->tables, Phase::Prefill);
}

void TowerPass::multiply(const Tower::Linear& linear, Rows in, Rows out) {
  backend().matmul(*linear.matrix, Operand::plain(in), out, Write::Replace, Phase::Prefill);
  if (linear.bias) backend().adjust({{}, {}, linear.bias}, out, out);
}

void TowerPass::embed(const Pixels& pixels, const RowBlend& blend) {
  const Tower& tower = *tower_;
  const int count = flow_.residual.count, width = tower.shape_.patch_width();
  const Rows patches = memory_->projected.activations(backend(), count, width);
  const Rows cut = tower.pixel_norm_ ? memory_->result.floats(backend(), count, width) : patches;
  backend().cut_patches(pixels, cut);
  if (tower.pixel_norm_) backend().layer_norm(*tower.pixel_norm_, cut, patches);
  multiply(tower.patch_, patches, flow_.residual);
  if (tower.patch_norm_) backend().layer_norm(*tower.patch_norm_, flow_.residual, flow_.normed);
  backend().add_blend(blend, flow_.residual);
  backend().layer_norm(*tower.embedding_norm_, flow_.residual, flow_.normed);
}

bool TowerPass::advance() {
  require(memory_ != nullptr, "the pass has finished");
  if (next_block_ == tower_->shape_.blocks.blocks) return false;
  tower_->blocks_.run(next_block_++, flow_);
  return true;
}

Rows TowerPass::merged() {
  const Tower& tower = *tower_;
  const int square = tower.shape_.merge * tower.shape_.merge, width = flow_.residual.width;
  Rows tokens = flow_.normed;
  tokens.count /= square;
  if (!tower.shape_.pools) {
    tokens.width = tokens.stride = square * width;
    return tokens;
  }
  const Rows pooled = memory_->result.floats(backend(), tokens.count, width);
  backend().pool_spans(Pooling::Mean, batch_of(tokens.count, square), flow_.residual, pooled);
  if (tower.pooled_factors_) {
    backend().adjust({{}, {const_cast<float*>(tower.pooled_factors_), TensorType::F32, 1, width, 0}}, pooled, pooled);
  }
  backend().layer_norm(*tower.pooled_norm_, pooled, tokens);
  return tokens;
}

std::shared_ptr<Embeddings> TowerPass::finish() {
  while (advance()) continue;
  Rows tokens = merged();
  if (const Tower::Linear& linear = tower_->hidden_; linear.matrix) {
    const Rows hidden = memory_->projected.activations(backend(), tokens.count, tokens.width);
    multiply({linear.matrix}, tokens, hidden);
    backend().activate(Activation::Gelu, linear.bias, tokens = hidden);
  }
  auto embeddings = tower_->lend_embeddings(tokens.count);
  multiply(tower_->output_, tokens, embeddings->rows());
  memory_.reset();
  return embeddings;
}

}  // namespace pflash
