// Reductions and conversions that all kernels share. Every reduction has a fixed order.
#pragma once

#ifdef PFLASH_HIP
#include "gpu/hip/primitives.cuh"
#else
#include "gpu/cuda/primitives.cuh"
#endif

namespace pflash::gpu {

constexpr float kLog2E = 1.44269504f;

__device__ inline unsigned lane_index() { return threadIdx.x % kWarp; }
__device__ inline unsigned warp_index() { return threadIdx.x / kWarp; }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each run of `Lanes` adjacent lanes.
template <int Lanes = kWarp, class T, class Combine>
__device__ inline T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int mask = Lanes / 2; mask > 0; mask /= 2) value = combine(value, from_lane_xor(value, mask));
  return value;
}

template <class Combine>
__device__ inline float reduce_block(float value, Combine combine) {
  __shared__ float partial[32];
  value = reduce_lanes(value, combine);
  __syncthreads();  // an earlier call may still be reading
  if (lane_index() == 0) partial[warp_index()] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, partial[warp]);
  return value;
}

// Of the threads with the highest score, the lowest token. Floats hold token ids exactly.
__device__ inline int winner_of(float score, int token) {
  return static_cast<int>(-reduce_block(score == reduce_block(score, Largest{}) ? -token : -INFINITY, Largest{}));
}

__device__ inline uint32_t pack_pair(float low, float high) {
  const half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float half_bits_to_float(uint32_t bits) { return __half2float(__ushort_as_half(bits & 0xffff)); }
__device__ inline float unpack_pair(uint32_t pair, int which) { return half_bits_to_float(pair >> 16 * which); }

// Keeps NaN, which has to reach the caller's check of the result.
__device__ inline float saturate_half(float value) {
  return fabsf(value) > 65504.f ? copysignf(65504.f, value) : value;
}

template <class T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Packed {
  T values[Count];
};

// Consecutive values in one or two aligned accesses.
template <int Count, class T>
__device__ inline void load_values(const T* from, float (&out)[Count]) {
  const auto packed = *reinterpret_cast<const Packed<T, Count>*>(from);
#pragma unroll
  for (int i = 0; i < Count; ++i) out[i] = static_cast<float>(packed.values[i]);
}

template <int Count>
__device__ inline void store_values(float* to, const float (&values)[Count]) {
  Packed<float, Count> packed;
#pragma unroll
  for (int i = 0; i < Count; ++i) packed.values[i] = values[i];
  *reinterpret_cast<Packed<float, Count>*>(to) = packed;
}

template <int Count>
__device__ inline void store_values(half* to, const float (&values)[Count]) {
  Packed<uint32_t, Count / 2> packed;
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) packed.values[i] = pack_pair(values[2 * i], values[2 * i + 1]);
  *reinterpret_cast<Packed<uint32_t, Count / 2>*>(to) = packed;
}

template <int Count>
__device__ inline float sum_of_squares(const float (&values)[Count]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) sum = fmaf(values[i], values[i], sum);
  return sum;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

}  // namespace pflash::gpu
