#include "cpu/memory.h"

#include <algorithm>

namespace pflash::cpu {

constexpr int kPadding = 16;  // floats that keep the rows of a tile out of each other's cache sets
constexpr int kMassQueries = 64;

std::unique_ptr<Matrix> Memory::matrix(const std::vector<Tensor>& parts, const Fp8Use& fp8, const Fill& fill) {
  auto matrix = std::make_unique<HostMatrix>(parts, fp8);
  for (Tensor& part : matrix->parts) {
    const TensorType type = matrix->stored_type(part);
    const size_t bytes = part.rows * row_bytes(type, part.columns);
    uint8_t* stored = matrix->storage.emplace_back(backend_.allocate(bytes, Use::Weights)).get();
    if (fill) fill(part, type, stored);
    part = {stored, type, part.rows, part.columns, type == part.type ? part.scale : 1};
  }
  return matrix;
}

Memory::Product Memory::product(const Matrix& weights, const Operand& in, Phase phase, bool emulates_integers) {
  const std::vector<Tensor>& parts = parts_of(weights);
  const int width = weights.columns(), count = in.rows.count;
  const bool emulates = weights.is_in_fp8(phase) || emulates_integers;
  const bool integers = !emulates && kernels_.multiplies_integers() &&
                        std::any_of(parts.begin(), parts.end(), [](auto& part) { return is_quantised(part.type); });
  return {in.step == Operand::Step::None && !emulates ? in.rows : staged_.floats(backend_, count, width + kPadding),
          integers ? quantised_.reserve<QuantGroup>(backend_, size_t{1} * count * (width / kGroup)) : nullptr};
}

Memory::Experts Memory::experts(const ExpertLayer& layer, const Operand& in, Phase phase) {
  const ExpertShape& shape = layer.shape;
  const int width = layer.router->columns(), rows = in.rows.count * shape.slots();
  const size_t groups = size_t{1} * rows * (std::max(width, shape.widest()) / kGroup);
  product(*layer.router, in, phase);
  return {ratings_.floats(backend_, in.rows.count, shape.ratings()), sorted_.floats(backend_, rows, width + kPadding),
          hidden_.floats(backend_, rows, 2 * shape.widest() + kPadding),
          kernels_.multiplies_integers() ? quantised_.reserve<QuantGroup>(backend_, groups) : nullptr};
}

Rows Memory::delta_net(const DeltaLayer& layer, const Batch& batch, Rows /*out*/) {
  return convolved_.floats(backend_, batch.longest_span(), layer.shape.channels() + kPadding);
}

Rows Memory::attention_mass(const MassTask& task) {
  return logits_.floats(backend_, std::min(kMassQueries, task.query_count), task.key_count);
}

void Memory::release_scratch() {
  for (Scratch* scratch : {&staged_, &quantised_, &convolved_, &logits_, &ratings_, &sorted_, &hidden_}) *scratch = {};
}

}  // namespace pflash::cpu
