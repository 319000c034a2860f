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

// A ring that the two blocks of a cluster fill for each other. Each reading warp of both arrives at `drained`.
struct PairedRing : Ring {
  static constexpr int kBlocks = 2;

  __device__ void give_back() {
    if (lane_index() < kBlocks) {
      asm volatile(
          "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(lane_index(), &barriers[index].drained))
          : "memory");
    }
    advance();
  }
  // All threads call this last, so that neither block ends before the other's last arrival.
  __device__ static void close() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
};

// Its bytes count towards those that the barrier of that block expects.
__device__ inline void send_to_block(int block, float& place, float value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(in_block(block, &place)), "f"(value), "r"(in_block(block, &barrier))
               : "memory");
}

}  // namespace pflash::gpu

#endif
