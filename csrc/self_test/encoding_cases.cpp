#include "self_test/twins.h"

namespace pflash::test {
namespace {

Batch batch_of(Bench& bench, const std::vector<int>& lengths) {
  Batch batch{Phase::Prefill, {}, {}};
  std::vector<RowInfo> rows;
  for (const int length : lengths) {
    const int span = static_cast<int>(batch.spans.size());
    batch.spans.push_back({static_cast<int>(rows.size()), length, 0, 0, nullptr});
    for (int position = 0; position < length; ++position) rows.push_back({0, position, span});
  }
  batch.tables = {bench.upload(batch.spans), bench.upload(rows), nullptr};
  return batch;
}

void row_cases(Twins& twins) {
  constexpr int kRows = 11;
  for (const int width : {96, 384}) {
    for (const int kind : {0, 1, 2}) {
      const bool is_first = kind == 1, is_rms = kind == 2;
      twins.compare("layer norm of " + std::to_string(width), width, 1e-3, [=](Bench& bench) {
        const auto weights = [&](int count) { return bench.upload(bench.normal(count)); };
        const RowInfo* positions = is_first ? batch_of(bench, {4, kRows - 4}).tables.rows : nullptr;
        const float* offsets = is_rms ? nullptr : weights(kRows * width);
        const LayerNorm norm{weights(width), weights(width), 1e-12f, offsets, positions, is_first, !is_rms};
        const Rows residual = bench.rows(bench.normal(kRows * width, 3, 2), width, TensorType::F32);
        const Rows normed = bench.blank_rows(kRows, width, bench.backend.activation_type());
        bench.backend.layer_norm(norm, residual, normed);
        Floats both = bench.download(residual);
        for (const float value : bench.download(normed)) both.push_back(value);
        return both;
      });
    }
    for (const Activation activation : {Activation::None, Activation::Gelu, Activation::TanhGelu}) {
      const double tolerance = twins.fast.activation_type() == TensorType::F32 ? 1e-6 : 1e-3;
      twins.compare("activation " + std::to_string(static_cast<int>(activation)), width, tolerance, [=](Bench& bench) {
        const Rows rows = bench.rows(bench.normal(kRows * width, 2), width, bench.backend.activation_type());
        bench.backend.activate(activation, bench.upload(bench.normal(width)), rows);
        return bench.download(rows);
      });
    }
    for (const Pooling pooling : {Pooling::Mean, Pooling::First}) {
      twins.compare("pooling of " + std::to_string(width), width, 1e-6, [=](Bench& bench) {
        const Rows in = bench.rows(bench.normal(kRows * width), width, TensorType::F32);
        const Rows out = bench.blank_rows(3, width, TensorType::F32);
        bench.backend.pool_spans(pooling, batch_of(bench, {3, 1, kRows - 4}), in, out);
        return bench.download(out);
      });
    }
  }
}

// The last `kept` rows of the result, which has the same input whatever comes before it.
Floats attend(Bench& bench, int size, const std::vector<int>& lengths, int kept) {
  const AttentionShape shape{3, 3, size, 0, false, false};
  const Batch batch = batch_of(bench, lengths);
  const int rows = batch.spans.back().first_row + lengths.back();
  Floats values = bench.normal(rows * shape.projected_width(), 1.5f);
  std::reverse(values.begin(), values.end());
  const Rows projected = bench.rows(values, shape.projected_width(), bench.backend.activation_type());
  const Rows out = bench.blank_rows(rows, shape.mixed_width(), bench.backend.activation_type());
  bench.backend.attend_both_ways(shape, batch, projected, out);
  const Floats mixed = bench.download(out);
  return {mixed.end() - std::min(kept, rows) * shape.mixed_width(), mixed.end()};
}

}  // namespace

void encoding_cases(Twins& twins) {
  row_cases(twins);
  for (const int size : {32, 64, 72}) {
    const std::string name = "attention both ways, heads of " + std::to_string(size);
    twins.compare(name, size, 3e-3, [=](Bench& bench) { return attend(bench, size, {1, 64, 17, 131, 2}, 1000); });
    twins.expect_identical(
        name + ", alone and in a batch", [=](Bench& bench) { return attend(bench, size, {70}, 70); },
        [=](Bench& bench) { return attend(bench, size, {5, 130, 70}, 70); });
  }
  if (twins.is_short) return;
  twins.compare("attention both ways, many tiles", 72, 3e-3,
                [](Bench& bench) { return attend(bench, 72, {9, 600}, 609); });
}

}  // namespace pflash::test
