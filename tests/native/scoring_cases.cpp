#include "twins.h"

namespace pflash::test {

void scoring_cases(Twins& twins) {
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
