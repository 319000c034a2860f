#include "core/integers.h"
#include "self_test/random_matrix.h"

namespace pflash::test {
namespace {

using Step = Operand::Step;
constexpr int kRows = 77;
// Rounding normal values to 8 bits moves a product by 0.5%, but with no bound: SwiGLU's outliers coarsen their groups,
// and a row's sum may nearly cancel. So the operands here are exact in 8 bits, and what is left is a few roundings to
// F16, of 2e-4 each. Quantised weights have more of them, and an offset that cancels much of their sums.
constexpr double kFloatTolerance = 1e-3, kQuantisedTolerance = 5e-3;
// A block's peak is under four deviations, so rounding it moves a product by under 4 / 127 / sqrt(12) = 0.9% on
// average. Where a matrix's offsets cancel much of a row's sums, that can be three times as much.
constexpr double kFoldedTolerance = 3e-2;
// AMX rounds both sides to BF16, by up to 2^-8 = 0.4% each, and a row's sums may partly cancel.
constexpr double kTileTolerance = 1e-2;

double tolerance_of(const Twins& twins, Type type, Phase phase) {
  if (!is_quantised(type)) return kFloatTolerance;
  if (phase == Phase::Prefill && twins.fast.description().rfind("cpu (amx", 0) == 0) return kTileTolerance;
  return is_folded(twins, type, phase) ? kFoldedTolerance : kQuantisedTolerance;
}

// What the step makes of it is exact in 8 bits.
Floats exact_operand(Bench& bench, int tokens, int columns, Step step, const Floats& norm) {
  Floats values;
  for (int token = 0; token < tokens; ++token) {
    Floats row = bench.exact_in_eight_bits(1, columns);
    if (step == Step::RmsNorm) std::transform(row.begin(), row.end(), norm.begin(), row.begin(), std::divides());
    if (step == Step::SwiGlu) {
      for (float& value : row) {
        const float gate = (16 + bench.random() % 80) / (bench.random() % 2 ? 32.0f : -32.0f);
        values.push_back(gate);
        value = half_to_float(float_to_half(value * (1 + std::exp(-gate)) / gate));
      }
    }
    values.insert(values.end(), row.begin(), row.end());
  }
  return values;
}

// As in the decoder: a normed operand gives activations, and the others are added to the residual.
Work product(std::vector<Type> types, int rows_each, int columns, int tokens, Step step, Phase phase, Fp8Use fp8 = {},
             bool in_integers = false) {
  const bool both_round = fp8.in_prefill || in_integers;
  return [=](Bench& bench) {
    const RandomMatrix weights(bench, types, rows_each, columns, fp8);
    const Type activations = bench.backend.activation_type();
    const int outputs = weights.matrix->rows(), width = step == Step::SwiGlu ? 2 * columns : columns;
    const bool normed = step == Step::RmsNorm;
    const Floats norm = both_round ? bench.normal(columns, 0.2f, 1) : bench.powers_of_two(columns);
    const Floats values = both_round ? bench.normal(tokens * width) : exact_operand(bench, tokens, columns, step, norm);
    const Rows in = bench.rows(values, width, normed ? Type::F32 : activations);
    const Rows out = normed ? bench.blank_rows(tokens, outputs, activations)
                            : bench.rows(bench.normal(tokens * outputs, 0.1f), outputs, Type::F32);
    bench.backend.matmul(*weights.matrix, {in, step, bench.upload(norm), 1e-5f}, out,
                         normed ? Write::Replace : Write::Add, phase);
    return bench.download(out);
  };
}

Work first_row_of(Work work, int width) {
  return [=](Bench& bench) {
    Floats values = work(bench);
    values.resize(width);
    return values;
  };
}

Work embedding(Type type, Fp8Use fp8 = {}) {
  return [=](Bench& bench) {
    const RandomMatrix table(bench, {type}, 11, 512, fp8);
    const Batch batch{
        Phase::Prefill, {}, {nullptr, bench.upload<RowInfo>({{10, 0, 0}, {0, 1, 0}, {7, 2, 0}}), nullptr}};
    const Rows out = bench.blank_rows(3, 512, Type::F32);
    bench.backend.embed(*table.matrix, batch, out);
    return bench.download(out);
  };
}

}  // namespace

// Rounding to E4M3 moves a product by 3%, so these tolerances tell whether both sides round alike.
void fp8_cases(Twins& twins) {
  constexpr double kTensorCoreTolerance = 5e-3;  // their FP8 sums keep about 14 bits
  const std::vector<Type> mixed{Type::BF16, Type::F16, Type::Q4_K};
  for (const ScaleRule rule : {ScaleRule::Amax, ScaleRule::Pow2, ScaleRule::Best}) {
    const std::string name = "FP8, rule " + std::to_string(static_cast<int>(rule));
    const Fp8Use by_block{true, false, false, rule}, by_row{true, true, false, rule},
        in_prefill{false, true, true, rule};
    twins.compare("embed, " + name, 512, 1e-6, embedding(Type::BF16, by_row));
    for (const Phase phase : {Phase::Prefill, Phase::Decode}) {
      twins.compare("stored, " + name, 300, kFloatTolerance,
                    product({Type::BF16, Type::F16}, 150, 576, 6, Step::None, phase, by_block));
    }
    if (!twins.fast.multiplies_fp8()) continue;
    for (const Step step : {Step::None, Step::RmsNorm, Step::SwiGlu}) {
      for (const int rows : {35, 80}) {  // only whole tiles have their scales applied in the GEMM
        twins.compare(
            "prefill, " + name + ", step " + std::to_string(static_cast<int>(step)) + ", rows " + std::to_string(rows),
            3 * rows, kTensorCoreTolerance, product(mixed, rows, 2304, 19, step, Phase::Prefill, in_prefill));
      }
    }
    twins.compare("stored, in prefill, " + name, 48, kTensorCoreTolerance,
                  product({Type::BF16}, 48, 8448, 1, Step::None, Phase::Prefill, {true, true, true, rule}));
  }
  if (!twins.fast.multiplies_fp8()) return;
  for (const Type type : kTypes) {
    twins.compare("FP8 prefill, type " + std::to_string(static_cast<int>(type)), 64, kTensorCoreTolerance,
                  product({type}, 64, 768, 9, Step::None, Phase::Prefill, {false, true, true}));
  }
}

// Rounding both sides moves a product by 0.9%. Where both twins do it, a few ties that fall the other way are left.
void integer_cases(Twins& twins) {
  constexpr double kRoundingTolerance = 2e-2;  // for the worst of many rows
  const auto long_product = [](std::vector<Type> types, int rows_each, int columns, int tokens, Step step) {
    return product(types, rows_each, columns, tokens, step, Phase::Prefill, {}, true);
  };
  twins.fast.prefer_integers(true);
  twins.compare("integers against floats", 140, kRoundingTolerance,
                long_product({Type::Q8_0}, 140, 192, kLongPrefill, Step::SwiGlu));
  twins.reference.prefer_integers(true);
  for (const Type type : kTypes) {  // a type of floats goes this way only beside a quantised one
    twins.compare("integers, type " + std::to_string(static_cast<int>(type)), 2 * 20, kQuantisedTolerance,
                  long_product({type, Type::Q4_0}, 20, 512, kLongPrefill, Step::None));
  }
  for (const Step step : {Step::None, Step::RmsNorm, Step::SwiGlu}) {  // several tiles, and an odd edge
    twins.compare("integers, mixed types", 3 * 87, kQuantisedTolerance,
                  long_product({Type::IQ4_NL, Type::F32, Type::Q5_1}, 87, 320, twins.is_short ? 450 : 2100, step));
  }
  twins.compare("integers, wide rows", 33, kQuantisedTolerance,
                long_product({Type::Q8_0}, 33, 2112, kLongPrefill, Step::RmsNorm));
  for (Backend* backend : {&twins.fast, &twins.reference}) backend->prefer_integers(false);
}

void matmul_cases(Twins& twins) {
  for (const Type type : kTypes) {
    const std::string name = "type " + std::to_string(static_cast<int>(type));
    const double tolerance = tolerance_of(twins, type, Phase::Decode);
    twins.compare("embed, " + name, 512, 1e-6, embedding(type));
    for (const Step step : {Step::None, Step::RmsNorm, Step::SwiGlu}) {
      if (twins.is_short && step != static_cast<Step>(static_cast<int>(type) % 3)) continue;
      const std::string label = name + ", step " + std::to_string(static_cast<int>(step));
      twins.compare("prefill, " + label, kRows, tolerance_of(twins, type, Phase::Prefill),
                    product({type}, kRows, 768, 37, step, Phase::Prefill));
      twins.compare("decode, " + label, kRows, tolerance, product({type}, kRows, 4352, 1, step, Phase::Decode));
      twins.compare("batch, " + label, kRows, tolerance, product({type}, kRows, 256, 6, step, Phase::Decode));
    }
    for (const int tokens : {11, 30, 50, 70}) {
      twins.expect_identical("a decoded row alone and among " + std::to_string(tokens) + ", " + name,
                             product({type}, kRows, 1280, 1, Step::RmsNorm, Phase::Decode),
                             first_row_of(product({type}, kRows, 1280, tokens, Step::RmsNorm, Phase::Decode), kRows));
    }
    twins.compare("a long prefill, " + name, 40, tolerance_of(twins, type, Phase::Prefill),
                  product({type}, 40, 512, 769, Step::None, Phase::Prefill));
  }
  for (const int tokens :
       {2, 3, 5, 8, 9, 16, 17, 32, 33, 64, 65, 130}) {  // each size of a set of tokens, whole and not
    twins.compare(
        "four-bit types, " + std::to_string(tokens) + " tokens", 2 * 35, kQuantisedTolerance,
        product({Type::IQ4_NL, Type::Q4_1}, 35, tokens % 2 ? 2304 : 2048, tokens, Step::SwiGlu, Phase::Decode));
  }
  for (const Step step : {Step::None, Step::RmsNorm, Step::SwiGlu}) {  // several tiles, and an odd edge
    twins.compare(
        "a long prefill of mixed types", 3 * 87, tolerance_of(twins, Type::Q5_1, Phase::Prefill),
        product({Type::IQ4_NL, Type::F32, Type::Q5_1}, 87, 320, twins.is_short ? 450 : 2100, step, Phase::Prefill));
  }
  for (const Type type : {Type::Q4_K, Type::Q5_0}) {  // a CPU cuts rows and columns into blocks
    if (twins.is_short) break;
    twins.compare("a prefill of many blocks, type " + std::to_string(static_cast<int>(type)), 1700,
                  tolerance_of(twins, type, Phase::Prefill),
                  product({type}, 1700, 2304, 7, Step::RmsNorm, Phase::Prefill));
  }
  if (!twins.is_short) {  // a GPU's blocks go round their buffers, and cross from one tile of rows to the next
    twins.compare("a large matrix", 3001, kQuantisedTolerance,
                  product({Type::Q6_K}, 3001, 16640, 2, Step::None, Phase::Decode));
  }
  if (!twins.is_short && twins.fast.card_memory()) {  // some blocks have whole tiles, and others share one
    for (const Step step : {Step::None, Step::RmsNorm}) {
      twins.compare("several sets of tokens", 9004, kQuantisedTolerance,
                    product({Type::Q4_K}, 9004, 512, 401, step, Phase::Prefill));
    }
  }
  for (const Phase phase : {Phase::Prefill, Phase::Decode}) {
    twins.compare("mixed types", 4 * 35, tolerance_of(twins, Type::Q4_K, phase),
                  product({Type::Q4_K, Type::Q4_K, Type::BF16, Type::Q6_K}, 35, 512, 7, Step::RmsNorm, phase));
    twins.compare("mixed scales", 4 * 35, tolerance_of(twins, Type::NVFP4, phase),
                  product(std::vector<Type>(4, Type::NVFP4), 35, 192, 7, Step::RmsNorm, phase));
    twins.compare("mixed types, many tokens", 3 * 35, tolerance_of(twins, Type::Q5_K, phase),
                  product({Type::Q5_K, Type::F32, Type::Q8_0}, 35, 512, 40, Step::None, phase));
    twins.compare("mixed types, many tokens, SwiGLU", 3 * 35, tolerance_of(twins, Type::Q5_K, phase),
                  product({Type::Q5_K, Type::F32, Type::Q8_0}, 35, 512, 40, Step::SwiGlu, phase));
    twins.compare("many tokens and outputs", 300, tolerance_of(twins, Type::Q8_0, phase),
                  product({Type::Q8_0}, 300, 160, 290, Step::None, phase));
    twins.compare("an odd number of groups", 40, tolerance_of(twins, Type::Q8_0, phase),
                  product({Type::Q8_0}, 40, 96, 3, Step::SwiGlu, phase));
  }
}

}  // namespace pflash::test
