// Adds up the pieces in which the quantised product leaves its sums, in the order of their columns.
#pragma once

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

// Where the pieces of some neighbouring outputs lie. Finding that need not wait for the product.
struct PiecePlace {
  const float* first;
  int count;

  PiecePlace() = default;
  // `place` is the outputs' among the tile's [token][row].
  __device__ PiecePlace(const Pieces& pieces, int tile, int place)
      : first(pieces.partials_of(pieces.first_block(tile), tile) + place),
        count(pieces.last_block(tile) - pieces.first_block(tile) + 1) {}

  // In a product of one set of tokens.
  __device__ static PiecePlace of(const Pieces& pieces, int token, int row) {
    return {pieces, row / pieces.tile_rows, token * pieces.tile_rows + row % pieces.tile_rows};
  }

  // A kernel has to ask for one block to a multiprocessor, or the compiler saves registers by loading one by one.
  template <int Count>
  __device__ void add_to(float (&outputs)[Count], const Pieces& pieces) const {
    constexpr int kAtOnce = 8;  // loads in flight
    float sums[Count] = {};
#pragma unroll 1
    for (int start = 0; start < count; start += kAtOnce) {
      float parts[kAtOnce][Count] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (start + i < count) load_values(first + (start + i) * pieces.piece_floats(), parts[i]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * Count; ++i) sums[i % Count] += parts[i / Count][i % Count];
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) outputs[i] = fmaf(sums[i], pieces.scale, outputs[i]);
  }

  // Stores the outputs as F16, and gives them as they were stored.
  template <int Count>
  __device__ void store_halves(const Pieces& pieces, half* to, float (&outputs)[Count]) const {
#pragma unroll
    for (float& output : outputs) output = 0;
    add_to(outputs, pieces);
    store_values(to, outputs);
#pragma unroll
    for (float& output : outputs) output = __half2float(__float2half(output));
  }
};

}  // namespace pflash::gpu
