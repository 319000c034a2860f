// Everything the SIMD kernels include. It comes before the target pragma, so that inline functions shared with other
// files are never compiled with instructions that the CPU may lack.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/codebook_groups.h"
#include "core/half.h"
#include "cpu/kernels.h"

#define PFLASH_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define PFLASH_BEGIN_TARGET(features) \
  PFLASH_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PFLASH_END_TARGET PFLASH_PRAGMA(clang attribute pop)
#else
#define PFLASH_BEGIN_TARGET(features) PFLASH_PRAGMA(GCC push_options) PFLASH_PRAGMA(GCC target(features))
#define PFLASH_END_TARGET PFLASH_PRAGMA(GCC pop_options)
#endif

#define PFLASH_INLINE inline __attribute__((always_inline))
#define PFLASH_UNROLL PFLASH_PRAGMA(GCC unroll 16)
#define PFLASH_ROLLED PFLASH_PRAGMA(GCC unroll 1)

namespace pflash::cpu {

// Fills in all but the codes, from the largest magnitude and the sums of the first 16 codes and of all.
inline void describe_group(float largest, float first, float sum, bool broken, QuantGroup& out) {
  out.scale = broken ? std::numeric_limits<float>::quiet_NaN() : largest / 127;
  out.total = out.scale * sum;
  out.bias = broken ? 0 : static_cast<int32_t>(-128 * sum);
  out.first_half_bias = broken ? 0 : static_cast<int32_t>(-128 * first);
}

}  // namespace pflash::cpu
