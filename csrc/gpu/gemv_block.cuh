// The shape of a block of decode's matrix products. It owns kRows outputs, and its warps and lanes stride over the
// columns in a fixed way, so a token's sums are the same whatever else is in the batch.
#pragma once

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

constexpr int kLaneRows = 2;

// `Along` lanes of a warp share a row. Grid: row sets x token sets.
template <int Along>
struct GemvBlock {
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp;
  static constexpr int kDown = kWarp / Along, kRows = kDown * kLaneRows, kSweep = Along * kWarps;

  static dim3 grid(Rows out, int tokens) { return dim3(ceil_div(out.width, kRows), ceil_div(out.count, tokens)); }

  __device__ static int down() { return lane_index() / Along; }
  __device__ static int place_in_sweep() { return warp_index() * Along + lane_index() % Along; }
  // The last set repeats its last row, and drops it on the way out.
  __device__ static int row(int which, Rows out) {
    return min(static_cast<int>(blockIdx.x) * kRows + which * kDown + down(), out.width - 1);
  }

  template <int Tokens>
  __device__ static void finish(const float (&sums)[Tokens][kLaneRows], float scale, Rows out, Write write) {
    __shared__ float partials[kWarps][Tokens][kRows];
#pragma unroll
    for (int i = 0; i < Tokens * kLaneRows; ++i) {
      const float sum = reduce_lanes<Along>(sums[i / kLaneRows][i % kLaneRows], Sum{});
      if (lane_index() % Along == 0) partials[warp_index()][i / kLaneRows][i % kLaneRows * kDown + down()] = sum;
    }
    __syncthreads();
    for (int index = threadIdx.x; index < Tokens * kRows; index += kThreads) {
      const int token = blockIdx.y * Tokens + index / kRows, row = blockIdx.x * kRows + index % kRows;
      if (row >= out.width || token >= out.count) continue;
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp][index / kRows][index % kRows];
      sum *= scale;
      if (out.type == TensorType::F16) {
        out.row<half>(token)[row] = __float2half(sum);
      } else {
        float& target = out.row<float>(token)[row];
        target = write == Write::Add ? target + sum : sum;
      }
    }
  }
};

}  // namespace pflash::gpu
