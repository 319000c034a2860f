// Matrix products for all vendors. A wave multiplies kWaveRows x 16 by 16 x 16, fed from tiles in shared memory.
#pragma once

#if defined(PFLASH_HIP) || defined(PFLASH_EMULATED_FAMILY)
#include "gpu/hip/fragments.cuh"
#else
#include "gpu/cuda/fragments.cuh"
#endif

namespace pflash::gpu {

constexpr int kFragment = 16;
constexpr int kWaveRows = kFragment * kWave / kWarp;
constexpr int kTileThreads = kTileRows / kFragment * kWarp;  // cover a tile's rows, whatever the size of a wave

__device__ inline int wave_index() { return threadIdx.x / kWave; }

// Waits for the copies of the whole block.
__device__ inline void await_copies() {
  finish_copies();
  __syncthreads();
}

// kTileRows x Width halves, in the vendor's layout.
template <int Width>
struct SharedTile : TileReader {
  static constexpr int kBytes = kTileRows * Width * sizeof(half);

  __device__ explicit SharedTile(SharedAddress at) { base = at; }

  // Calls visit(row, column, address) for this thread's share of the pieces.
  template <int Threads, class Visit>
  __device__ void for_each_piece(Visit visit) const {
    constexpr int kPieces = Width / 8;
    const unsigned thread = thread_index_afresh() % Threads;
    const int column = thread % kPieces * 8;
#pragma unroll
    for (int step = 0; step < kTileRows; step += Threads / kPieces) {
      const int row = step + thread / kPieces;
      visit(row, column, address(0, column, row, 0));
    }
  }

  // Row r is `from + r * stride` for r in [first, end), and zero otherwise. The range must not be empty.
  template <int Threads>
  __device__ void fill(const half* from, ptrdiff_t stride, int first, int end) const {
    for_each_piece<Threads>([&](int row, int column, SharedAddress to) {
      const bool valid = row >= first && row < end;
      copy_async(to, from + (valid ? row : first) * stride + column, valid);
    });
  }
};

__device__ inline uint4 pack_piece(const float (&values)[8]) {
  return make_uint4(pack_pair(values[0], values[1]), pack_pair(values[2], values[3]), pack_pair(values[4], values[5]),
                    pack_pair(values[6], values[7]));
}

}  // namespace pflash::gpu
