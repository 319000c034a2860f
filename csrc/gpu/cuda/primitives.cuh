// The vendor's side of the shared kernels: launching, lanes and byte arithmetic.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "gpu/runtime.h"

namespace pflash::gpu {

constexpr int kWarp = 32;

// From sm_90, an early kernel starts once all blocks of the kernel before it have ended or called `let_next_start`.
// Until it calls `await_inputs`, which at least one of each block's threads must, a thread may only read weights and a
// batch's tables.
enum class Start { InTurn, Early };

// Lets the kernel have that much shared memory on the current card, and returns whether it can start early there.
bool prepare_kernel(const void* kernel, size_t shared_bytes);

// Each `Cluster` neighbouring blocks form a cluster.
template <Start When = Start::InTurn, unsigned Cluster = 1, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, size_t shared_bytes, Stream stream,
            Arguments... arguments) {
  const bool can_start_early = prepare_kernel(reinterpret_cast<const void*>(kernel), shared_bytes);
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, stream, attributes, 0};
  if (When == Start::Early && can_start_early) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (Cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {Cluster, 1, 1};
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Into the L2 cache, which is always safe.
__device__ inline void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

template <class T>
__device__ inline T from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

__device__ inline unsigned thread_index_afresh() { return threadIdx.x; }
__device__ inline void settle(float&) {}
__device__ inline void sync_warp() { __syncwarp(); }
__device__ inline int dot_bytes(uint32_t a, uint32_t b, int sum) { return __dp4a(int(a), int(b), sum); }
// Byte i of the result is byte (selector >> 4i) & 7 of {low, high}.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

// The table's bytes for the four nibbles of one side of a word. Bytes that are 8 apart must have the same sign: asked
// for a byte past its eight, `prmt` repeats a sign, so each half of the table leaves a known filler where the other
// answers.
template <uint32_t A, uint32_t B, uint32_t C, uint32_t D>
__device__ inline uint32_t look_up_bytes(uint32_t nibbles, int side) {
  static_assert(((A ^ C) & 0x80808080) == 0 && ((B ^ D) & 0x80808080) == 0);
  constexpr uint32_t kFillerA = (A >> 7 & 0x01010101) * 0xff, kFillerB = (B >> 7 & 0x01010101) * 0xff;
  const uint32_t zero = threadIdx.y;  // or the compiler loads a constant anew for every use
  const auto sided = [side](uint32_t word) { return side ? pick_bytes(word, 0, 0x32) : word; };
  return pick_bytes(A + zero, B, sided(nibbles)) ^
         pick_bytes((C ^ kFillerA) + zero, D ^ kFillerB, sided(nibbles ^ 0x88888888));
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
