// Reads the input of a matrix product with its step applied. A block works on one row, eight values to a thread.
#pragma once

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

constexpr int kRowThreads = 256, kPerThread = 8, kRowSweep = kRowThreads * kPerThread;

__device__ inline float gate_by_silu(float gate, float factor) { return saturate_half(silu(gate) * factor); }
__device__ inline float inverse_rms(float squares, const Operand& in, int width) {
  return rsqrtf(squares / width + in.epsilon);
}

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
    return inverse_rms(reduce_block(squares, Sum{}), in, width);
  } else {
    return 1;
  }
}

template <Operand::Step Step>
struct OperandPiece {
  float inputs[kPerThread], factors[kPerThread];

  __device__ void load_weights(const Operand& in, int column) {
    if constexpr (Step == Operand::Step::RmsNorm) load_values(in.weight + column, factors);
  }
  __device__ void load(const Operand& in, int row, int column, int width) {
    load_values(in.rows.row<std::conditional_t<Step == Operand::Step::RmsNorm, float, half>>(row) + column, inputs);
    if constexpr (Step == Operand::Step::SwiGlu) load_values(in.rows.row<half>(row) + width + column, factors);
  }
  __device__ void apply_step(float norm, float (&values)[kPerThread]) const {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      values[i] = inputs[i];
      if constexpr (Step == Operand::Step::RmsNorm) values[i] *= norm * factors[i];
      if constexpr (Step == Operand::Step::SwiGlu) values[i] = gate_by_silu(values[i], factors[i]);
    }
  }
};

template <Operand::Step Step>
__device__ inline void load_stepped(const Operand& in, int row, int column, int width, float norm,
                                    float (&values)[kPerThread]) {
  OperandPiece<Step> piece;
  piece.load_weights(in, column);
  piece.load(in, row, column, width);
  piece.apply_step(norm, values);
}

}  // namespace pflash::gpu
