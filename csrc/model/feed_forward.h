// The second half of a block: a norm, and a gated network, a mixture of them, or both.
#pragma once

#include "model/shape.h"
#include "model/weights.h"

namespace pflash {

// Weight names, after the prefix: ffn_norm, and
//   a plain network: ffn_in (gate, then up), ffn_out
//   experts, one after another: router, experts_down, and either experts_gate and experts_up, or experts_gate_up
//   a shared expert: shared_gate, shared_up, shared_down, and one more row in router
//   a normed network: a plain one's, ffn_out_norm and an optional ffn_gain. If it has experts, also theirs, and
//   router_norm, experts_norm, experts_scales, experts_out_norm and network_out_norm
class FeedForward {
 public:
  struct Spec {
    std::string prefix;
    FeedForwardShape shape;
    int width;
    float epsilon;
    Fp8Switches fp8;
  };

  FeedForward(std::shared_ptr<Backend> backend, Spec spec, const TensorMap& tensors);

  // Adds its output to the residual. All of that is on its own back end.
  void add_to(Rows residual, Phase phase, Scratch& scratch) const;

  // Of a network on the host: says that `add_to` comes soon, with a residual much like this one.
  void expect(Rows residual) const;

  // Of a network on the host. It must not outlive this one.
  std::unique_ptr<FeedForward> copy_on(std::shared_ptr<Backend> device) const {
    return std::make_unique<FeedForward>(std::move(device), spec_, weights_.in_host_memory());
  }
  // Of so many rows, how many meet each weight on average.
  int rows_per_weight(int rows) const;
  Backend& backend() const { return *backend_; }
  const Weights& weights() const { return weights_; }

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

  std::shared_ptr<Backend> backend_;
  Spec spec_;
  Weights weights_;
  const float* norm_;
  std::variant<Network, ExpertLayer, NormedNetwork> network_;
};

}  // namespace pflash
