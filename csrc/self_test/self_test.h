// Compares every kernel of a back end with its plain twin on the CPU.
#pragma once

#include <string>
#include <vector>

#include "core/backend.h"

namespace pflash::test {

struct Verdict {
  int passed = 0;
  std::vector<std::string> failures;
};

// A launch without FP8 must not depend on it, so its cases are asked for separately.
Verdict self_test(Backend& backend, bool is_short, bool with_fp8);

}  // namespace pflash::test
