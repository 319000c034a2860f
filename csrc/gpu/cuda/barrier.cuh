// The barrier in shared memory by which copying warps and reading warps hand each other their buffers.
#pragma once

#include "gpu/tiles.cuh"

#if __CUDA_ARCH__ >= 900
#define PFLASH_WAIT "try_wait"  // sleeps between attempts
#else
#define PFLASH_WAIT "test_wait"
#endif

namespace pflash::gpu {

// Flips its phase each time `count` threads have arrived.
struct Barrier {
  uint64_t state;

  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives once this thread's copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives, and holds the flip back until so many more bytes have been delivered. From sm_90.
  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Waits for flip number `flip`, counted from 0. A new barrier has flip -1 behind it.
  __device__ void await(int flip) {
    asm volatile("{ .reg .pred done; again: mbarrier." PFLASH_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(shared_address(this)),
                 "r"(flip & 1)
                 : "memory");
  }
};

struct SlotBarriers {
  Barrier filled, drained;
};

// One thread's place in a ring of buffers in shared memory.
struct Ring {
  uint8_t* memory;
  SlotBarriers* barriers;
  int slots, slot_bytes;
  int index = 0, lap = 0;

  __device__ SharedAddress start_filling() const {
    barriers[index].drained.await(lap - 1);
    return shared_address(memory + index * slot_bytes);
  }
  __device__ void finish_filling() {
    barriers[index].filled.arrive_after_copies();
    advance();
  }
  __device__ const uint8_t* take() const {
    barriers[index].filled.await(lap);
    return memory + index * slot_bytes;
  }
  // Every reading thread arrives. One for each warp is no faster, and compute-sanitizer takes it for a race.
  __device__ void give_back() {
    barriers[index].drained.arrive();
    advance();
  }
  __device__ void advance() {
    if (++index == slots) index = 0, ++lap;
  }
};

}  // namespace pflash::gpu

#undef PFLASH_WAIT
