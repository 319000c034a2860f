// The second half of a block: a norm, and a gated network, a mixture of them, or both.
#pragma once

#include "model/block_part.h"
#include "model/shape.h"

namespace pflash {

// Weight names, after the prefix: ffn_norm, and
//   a plain network: ffn_in (gate, then up), ffn_out
//   experts, one after another: router, experts_down, and either experts_gate and experts_up, or experts_gate_up
//   a shared expert: shared_gate, shared_up, shared_down, and one more row in router
//   a normed network: a plain one's, ffn_out_norm and an optional ffn_gain. If it has experts, also theirs, and
//   router_norm, experts_norm, experts_scales, experts_out_norm and network_out_norm
class FeedForward final : public BlockPart {
 public:
  struct Spec {
    std::string prefix;
    FeedForwardShape shape;
    int width;
    float epsilon;
    Fp8Switches fp8;
  };

  FeedForward(std::shared_ptr<Backend> backend, Spec spec, const TensorMap& tensors);

  // `in` and `out` are the same residual.
  void apply(Rows in, Rows out, Phase phase, Scratch& scratch) const override;
  int rows_per_weight(int rows) const override;
  void expect(Rows residual) const override;
  std::unique_ptr<BlockPart> copy_on(std::shared_ptr<Backend> device) const override {
    return std::make_unique<FeedForward>(std::move(device), spec_, weights_.in_host_memory());
  }

 private:
  struct Network {
    const Matrix *in, *out;
  };

  struct NormedNetwork {
    Network network;
    const float *out_norm, *gain;
    std::optional<ExpertLayer> experts = {};
    const float *experts_norm = nullptr, *experts_out_norm = nullptr, *network_out_norm = nullptr;
  };

  Network load(const TensorMap& tensors, int hidden);
  ExpertLayer load(const TensorMap& tensors, ExpertShape shape);
  NormedNetwork load(const TensorMap& tensors, NormedNetworkShape shape);
  void add_to(Rows residual, const NormedNetwork& it, Phase phase, Scratch& scratch) const;

  Spec spec_;
  const float* norm_;
  std::variant<Network, ExpertLayer, NormedNetwork> network_;
};

}  // namespace pflash
