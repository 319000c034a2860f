// Matrix products for all vendors. A wave multiplies kWaveRows x 16 by 16 x 16, fed from tiles in shared memory.
#pragma once

#if defined(PFLASH_HIP) || defined(PFLASH_EMULATED_FAMILY)
#include "gpu/hip/fragments.cuh"
#else
#include "gpu/cuda/fragments.cuh"
#endif

namespace pflash::gpu {

constexpr int kTileRows = 64, kFragment = 16;
constexpr int kWaveRows = kFragment * kWave / kWarp;
constexpr int kTileThreads = kTileRows / kFragment * kWarp;  // cover a tile's rows, whatever the size of a wave

__device__ inline int wave_index() { return threadIdx.x / kWave; }

// Waits for the copies of the whole block.
__device__ inline void await_copies() {
  finish_copies();
  __syncthreads();
}

// kTileRows rows of halves, as panels of 64 columns. The 16-byte pieces of a row are permuted by the row number, so
// that a column of pieces covers all banks.
struct TileLayout {
  static constexpr int kPanelBytes = kTileRows * 128;
  SharedAddress base;

  // `row` and `column` are multiples of 16 (`column` of 8 will do when `piece` is 0); the rest differs by lane.
  __device__ SharedAddress address(int row, int column, int lane_row, int piece) const {
    return base + column / 64 * kPanelBytes + (row + lane_row) * 128 + ((column / 8 % 8 + piece) ^ lane_row % 8) * 16;
  }
};

template <int Width>
struct SharedTile : TileReader<TileLayout> {
  static constexpr int kBytes = kTileRows * Width * sizeof(half);

  __device__ explicit SharedTile(SharedAddress at) { base = at; }

  // Calls visit(row, column, address) for this thread's share of the pieces.
  template <int Threads, class Visit>
  __device__ void for_each_piece(Visit visit) const {
    constexpr int kPieces = Width / 8;
    const int column = threadIdx.x % Threads % kPieces * 8;
#pragma unroll
    for (int step = 0; step < kTileRows; step += Threads / kPieces) {
      const int row = step + threadIdx.x % Threads / kPieces;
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
