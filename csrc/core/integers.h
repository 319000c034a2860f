// The arithmetic of a long prefill in 8-bit integers. Each block of a row of weights or inputs is turned by a Hadamard
// matrix, which leaves their product as it was and spreads an outlier over the block. Then it is rounded to codes that
// share one scale.
#pragma once

#include <vector>

#include "core/arithmetic.h"
#include "core/tensor.h"

namespace pflash {

constexpr int kIntegerBlock = 64;
constexpr float kLargestCode = 127;

// From this many tokens on, it pays to convert a whole matrix before it is multiplied.
constexpr int kLongPrefill = 449;

// Whether a matrix has whole steps, and is quantised but for small parts, such as a delta net's gates.
template <class Part>
bool is_quantised_in_steps(const std::vector<Part>& parts, int step) {
  constexpr int kMostFloatRows = 256;
  int float_rows = 0, quantised_rows = 0;
  for (const Part& part : parts) (is_quantised(part.type) ? quantised_rows : float_rows) += part.rows;
  return parts.front().columns % step == 0 && quantised_rows > 0 && float_rows <= kMostFloatRows;
}

// An integer under 2^22 that is added to this float, or to its bits, gives the same result. So neither way needs a
// conversion, and a float that is added is rounded.
constexpr float kPlanted = 12582912;
constexpr int kPlantedBits = 0x4b400000;

// `peak` is the largest magnitude of a block's sums and differences, which are eight times its turned values.
struct BlockScale {
  float to_codes, of_codes;

  PFLASH_SHARED explicit BlockScale(float peak) : to_codes(peak > 1e-30f ? kLargestCode / peak : 0) {
    // Without its two lowest bits, the scale's product with kPlanted is exact.
    const float scale = peak * (0.125f / kLargestCode);
    uint32_t bits;
    __builtin_memcpy(&bits, &scale, sizeof(bits));
    bits &= ~3u;
    __builtin_memcpy(&of_codes, &bits, sizeof(bits));
  }
};

}  // namespace pflash
