// Everything the SIMD kernels include. It comes before the target pragma, so that inline functions shared with other
// files are never compiled with instructions that the CPU may lack.
#pragma once

#include <immintrin.h>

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
