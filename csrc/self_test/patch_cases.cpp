#include "self_test/twins.h"

namespace pflash::test {
namespace {

constexpr PatchOrder kOrder{6, 9, 3};
constexpr int kRows = 2 * kOrder.rows * kOrder.columns, kWidth = 608;

Floats cut(Bench& bench, TensorType type) {
  constexpr int kSide = 14;
  std::vector<uint8_t> bytes(kRows * kSide * kSide * 3);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(bench.random());
  const Rows out = bench.blank_rows(kRows, kWidth, type);
  bench.backend.cut_patches({bench.upload(bytes), kOrder, kSide, bench.upload(bench.normal(6))}, out);
  return bench.download(out);
}

Floats blend(Bench& bench) {
  constexpr int kTable = 5, kTaps = 4;
  std::vector<int> indices(kRows * kTaps);
  for (int& index : indices) index = static_cast<int>(bench.random() % kTable);
  const float* table = bench.upload(bench.normal(kTable * kWidth));
  const float* weights = bench.upload(bench.normal(indices.size()));
  const Rows out = bench.rows(bench.normal(kRows * kWidth), kWidth, TensorType::F32);
  bench.backend.add_blend({table, kTaps, bench.upload(indices), weights}, out);
  return bench.download(out);
}

Floats adjusted(Bench& bench, TensorType type) {
  const Rows rows = bench.rows(bench.normal(kRows * kWidth), kWidth, type);
  const Rows factors = bench.rows(bench.normal(kRows * kWidth), kWidth, type);
  bench.backend.adjust({{-1, 2}, factors, bench.upload(bench.normal(kWidth))}, rows, rows);
  return bench.download(rows);
}

Floats turned(Bench& bench, int size, bool as_gemma) {
  const AttentionShape shape{5, 5, size, 0, false, false};
  const float* norms = as_gemma ? bench.upload(bench.normal(3 * size)) : nullptr;
  const GridHeads heads{norms, 1e-6f, kOrder, bench.upload(bench.normal(size / 4)), as_gemma};
  const int width = shape.projected_width();
  const Rows projected = bench.rows(bench.normal(kRows * width), width, bench.backend.activation_type());
  bench.backend.turn_heads(heads, shape, projected);
  return bench.download(projected);
}

}  // namespace

void patch_cases(Twins& twins) {
  for (const bool in_floats : {false, true}) {
    const auto type = [=](Bench& bench) { return in_floats ? TensorType::F32 : bench.backend.activation_type(); };
    twins.compare("cutting patches", kWidth, 1e-3, [=](Bench& bench) { return cut(bench, type(bench)); });
    twins.compare("adjusting rows", kWidth, 1e-3, [=](Bench& bench) { return adjusted(bench, type(bench)); });
  }
  twins.compare("blending positions", kWidth, 1e-6, blend);
  for (const int size : {64, 72}) {
    for (const bool as_gemma : {false, true}) {
      twins.compare("turning heads of " + std::to_string(size), size, 1e-3,
                    [=](Bench& bench) { return turned(bench, size, as_gemma); });
    }
  }
}

}  // namespace pflash::test
