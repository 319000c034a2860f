// The vendor's side of the shared kernels: launching, lanes and byte arithmetic.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "gpu/runtime.h"

namespace pflash::gpu {

constexpr int kWarp = 32;

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, size_t shared_bytes, Stream stream,
            Arguments... arguments) {
  if (shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
          "reserve shared memory");
  }
  kernel<<<grid, threads, shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError(), "launch a kernel");
}

template <class T>
__device__ inline T from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

__device__ inline unsigned thread_index_afresh() { return threadIdx.x; }
__device__ inline void sync_warp() { __syncwarp(); }
__device__ inline int dot_bytes(uint32_t a, uint32_t b, int sum) { return __dp4a(int(a), int(b), sum); }
// Byte i of the result is byte (selector >> 4i) & 7 of {low, high}.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

__device__ inline float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// For what is read once, and should not push anything out of the L1 cache.
__device__ inline uint4 load_streaming(const void* from) {
  uint4 words;
  asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
      : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
      : "l"(from));
  return words;
}

}  // namespace pflash::gpu
