// Runs the same seeded work on a fast back end and on the reference, and compares the results.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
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
  uint8_t* poisoned(size_t bytes);
  Rows blank_rows(int count, int width, TensorType type);
  Rows rows(const Floats& values, int width, TensorType type);
  Floats download(Rows rows);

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
  void compare(const std::string& name, int width, double tolerance, const Work& work);
  void expect_identical(const std::string& name, const Work& one, const Work& other);
  void report(const std::string& failure, bool ok);
};

DeltaLayer random_delta_net(Bench& bench, DeltaShape shape, size_t state_offset);

void matmul_cases(Twins& twins);
void block_cases(Twins& twins);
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
