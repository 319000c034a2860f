#pragma once

#include <cstring>

#include "core/backend.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace pflash::cpu {

using Rounding = std::function<void(float* row, int width)>;

// Cuts each operation into tasks for one kernel set. A task's result does not depend on the thread that runs it.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int threads) : kernels_(kernels), pool_(threads), memory_(*this, kernels) {}

  std::string description() const override;
  TensorType activation_type() const override { return Memory::kActivationType; }
  void prefer_integers(bool prefers) override { prefers_integers_ = prefers; }

  void upload(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void zero(void* data, size_t bytes) override { std::memset(data, 0, bytes); }
  void synchronize() override {}
  void release_scratch() override { memory_.release_scratch(); }

  std::unique_ptr<Matrix> load(const std::vector<Tensor>& parts, const Fp8Use& fp8) override;
  void embed(const Matrix& table, const Batch& batch, Rows out) override;
  void matmul(const Matrix& weights, const Operand& in, Rows out, Write write, Phase phase) override;
  void add_experts(const ExpertLayer& layer, const Operand& in, Rows residual, Phase phase) override;
  void attention(const AttentionLayer& layer, const Batch& batch, Rows projected, Rows out) override;
  void delta_net(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows out) override;
  void advance_states(const DeltaStack& stack, const Batch& batch, Rows projected) override;
  void shift_rows(const RowShift& shift, const Batch& batch, Rows in, Rows out) override;
  void store_heads(const HeadStore& store, Rows projected) override;
  void add_attention_mass(const MassTask& task) override;
  void run_probe(const ProbeTask& task, Rows features) override;
  void draw_tokens(const DrawTask& task) override;
  void feed_tokens(const int* drawn, RowInfo* rows, int count) override;
  void add_normed(const NormedSum& sum, Rows in, Rows out) override;
  void gate_by_gelu(Rows gates, Rows factors, Rows out) override;
  void undo_norm(Rows source, float epsilon, Rows product) override;
  void cap_softly(float cap, Rows rows) override;
  void mix_rows(const RowMix& mix, Rows in, Rows out, Write write) override;
  void shortlist(const ShortlistTask& task) override;
  void layer_norm(const LayerNorm& norm, Rows residual, Rows normed) override;
  void activate(Activation activation, const float* bias, Rows rows) override;
  void attend_both_ways(const AttentionShape& shape, const Batch& batch, Rows projected, Rows out) override;
  void pool_spans(Pooling pooling, const Batch& batch, Rows in, Rows out) override;
  void cut_patches(const Pixels& pixels, Rows out) override;
  void add_blend(const RowBlend& blend, Rows out) override;
  void adjust(const Adjustment& how, Rows in, Rows out) override;
  void turn_heads(const GridHeads& heads, const AttentionShape& shape, Rows projected) override;

  // Says that `add_experts` comes next, after a pause, with an input much like this one. Idle threads meanwhile fetch
  // the experts that its first row would choose. No result changes.
  void expect_experts(const ExpertLayer& layer, const Operand& in);

 private:
  uint8_t* acquire(size_t bytes) override;
  void release(uint8_t* data) noexcept override;

  void multiply(const std::vector<MatmulTask>& products, const Rounding& round = nullptr);
  void rate_experts(const ExpertLayer& layer, const Operand& in, Rows ratings, Phase phase);
  void gate_row_by_gelu(float* gates, const float* factors, int count, float* out) const;
  void convolve(const DeltaLayer& layer, const Span& span, Rows projected, Rows convolved);

  const Kernels& kernels_;
  ThreadPool pool_;
  Memory memory_;
  bool prefers_integers_ = false;
};

inline Rows slice(Rows rows, int first_row, int count, int first_column, int width) {
  return {rows.row<float>(first_row) + first_column, rows.type, count, width, rows.stride};
}

float sum_of_squares(const float* values, int count);
void rms_norm(const float* in, const float* weight, int count, float epsilon, float* out);

}  // namespace pflash::cpu
