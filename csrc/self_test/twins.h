// Runs the same seeded work on a fast back end and on the reference, and compares the results.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <future>
#include <random>
#include <string>
#include <vector>

#include "core/backend.h"
#include "core/half.h"
#include "self_test/self_test.h"
#include "self_test/twister.h"

namespace pflash::test {

using Floats = std::vector<float>;

// One side's memory and random numbers. Both sides draw the same numbers.
class Bench {
 public:
  explicit Bench(Backend& device, uint32_t seed = kUsualSeed) : backend(device), random(seed) {}

  Backend& backend;
  Twister random;

  // Exact in F16, so that both sides start from the same values.
  Floats normal(size_t count, float deviation = 1, float mean = 0);

  // Rows that rounding to 8 bits leaves as they are, whether a scale serves 32 values, 256 or a whole row.
  Floats exact_in_eight_bits(int count, int width);
  // Halves, ones and twos. A row that is divided by them and then normed with them stays exact.
  Floats powers_of_two(size_t count);

  template <class T>
  T* upload(const std::vector<T>& values) {
    uint8_t* data = buffers_.emplace_back(backend.allocate(values.size() * sizeof(T))).get();
    backend.upload(data, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(data);
  }

  // All ones is NaN in F16 and F32, so whatever is read before it is written shows.
  uint8_t* poisoned(size_t bytes) { return upload(std::vector<uint8_t>(bytes, 0xff)); }

  Rows blank_rows(int count, int width, TensorType type) {
    const int stride = round_up(width, 64);
    return {poisoned(count * row_bytes(type, stride)), type, count, width, stride};
  }

  Rows rows(const Floats& values, int width, TensorType type) {
    const Rows rows = blank_rows(static_cast<int>(values.size()) / width, width, type);
    std::vector<uint16_t> halves;
    for (const float value : values) halves.push_back(float_to_half(value));
    for (int row = 0; row < rows.count; ++row) {
      if (type == TensorType::F32) backend.upload(rows.row<float>(row), &values[row * width], 4 * width);
      if (type == TensorType::F16) backend.upload(rows.row<uint16_t>(row), &halves[row * width], 2 * width);
    }
    return rows;
  }

  Floats download(Rows rows) {
    std::vector<uint8_t> bytes(rows.count * row_bytes(rows.type, rows.stride));
    backend.download(bytes.data(), rows.data, bytes.size());
    Floats values(rows.count * rows.width);
    for (int row = 0; row < rows.count; ++row) {
      dequantize_row({&bytes[row * row_bytes(rows.type, rows.stride)], rows.type, 1, rows.width}, 0,
                     &values[row * rows.width]);
    }
    return values;
  }

 private:
  std::vector<Buffer> buffers_;
};

using Work = std::function<Floats(Bench&)>;

struct Twins {
  Backend &fast, &reference;
  bool is_short;     // one case for each kernel, and no more
  std::string only;  // what the names of the cases to run contain
  uint32_t seed;
  Verdict verdict = {};

  // The error is relative, and taken over each row of `width` values, so that one bad row cannot hide among many.
  void compare(const std::string& name, int width, double tolerance, const Work& work) {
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

  void expect_identical(const std::string& name, const Work& one, const Work& other) {
    if (is_short || name.find(only) == std::string::npos) return;
    Bench first(fast, seed), second(fast, seed);
    report(name + ": results differ", one(first) == other(second));
  }

  void report(const std::string& failure, bool ok) {
    verdict.passed += ok;
    if (!ok) verdict.failures.push_back(failure);
  }
};

void matmul_cases(Twins& twins);
void expert_cases(Twins& twins);
void fp8_cases(Twins& twins);
void integer_cases(Twins& twins);
void mixer_cases(Twins& twins);
void row_step_cases(Twins& twins);
void encoding_cases(Twins& twins);
void drafting_cases(Twins& twins);
void patch_cases(Twins& twins);
void sampling_cases(Twins& twins);
void scoring_cases(Twins& twins);

}  // namespace pflash::test
