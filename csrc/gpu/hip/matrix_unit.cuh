// The instructions that span a wave, on each family of AMD cards. tests/native/emulated_matrix_unit.cuh is their twin.
#pragma once

#include "gpu/hip/families.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

#if defined(__GFX12__)
constexpr Family kFamily = Family::Rdna4;
#elif defined(__GFX11__)
constexpr Family kFamily = Family::Rdna3;
#elif defined(__HIP_DEVICE_COMPILE__) && __AMDGCN_WAVEFRONT_SIZE == 32 || defined(__GFX10__)
constexpr Family kFamily = Family::Rdna2;
#else
constexpr Family kFamily = Family::Cdna;  // the host's pass sees this too, so no launch may depend on it
#endif
using Unit = UnitShape<kFamily>;

template <class T>
__device__ inline T from_wave_xor(T value, int mask) {
  return __shfl_xor(value, mask, Unit::kWave);
}

__device__ inline bool any_in_wave(bool condition) { return __any(condition); }

#ifdef __HIP_DEVICE_COMPILE__
template <class Value, int Count>
using Vector __attribute__((ext_vector_type(Count))) = Value;

__device__ inline float add_dot(uint32_t x, uint32_t y, float sum) {
  using Halves = Vector<_Float16, 2>;
  return __builtin_amdgcn_fdot2(__builtin_bit_cast(Halves, x), __builtin_bit_cast(Halves, y), sum, false);
}
__device__ inline int add_dot(uint32_t x, uint32_t y, int sum) { return dot_bytes(x, y, sum); }

template <int Element = 0, class T>
__device__ inline void add_dots(const uint32_t* x, const uint32_t* y, T* sums) {
  constexpr int kRowShare = 0x150;  // every lane reads one lane of its row of 16
#pragma unroll
  for (int pair = 0; pair < Unit::kPairs; ++pair) {
    const int theirs = __builtin_amdgcn_update_dpp(0, int(x[pair]), kRowShare + Element, 0xf, 0xf, true);
    sums[Element] = add_dot(theirs, y[pair], sums[Element]);
  }
  if constexpr (Element + 1 < Unit::kRun) add_dots<Element + 1>(x, y, sums);
}
#endif

// sums += x y^T for two 16 x 16 blocks, laid out as families.h says.
__device__ inline void multiply_blocks([[maybe_unused]] const uint32_t* x, [[maybe_unused]] const uint32_t* y,
                                       [[maybe_unused]] float* sums) {
#ifdef __HIP_DEVICE_COMPILE__
  Vector<_Float16, 2 * Unit::kPairs> left, right;
  Vector<float, Unit::kRun> result;
  __builtin_memcpy(&left, x, sizeof(left));
  __builtin_memcpy(&right, y, sizeof(right));
  __builtin_memcpy(&result, sums, sizeof(result));
#if defined(__GFX12__)
  result = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(left, right, result);
#elif defined(__GFX11__)
  result = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(left, right, result);
#elif __AMDGCN_WAVEFRONT_SIZE == 32 || defined(__GFX10__)
  return add_dots(x, y, sums);
#else
  result = __builtin_amdgcn_mfma_f32_16x16x16f16(left, right, result, 0, 0, 0);
#endif
  if (kFamily != Family::Cdna) asm volatile("" : "+v"(result));  // or products are put off, and their operands pile up
  __builtin_memcpy(sums, &result, sizeof(result));
#endif
}

// The same for rows of 32 signed bytes. Most cards take 16 at a time, which is half of what each lane has.
__device__ inline void multiply_blocks([[maybe_unused]] const uint32_t* x, [[maybe_unused]] const uint32_t* y,
                                       [[maybe_unused]] int* sums) {
#ifdef __HIP_DEVICE_COMPILE__
  Vector<int, Unit::kPairs> left, right;
  Vector<int, Unit::kRun> result;
  __builtin_memcpy(&left, x, sizeof(left));
  __builtin_memcpy(&right, y, sizeof(right));
  __builtin_memcpy(&result, sums, sizeof(result));
#if defined(__GFX12__)
  result = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, left.lo, true, right.lo, result, false);
  result = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, left.hi, true, right.hi, result, false);
#elif defined(__GFX11__)
  result = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, left.lo, true, right.lo, result, false);
  result = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, left.hi, true, right.hi, result, false);
#elif __AMDGCN_WAVEFRONT_SIZE == 32 || defined(__GFX10__)
  return add_dots(x, y, sums);
#elif defined(__gfx908__) || defined(__gfx90a__)
  result = __builtin_amdgcn_mfma_i32_16x16x16i8(left.lo, right.lo, result, 0, 0, 0);
  result = __builtin_amdgcn_mfma_i32_16x16x16i8(left.hi, right.hi, result, 0, 0, 0);
#else
  result = __builtin_amdgcn_mfma_i32_16x16x32_i8(__builtin_bit_cast(long, left), __builtin_bit_cast(long, right),
                                                 result, 0, 0, 0);
#endif
  __builtin_memcpy(sums, &result, sizeof(result));
#endif
}

}  // namespace pflash::gpu
