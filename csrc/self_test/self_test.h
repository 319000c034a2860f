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

Verdict self_test(Backend& backend, bool is_short);

}  // namespace pflash::test
