// From sm_90, the blocks of a cluster run at the same time, and can reach each other's shared memory.
#pragma once

#include "gpu/cuda/barrier.cuh"

#if __CUDA_ARCH__ >= 900

namespace pflash::gpu {

// All threads of the cluster call this before a block uses another's barriers.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

// The same place in another block of the cluster.
__device__ inline SharedAddress in_block(int block, const void* own) {
  SharedAddress theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(shared_address(own)), "r"(block));
  return theirs;
}

__device__ inline void arrive_in_block(int block, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(block, &barrier)) : "memory");
}

// Its bytes count towards those that the barrier of that block expects.
__device__ inline void send_to_block(int block, float& place, float value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(in_block(block, &place)), "f"(value), "r"(in_block(block, &barrier))
               : "memory");
}

}  // namespace pflash::gpu

#endif
