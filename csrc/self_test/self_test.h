// Compares every kernel of a back end with its plain twin on the CPU.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/backend.h"

namespace pflash::test {

constexpr uint32_t kUsualSeed = 7;

struct Verdict {
  int passed = 0;
  std::vector<std::string> failures;
  std::vector<std::string> narrow_passes;  // with an error of over half their bound
};

// A launch must not depend on what it does not use, so these have cases that can be left out.
struct Extras {
  bool fp8 = true, experts = true, integers = true;
};

// It leaves the back end with no preference for integers.
Verdict self_test(Backend& backend, bool is_short, Extras extras, const std::string& only = "",
                  uint32_t seed = kUsualSeed);

// The seconds that a typical product of a long prefill takes.
double time_long_product(Backend& backend);

}  // namespace pflash::test
