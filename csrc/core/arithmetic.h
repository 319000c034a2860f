#pragma once

#if defined(__CUDACC__) || defined(__HIPCC__)
#define PFLASH_SHARED __host__ __device__ inline
#else
#define PFLASH_SHARED inline
#endif

namespace pflash {

template <class T>
PFLASH_SHARED constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
PFLASH_SHARED constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

}  // namespace pflash
