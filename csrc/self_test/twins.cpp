#include "self_test/twins.h"

#include <cstdio>
#include <future>

namespace pflash::test {

uint8_t* Bench::poisoned(size_t bytes) { return upload(std::vector<uint8_t>(bytes, 0xff)); }

Rows Bench::blank_rows(int count, int width, TensorType type) {
  const int stride = round_up(width, 64);
  return {poisoned(count * row_bytes(type, stride)), type, count, width, stride};
}

Rows Bench::rows(const Floats& values, int width, TensorType type) {
  const Rows rows = blank_rows(static_cast<int>(values.size()) / width, width, type);
  std::vector<uint16_t> halves;
  for (const float value : values) halves.push_back(float_to_half(value));
  for (int row = 0; row < rows.count; ++row) {
    if (type == TensorType::F32) backend.upload(rows.row<float>(row), &values[row * width], 4 * width);
    if (type == TensorType::F16) backend.upload(rows.row<uint16_t>(row), &halves[row * width], 2 * width);
  }
  return rows;
}

Floats Bench::download(Rows rows) {
  std::vector<uint8_t> bytes(rows.count * row_bytes(rows.type, rows.stride));
  backend.download(bytes.data(), rows.data, bytes.size());
  Floats values(rows.count * rows.width);
  for (int row = 0; row < rows.count; ++row) {
    dequantize_row({&bytes[row * row_bytes(rows.type, rows.stride)], rows.type, 1, rows.width}, 0,
                   &values[row * rows.width]);
  }
  return values;
}

void Twins::compare(const std::string& name, int width, double tolerance, const Work& work) {
  if (name.find(only) == std::string::npos) return;
  Bench fast_side(fast, seed), reference_side(reference, seed);
  auto on_reference = std::async(std::launch::async, work, std::ref(reference_side));
  const Floats got = work(fast_side), wanted = on_reference.get();
  double worst = got.size() == wanted.size() && !got.empty() ? 0 : NAN;
  for (size_t start = 0; start < got.size() && !std::isnan(worst); start += width) {
    double error = 0, size = 0;
    for (size_t i = start; i < start + width; ++i) {
      error += std::pow(double{got[i]} - wanted[i], 2);
      size += std::pow(double{wanted[i]}, 2);
    }
    if (!(std::sqrt(error / size) <= worst)) worst = std::sqrt(error / size);
  }
  char figures[64];
  std::snprintf(figures, sizeof(figures), ": error %.3g, bound %.3g", worst, tolerance);
  report(name + figures, worst <= tolerance);
  if (worst <= tolerance && worst > tolerance / 2) verdict.narrow_passes.push_back(name + figures);
}

void Twins::expect_identical(const std::string& name, const Work& one, const Work& other) {
  if (is_short || name.find(only) == std::string::npos) return;
  Bench first(fast, seed), second(fast, seed);
  report(name + ": results differ", one(first) == other(second));
}

void Twins::report(const std::string& failure, bool ok) {
  verdict.passed += ok;
  if (!ok) verdict.failures.push_back(failure);
}

}  // namespace pflash::test
