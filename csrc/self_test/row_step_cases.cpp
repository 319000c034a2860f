#include "self_test/twins.h"

namespace pflash::test {
namespace {

constexpr int kRows = 5;
constexpr TensorType kFloats = TensorType::F32;

// Far past F16.
Rows huge_rows(Bench& bench, int width) {
  Floats values = bench.normal(kRows * width);
  for (float& value : values) value *= 1e6f;
  return bench.rows(values, width, kFloats);
}

Work normed_sum(int width, Write write) {
  return [=](Bench& bench) {
    const Rows in = huge_rows(bench, width);
    const Rows out = write == Write::Add ? bench.rows(bench.normal(kRows * width), width, kFloats) : in;
    const float* gain = write == Write::Add ? bench.upload(Floats{0.7f}) : nullptr;
    bench.backend.add_normed({bench.upload(bench.normal(width, 0.3f, 1)), 1e11f, write, gain}, in, out);
    return bench.download(out);
  };
}

// Rows whose products pass `kLargestGated` are compared by direction alone.
Work gating(int width, float deviation, bool from_floats) {
  return [=](Bench& bench) {
    const TensorType type = bench.backend.activation_type();
    const Rows both = bench.rows(bench.normal(kRows * 2 * width, deviation), 2 * width, from_floats ? kFloats : type);
    const Rows gates = columns_of(both, 0, width), out = from_floats ? bench.blank_rows(kRows, width, type) : gates;
    bench.backend.gate_by_gelu(gates, columns_of(both, width, width), out);
    Floats values = bench.download(out);
    for (auto row = values.begin(); row != values.end(); row += width) {
      float largest = kLargestGated;
      std::for_each(row, row + width, [&](float value) { largest = std::max(largest, std::fabs(value)); });
      std::for_each(row, row + width, [&](float& value) { value /= largest; });
    }
    return values;
  };
}

Floats undone_norm(Bench& bench) {
  const Rows source = huge_rows(bench, 608), product = bench.rows(bench.normal(kRows * 300), 300, kFloats);
  bench.backend.undo_norm(source, 1e11f, product);
  return bench.download(product);
}

Floats capped(Bench& bench) {
  const Rows rows = bench.rows(bench.normal(2 * 9001, 50), 9001, kFloats);
  bench.backend.cap_softly(30, rows);
  return bench.download(rows);
}

}  // namespace

void row_step_cases(Twins& twins) {
  for (const int width : {96, 5376}) {
    twins.compare("a normed sum", width, 1e-5, normed_sum(width, Write::Add));
    twins.compare("a norm in place", width, 1e-5, normed_sum(width, Write::Replace));
  }
  twins.compare("GELU gates", 21504, 1e-3, gating(21504, 2, false));
  twins.compare("GELU gates past F16", 2112, 1e-3, gating(2112, 2000, false));
  twins.compare("GELU gates from floats", 32, 1e-3, gating(32, 2, true));
  twins.compare("an undone norm", 300, 1e-5, undone_norm);
  twins.compare("a soft cap", 9001, 1e-5, capped);
}

}  // namespace pflash::test
