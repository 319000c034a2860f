#include "model/feed_forward.h"

#include "cpu/cpu_backend.h"

namespace pflash {

FeedForward::FeedForward(std::shared_ptr<Backend> backend, Spec spec, const TensorMap& tensors)
    : BlockPart(std::move(backend)), spec_(std::move(spec)) {
  norm_ = weights_.vector(tensors, spec_.prefix + "ffn_norm", spec_.width);
  std::visit([&](auto shape) { network_ = load(tensors, shape); }, spec_.shape);
}

FeedForward::Network FeedForward::load(const TensorMap& tensors, int hidden) {
  return {weights_.matrix(tensors, spec_.prefix + "ffn_in", 2 * hidden, spec_.width, spec_.fp8.for_block()),
          weights_.matrix(tensors, spec_.prefix + "ffn_out", spec_.width, hidden, spec_.fp8.for_block())};
}

ExpertLayer FeedForward::load(const TensorMap& tensors, ExpertShape shape) {
  require(shape.chosen > 0 && shape.chosen <= shape.count, "more experts are to be chosen than there are");
  backend_->check(shape);
  const int width = spec_.width;
  const auto load_bank = [&](const std::string& name, int count, int hidden, bool is_shared) {
    const auto load_rows = [&](const char* role, int rows, int columns) {
      const Matrix* matrix = weights_.matrix(tensors, name + role, count * rows, columns, spec_.fp8.for_experts());
      require(tensors.at(name + role).size() == 1, "a projection of experts is a single tensor");
      return ExpertRows{matrix, 0, is_shared ? 0 : rows};
    };
    const bool is_fused = tensors.count(name + "gate_up");
    const ExpertRows gate = is_fused ? load_rows("gate_up", 2 * hidden, width) : load_rows("gate", hidden, width);
    const ExpertRows up = is_fused ? ExpertRows{gate.matrix, hidden, gate.stride} : load_rows("up", hidden, width);
    return ExpertBank{gate, up, load_rows("down", width, hidden), hidden};
  };
  return {shape, weights_.matrix(tensors, spec_.prefix + "router", shape.ratings(), width),
          load_bank(spec_.prefix + "experts_", shape.count, shape.hidden, false),
          shape.shared_hidden ? load_bank(spec_.prefix + "shared_", 1, shape.shared_hidden, true) : ExpertBank{}};
}

FeedForward::NormedNetwork FeedForward::load(const TensorMap& tensors, NormedNetworkShape shape) {
  backend_->check_normed_rows(spec_.width, std::max(shape.hidden, shape.experts ? shape.experts->hidden : 0));
  const auto norm = [&](const char* name) { return weights_.vector(tensors, spec_.prefix + name, spec_.width); };
  NormedNetwork it{load(tensors, shape.hidden), norm("ffn_out_norm"),
                   weights_.optional_vector(tensors, spec_.prefix + "ffn_gain", 1)};
  if (!shape.experts) return it;
  require(shape.experts->shared_hidden == 0, "experts beside a network have no shared one");
  shape.experts->gelu = true;
  it.experts = load(tensors, *shape.experts);
  it.experts->router_norm = norm("router_norm");
  it.experts->scales = weights_.vector(tensors, spec_.prefix + "experts_scales", shape.experts->count);
  it.experts_norm = norm("experts_norm");
  it.experts_out_norm = norm("experts_out_norm");
  it.network_out_norm = norm("network_out_norm");
  return it;
}

// The results are F32, for they can be far larger than F16 holds.
void FeedForward::add_to(Rows residual, const NormedNetwork& it, Phase phase, Scratch& scratch) const {
  Backend& backend = *backend_;
  const TensorType type = backend.activation_type();
  const int count = residual.count, hidden = it.network.out->columns(), stride = round_up(2 * hidden, 64);
  const size_t sums_bytes = round_up<size_t>(sizeof(float) * count * spec_.width, 256);
  uint8_t* memory = scratch.reserve<uint8_t>(
      backend, sums_bytes + std::max(count * row_bytes(type, stride), it.experts ? sums_bytes : 0));
  const auto sums_at = [&](uint8_t* data) { return Rows{data, TensorType::F32, count, spec_.width, spec_.width}; };
  const Rows sums = sums_at(memory), gate_then_up{memory + sums_bytes, type, count, 2 * hidden, stride};
  const Rows gates = columns_of(gate_then_up, 0, hidden);

  backend.matmul(*it.network.in, Operand::normed(residual, norm_, spec_.epsilon), gate_then_up, Write::Replace, phase);
  backend.gate_by_gelu(gates, columns_of(gate_then_up, hidden, hidden), gates);
  backend.matmul(*it.network.out, Operand::plain(gates), sums, Write::Replace, phase);
  if (it.experts) {
    const Rows mixed = sums_at(memory + sums_bytes);
    backend.add_normed({it.network_out_norm, spec_.epsilon, Write::Replace}, sums, sums);
    backend.zero(mixed.data, sums_bytes);
    backend.add_experts(*it.experts, Operand::normed(residual, it.experts_norm, spec_.epsilon), mixed, phase);
    backend.add_normed({it.experts_out_norm, spec_.epsilon, Write::Add}, mixed, sums);
  }
  backend.add_normed({it.out_norm, spec_.epsilon, Write::Add, it.gain}, sums, residual);
}

void FeedForward::apply(Rows residual, Rows /*out*/, Phase phase, Scratch& scratch) const {
  if (const auto* it = std::get_if<NormedNetwork>(&network_)) return add_to(residual, *it, phase, scratch);
  const Operand normed = Operand::normed(residual, norm_, spec_.epsilon);
  if (const auto* experts = std::get_if<ExpertLayer>(&network_)) {
    return backend_->add_experts(*experts, normed, residual, phase);
  }
  const Network& network = std::get<Network>(network_);
  const Rows gate_then_up = scratch.activations(*backend_, residual.count, network.in->rows());
  backend_->add_network(*network.in, *network.out, normed, gate_then_up, residual, phase);
}

void FeedForward::expect(Rows residual) const {
  auto* host = dynamic_cast<cpu::CpuBackend*>(backend_.get());  // a dry run has none
  if (const auto* experts = std::get_if<ExpertLayer>(&network_); experts && host) {
    host->expect_experts(*experts, Operand::normed(residual, norm_, spec_.epsilon));
  }
}

int FeedForward::rows_per_weight(int rows) const {
  const ExpertShape* experts = experts_of(spec_.shape);
  return experts ? rows * experts->slots() / experts->ratings() : rows;
}

}  // namespace pflash
