// AMD's side of the shared kernels. A "warp" is 32 lanes here too, so a wave of 64 holds two.
#pragma once

#include <hip/hip_runtime.h>
// It needs the runtime's header first.
#include <hip/hip_fp16.h>

#include <cstdint>

#include "gpu/runtime.h"

namespace pflash::gpu {

constexpr int kWarp = 32;

// Here every kernel starts in its turn.
enum class Start { InTurn, Early };
__device__ inline void let_next_start() {}
__device__ inline void await_inputs() {}
__device__ inline void prefetch(const void*) {}

template <Start = Start::InTurn, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, size_t shared_bytes, Stream stream,
            Arguments... arguments) {
  kernel<<<grid, dim3(threads), shared_bytes, stream>>>(arguments...);
  check(hipGetLastError(), "launch a kernel");
}

template <class T>
__device__ inline T from_lane_xor(T value, int mask) {
  return __shfl_xor(value, mask, kWarp);
}

// threadIdx.x, which the compiler cannot see through. What is worked out from it is then not kept in registers across a
// loop, where this compiler would rather spill than work it out again.
__device__ inline unsigned thread_index_afresh() {
  unsigned index = threadIdx.x;
#ifdef __HIP_DEVICE_COMPILE__
  asm volatile("" : "+v"(index));
#endif
  return index;
}

// Has the value worked out here. This compiler would put that off, and let what it depends on pile up in registers.
__device__ inline void settle([[maybe_unused]] float& value) {
#ifdef __HIP_DEVICE_COMPILE__
  asm volatile("" : "+v"(value));
#endif
}

__device__ inline void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ inline int dot_bytes(uint32_t a, uint32_t b, int sum) {
#if defined(__GFX11__) || defined(__GFX12__)
  return __builtin_amdgcn_sudot4(true, int(a), true, int(b), sum, false);
#else
  return __builtin_amdgcn_sdot4(int(a), int(b), sum, false);
#endif
}

// Byte i of the result is byte (selector >> 4i) & 7 of {low, high}.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t bytes = __builtin_amdgcn_perm(selector >> 4, selector, 0x05010400) & 0x07070707;
  return __builtin_amdgcn_perm(high, low, bytes);
}

// The table's bytes for the four nibbles of one side of a word.
template <uint32_t A, uint32_t B, uint32_t C, uint32_t D>
__device__ inline uint32_t look_up_bytes(uint32_t nibbles, int side) {
  const uint32_t index = nibbles >> 16 * side;
  return pick_bytes(pick_bytes(A, B, index), pick_bytes(C, D, index), (index >> 1 & 0x4444) | 0x3210);
}

__device__ inline float fast_exp2(float x) { return __builtin_exp2f(x); }

__device__ inline uint4 load_streaming(const void* from) { return *static_cast<const uint4*>(from); }

}  // namespace pflash::gpu
