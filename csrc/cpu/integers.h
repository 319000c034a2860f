// The twin of a GPU's integer prefill, which core/integers.h describes.
#pragma once

#include <vector>

#include "core/tensor.h"

namespace pflash::cpu {

// Whether a GPU that prefers integers would use them for a prefill of this many tokens.
bool suits_integers(const std::vector<Tensor>& parts, int tokens);

// Leaves each code times its scale.
void turn_and_round(float* values, int count);

}  // namespace pflash::cpu
