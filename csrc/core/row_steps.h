// The steps between the products of a block that norms its results, as Gemma's do. Pointers are device pointers.
#pragma once

#include "core/tensor.h"

namespace pflash {

enum class Write { Replace, Add };

// out = (out, if it is added to, + norm(in) x weight) x gain, all in F32. `in` may be `out`.
struct NormedSum {
  const float* weight;
  float epsilon;
  Write write;
  const float* gain = nullptr;  // one number, or null
};

// In F16, a row of GELU-gated values is scaled down until none is larger. The norm after the next product cancels that.
constexpr float kLargestGated = 1024;

}  // namespace pflash
