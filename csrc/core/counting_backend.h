// The back end of a dry run. It counts what a real one would allocate, but has no memory, reads no weights and computes
// nothing. `Memory` is the class through which that real one allocates.
#pragma once

#include <utility>

#include "core/backend.h"

namespace pflash {

template <class Memory>
class CountingBackend final : public Backend {
 public:
  template <class Choice>
  CountingBackend(std::string description, const Choice& choice)
      : description_(std::move(description)), memory_(*this, choice) {}

  std::string description() const override { return description_; }
  TensorType activation_type() const override { return Memory::kActivationType; }
  bool only_counts() const override { return true; }

  void upload(void*, const void*, size_t) override {}
  void download(void*, const void*, size_t) override {}
  void copy(void*, const void*, size_t) override {}
  void zero(void*, size_t) override {}
  void synchronize() override {}
  void release_scratch() override { memory_.release_scratch(); }

  std::unique_ptr<Matrix> load(const std::vector<Tensor>& parts, const Fp8Use& fp8) override {
    return memory_.matrix(parts, fp8);
  }
  void embed(const Matrix&, const Batch&, Rows) override {}
  void matmul(const Matrix& weights, const Operand& in, Rows, Write, Phase phase) override {
    memory_.product(weights, in, phase);
  }
  void add_experts(const ExpertLayer& layer, const Operand& in, Rows, Phase phase) override {
    memory_.experts(layer, in, phase);
  }
  void attention(const AttentionLayer& layer, const Batch& batch, Rows, Rows out) override {
    memory_.attention(layer, batch, out);
  }
  void delta_net(const DeltaLayer& layer, const Batch& batch, Rows, Rows out) override {
    memory_.delta_net(layer, batch, out);
  }
  void advance_states(const DeltaStack& stack, const Batch& batch, Rows projected) override {
    memory_.advanced_states(stack, batch, projected);
  }
  void shift_rows(const RowShift&, const Batch&, Rows, Rows) override {}
  void store_heads(const HeadStore&, Rows) override {}
  void add_attention_mass(const MassTask& task) override { memory_.attention_mass(task); }
  void run_probe(const ProbeTask&, Rows) override {}
  void draw_tokens(const DrawTask&) override {}
  void feed_tokens(const int*, RowInfo*, int) override {}
  void add_normed(const NormedSum&, Rows, Rows) override {}
  void gate_by_gelu(Rows, Rows, Rows) override {}
  void undo_norm(Rows, float, Rows) override {}
  void cap_softly(float, Rows) override {}
  void mix_rows(const RowMix&, Rows, Rows, Write) override {}
  void shortlist(const ShortlistTask&) override {}
  void layer_norm(const LayerNorm&, Rows, Rows) override {}
  void activate(Activation, const float*, Rows) override {}
  void attend_both_ways(const AttentionShape&, const Batch&, Rows, Rows) override {}
  void pool_spans(Pooling, const Batch&, Rows, Rows) override {}
  void cut_patches(const Pixels&, Rows) override {}
  void add_blend(const RowBlend&, Rows) override {}
  void adjust(const Adjustment&, Rows, Rows) override {}
  void turn_heads(const GridHeads&, const AttentionShape&, Rows) override {}

 private:
  size_t footprint(size_t bytes) const override { return Memory::footprint(bytes); }
  // Like a GPU's, these addresses mean nothing to the host.
  uint8_t* acquire(size_t bytes) override {
    return reinterpret_cast<uint8_t*>(std::exchange(next_address_, next_address_ + round_up<size_t>(bytes, 256)));
  }
  void release(uint8_t*) noexcept override {}

  std::string description_;
  uintptr_t next_address_ = 4096;
  Memory memory_;
};

}  // namespace pflash
