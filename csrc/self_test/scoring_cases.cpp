#include "self_test/twins.h"

namespace pflash::test {

static void probe_cases(Twins& twins) {
  for (const auto& [hidden, outputs] : {std::pair{256, 3}, {300, 1}, {7, 2}}) {
    constexpr int kWidth = 576, kRows = 19;
    twins.compare(
        "probe of " + std::to_string(hidden), kRows - 1, 1e-5, [hidden = hidden, outputs = outputs](Bench& bench) {
          const auto weights = [&](int count, float deviation) { return bench.upload(bench.normal(count, deviation)); };
          const ProbeNetwork network{hidden,
                                     outputs,
                                     1e-5f,
                                     outputs == 1,
                                     weights(kWidth, 1),
                                     weights(kWidth, 1),
                                     weights(kWidth * hidden, 0.05f),
                                     weights(hidden, 1),
                                     weights(outputs * hidden, 1),
                                     weights(outputs, 1)};
          std::vector<int> slots(kRows);
          for (int row = 0; row < kRows; ++row) slots[row] = kRows - 2 - row;  // the last is dropped
          const Rows features = bench.rows(bench.normal(kRows * kWidth, 3, 2), kWidth, TensorType::F32);
          const Rows values = bench.blank_rows(1, outputs * (kRows - 1), TensorType::F32);
          bench.backend.run_probe({network, bench.upload(slots), values.row<float>(0), kRows - 1}, features);
          return bench.download(values);
        });
  }
}

static void real_attention_cases(Twins& twins) {
  constexpr int kSize = 64, kKeys = 301, kQueries = 70;
  for (const bool adjacent : {false, true}) {
    twins.compare("stored heads with RoPE", kSize, 1e-5, [adjacent](Bench& bench) {
      const Rows projected = bench.rows(bench.normal(2 * kSize), kSize, bench.backend.activation_type());
      const Rows vectors = bench.blank_rows(2, kSize, TensorType::F32);
      const Rotary rotary{bench.upload<RowInfo>({{0, 5, 0}, {0, 9000, 0}}), bench.upload(bench.normal(16)), 32,
                          adjacent};
      bench.backend.store_heads({0, 1, kSize, nullptr, bench.upload(bench.normal(kSize)), 1e-6f,
                                 bench.upload<int>({1, 0}), vectors.row<float>(0), 2, rotary},
                                projected);
      return bench.download(vectors);
    });
  }
  twins.compare("causal peaks", kKeys, 1e-4, [](Bench& bench) {
    const Rows peaks = bench.rows(Floats(kQueries * kKeys, 1.0f / 1024), kQueries * kKeys, TensorType::F32);
    bench.backend.add_attention_mass({bench.upload(bench.normal(kQueries * kSize, 2)),
                                      bench.upload(bench.normal(kKeys * kSize)), kQueries, kKeys, kSize,
                                      bench.upload(std::vector<uint8_t>(kKeys, 1)), 1, peaks.row<float>(0), 200, true});
    return bench.download(peaks);
  });
}

void scoring_cases(Twins& twins) {
  probe_cases(twins);
  real_attention_cases(twins);
  for (const int size : {64, 256}) {
    twins.compare("stored heads of " + std::to_string(size), size, 1e-5, [size](Bench& bench) {
      constexpr int kHeads = 9, kSlots = 3;
      const int width = (kHeads + 1) * size;
      const Rows projected = bench.rows(bench.normal(4 * width), width, bench.backend.activation_type());
      const Rows vectors = bench.blank_rows(kHeads * kSlots, size, TensorType::F32);
      bench.backend.store_heads(
          {size, kHeads, size, bench.upload(bench.normal(width)), bench.upload(bench.normal(size)), 1e-6f,
           bench.upload<int>({2, -1, 0, 1}), vectors.row<float>(0), kSlots},
          projected);
      return bench.download(vectors);
    });

    for (const int queries : {1, 70}) {
      constexpr int kKeys = 1301;
      twins.compare("mass of " + std::to_string(queries) + " queries", 1, 1e-4, [=](Bench& bench) {
        std::vector<uint8_t> visible(kKeys);
        for (uint8_t& flag : visible) flag = bench.random() % 8 != 0;
        const Rows mass = bench.rows(Floats(kKeys, 1.0f / 1024), kKeys, TensorType::F32);
        bench.backend.add_attention_mass({bench.upload(bench.normal(queries * size, 2)),
                                          bench.upload(bench.normal(kKeys * size)), queries, kKeys, size,
                                          bench.upload(visible), 0.25f, mass.row<float>(0)});
        return bench.download(mass);
      });
    }
  }
}

}  // namespace pflash::test
