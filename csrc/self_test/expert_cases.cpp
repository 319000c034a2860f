#include <deque>

#include "self_test/random_matrix.h"

namespace pflash::test {
namespace {

// The input is exact in 8 bits, but the gated values cannot be. Rounding them moves a group by at most sqrt(32 / 12) /
// 127 = 1.3% on average, which is when one outlier sets its scale. A matrix's offsets can make that three times as
// much.
constexpr double kFloatTolerance = 3e-3, kEightBitTolerance = 4e-2;
constexpr double kFoldedTolerance = 6e-2;  // each of three matrices adds an independent 0.9% to that 1.3%

double tolerance_of(const Twins& twins, Type type, Phase phase) {
  return is_folded(twins, type, phase) ? kFoldedTolerance : is_quantised(type) ? kEightBitTolerance : kFloatTolerance;
}

struct Mixture {
  ExpertShape shape;
  int width;
  Type gate, up, down, shared;
  bool is_fused = false;
  float norm_gain = 1;  // of experts whose router has a norm of its own
};

bool is_smaller(float one, float other) { return std::abs(one) < std::abs(other); }

// Rating e is column e of the input. Those columns hold steps of a ladder, so that rounding cannot change a choice:
// most tokens have the first expert, none the last, and experts that tie do so on both sides.
Floats inputs(Bench& bench, const Mixture& mixture, int tokens, const Floats& norm) {
  Floats values;
  for (int token = 0; token < tokens; ++token) {
    Floats row = bench.exact_in_eight_bits(1, mixture.width);
    const float rung = std::abs(*std::max_element(row.begin(), row.end(), is_smaller)) / 127 * 15;
    std::transform(row.begin(), row.end(), norm.begin(), row.begin(), std::divides());
    for (int expert = 0; expert < mixture.shape.count; ++expert) row[expert] = bench.random() % 8 * rung;
    row[0] = token % 8 ? 8 * rung : 0, row[mixture.shape.count - 1] = -4 * rung;
    for (const float value : row) values.push_back(value * 0x1p-12f);  // or F32 loses what small weights add to it
  }
  return values;
}

// Returns what the experts add, for the first `shown` tokens.
Work mixing(Mixture mixture, int tokens, Phase phase, int shown = 0) {
  return [=](Bench& bench) {
    const ExpertShape shape = mixture.shape;
    const int width = mixture.width;
    std::deque<RandomMatrix> matrices;
    const auto rows = [&](Type type, int experts, int each, int columns) {
      const Matrix* matrix = matrices.emplace_back(bench, std::vector{type}, experts * each, columns).matrix.get();
      return ExpertRows{matrix, 0, experts > 1 ? each : 0};
    };
    Floats picking(shape.ratings() * width), norm = bench.powers_of_two(width);
    for (int rating = 0; rating < shape.ratings(); ++rating) picking[rating * width + rating] = norm[rating] = 1;
    const Tensor picker{reinterpret_cast<const uint8_t*>(picking.data()), Type::F32, shape.ratings(), width};
    const auto router = bench.backend.load({picker}, {});

    const ExpertRows gate = rows(mixture.gate, shape.count, shape.hidden * (mixture.is_fused ? 2 : 1), width);
    const ExpertRows up = mixture.is_fused ? ExpertRows{gate.matrix, shape.hidden, gate.stride}
                                           : rows(mixture.up, shape.count, shape.hidden, width);
    ExpertLayer layer{
        shape, router.get(), {gate, up, rows(mixture.down, shape.count, width, shape.hidden), shape.hidden}, {}};
    if (const int hidden = shape.shared_hidden) {
      layer.shared = {rows(mixture.shared, 1, hidden, width), rows(mixture.shared, 1, hidden, width),
                      rows(mixture.shared, 1, width, hidden), hidden};
    }

    const Floats before = inputs(bench, mixture, tokens, norm);
    if (shape.gelu) {
      layer.router_norm = bench.upload(norm), layer.scales = bench.upload(bench.normal(shape.count, 0.3f, 1));
      norm = bench.normal(width, 0.2f * mixture.norm_gain, mixture.norm_gain);
    }

    const Rows residual = bench.rows(before, width, Type::F32);
    bench.backend.add_experts(layer, Operand::normed(residual, bench.upload(norm), 1e-12f), residual, phase);
    Floats added = bench.download(residual);
    for (size_t i = 0; i < added.size(); ++i) added[i] -= before[i];
    added.resize((shown ? shown : tokens) * width);
    return added;
  };
}

}  // namespace

void expert_cases(Twins& twins) {
  const Mixture mixed{{7, 3, 256, 96}, 256, Type::Q4_K, Type::IQ4_XS, Type::Q6_K, Type::Q8_0};
  const Mixture fused{{300, 8, 32, 64}, 352, Type::F16, Type::F16, Type::BF16, Type::F32, true};
  const Mixture wide{{3, 2, 1056, 0}, 2336, Type::Q4_0, Type::Q5_1, Type::IQ4_NL, Type::F32};
  for (const Phase phase : {Phase::Prefill, Phase::Decode}) {
    const std::string name = phase == Phase::Prefill ? "experts in prefill, " : "experts in decode, ";
    twins.compare(name + "mixed types", 256, tolerance_of(twins, mixed.gate, phase), mixing(mixed, 5, phase));
    for (const float gain : {1.0f, 500.0f}) {  // with the second, gate x up is past F16
      const Mixture gated{{7, 3, 96, 0, true}, 256, Type::F16, Type::F16, Type::F16, Type::F16, true, gain};
      twins.compare(name + "GELU", 256, kFloatTolerance, mixing(gated, 5, phase));
    }
    if (twins.is_short) continue;
    for (const Type type : kTypes) {
      twins.compare(name + "type " + std::to_string(static_cast<int>(type)), 256, tolerance_of(twins, type, phase),
                    mixing({{3, 2, 256, 0}, 256, type, type, type, type}, 3, phase));
    }
    twins.compare(name + "many of them, fused", 352, kFloatTolerance, mixing(fused, 300, phase));
    twins.compare(name + "long rows", 2336, kEightBitTolerance, mixing(wide, 2, phase));
    twins.expect_identical(name + "a row alone and among 70", mixing(mixed, 1, phase), mixing(mixed, 70, phase, 1));
  }
}

}  // namespace pflash::test
