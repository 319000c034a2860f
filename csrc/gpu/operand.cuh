// Reads the input of a matrix product with its step applied. A block works on one row, eight values to a thread.
#pragma once

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

constexpr int kRowThreads = 256, kPerThread = 8, kRowSweep = kRowThreads * kPerThread;

// What the norm multiplies the row with. Every thread of the block must call this.
template <Operand::Step Step>
__device__ inline float norm_factor(const Operand& in, int row, int width) {
  if constexpr (Step == Operand::Step::RmsNorm) {
    float squares = 0;
    constexpr int kAtOnce = 4;  // loads in flight
    const int sweep = blockDim.x * kPerThread;
    for (int column = threadIdx.x * kPerThread; column < width; column += kAtOnce * sweep) {
      float values[kAtOnce][kPerThread] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (column + i * sweep < width) load_values(in.rows.row<float>(row) + column + i * sweep, values[i]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) squares += sum_of_squares(values[i]);
    }
    return rsqrtf(reduce_block(squares, Sum{}) / width + in.epsilon);
  } else {
    return 1;
  }
}

template <Operand::Step Step>
__device__ inline void load_stepped(const Operand& in, int row, int column, int width, float norm,
                                    float (&values)[kPerThread]) {
  float factors[kPerThread];
  if constexpr (Step == Operand::Step::RmsNorm) {
    load_values(in.rows.row<float>(row) + column, values);
    load_values(in.weight + column, factors);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) values[i] *= norm * factors[i];
  } else {
    load_values(in.rows.row<half>(row) + column, values);
  }
  if constexpr (Step == Operand::Step::SwiGlu) {
    load_values(in.rows.row<half>(row) + width + column, factors);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) values[i] = saturate_half(silu(values[i]) * factors[i]);
  }
}

}  // namespace pflash::gpu
