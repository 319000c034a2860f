// The state of flash attention for a wave's queries.
#pragma once

#include "gpu/kernels.h"
#include "gpu/tiles.cuh"

namespace pflash::gpu {

constexpr int kKeyFragments = kTileRows / kFragment;
static_assert(kPageTokens % kTileRows == 0, "a tile of keys must lie in one page");

// Registers hold the sums of this many columns. A wider head is cut into slices, and the block that mixes one of them
// works out the logits for itself.
template <int HeadSize>
constexpr int kSliceWidth = HeadSize < 256 ? HeadSize : 256;
template <int HeadSize>
constexpr int kSlices = HeadSize / kSliceWidth<HeadSize>;

template <int HeadSize>
struct RunningSoftmax {
  static constexpr int kFragments = ceil_div(kSliceWidth<HeadSize>, kFragment);
  static constexpr float kNoPeak = -1e30f;  // finite, for a row may see nothing of its first tile
  Accumulator mixed[kFragments] = {};
  float peaks[2] = {kNoPeak, kNoPeak};  // of the scaled logits, in base 2, per side of an accumulator
  float totals[2] = {};                 // this lane's share

  // Hides the keys of a tile past `bound(row)`, or those before it. It is counted from the tile's start.
  template <bool Before = false, class Bound>
  __device__ static void mask(Accumulator (&logits)[kKeyFragments], Bound bound) {
    // Counted from the lane's first column, the keys are constants.
    const int first = Accumulator::column(0);
    const int bounds[2] = {bound(Accumulator::side_row(0)) - first, bound(Accumulator::side_row(1)) - first};
#pragma unroll
    for (int i = 0; i < kKeyFragments * 8; ++i) {
      const int key = i / 8 * kFragment + Accumulator::column_step(i % 8);
      const int edge = bounds[Accumulator::side(i % 8)];
      if (Before ? key < edge : key > edge) logits[i / 8][i % 8] = -INFINITY;
    }
  }

  // Hides what the wave's queries do not see of the tile at `start`. `row_of(query)` is at most `last_row`.
  template <class RowOf>
  __device__ static void mask_unseen(Accumulator (&logits)[kKeyFragments], Sight sight, int last_row, int start,
                                     RowOf row_of) {
    if (start + kTileRows - 1 > sight.position) {
      mask(logits, [&](int query) { return sight.last_key(row_of(query)) - start; });
    }
    if (start < sight.first_key(last_row)) {
      mask<true>(logits, [&](int query) { return sight.first_key(row_of(query)) - start; });
    }
  }

  // Turns a tile's logits into weights, and rescales what came before.
  __device__ void absorb(Accumulator (&logits)[kKeyFragments], OperandA (&weights)[kKeyFragments]) {
    const float scale = kLog2E * rsqrtf(HeadSize);
    float tile_peaks[2] = {-INFINITY, -INFINITY}, shrink[2] = {1, 1};
#pragma unroll
    for (int i = 0; i < kKeyFragments * 8; ++i) {
      float& peak = tile_peaks[Accumulator::side(i % 8)];
      peak = fmaxf(peak, logits[i / 8][i % 8]);
    }
#pragma unroll
    for (int side = 0; side < Accumulator::kSides; ++side) {
      const float peak = fmaxf(peaks[side], scale * Accumulator::reduce_row(tile_peaks[side], Largest{}));
      shrink[side] = fast_exp2(peaks[side] - peak);
      totals[side] *= shrink[side];
      peaks[side] = peak;
    }
#pragma unroll
    for (int i = 0; i < kKeyFragments * 8; ++i) {
      const int side = Accumulator::side(i % 8);
      totals[side] += logits[i / 8][i % 8] = fast_exp2(fmaf(logits[i / 8][i % 8], scale, -peaks[side]));
    }
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) weights[i] = logits[i].operand();
    if (!any_in_wave(shrink[0] != 1 || shrink[1] != 1)) return;  // the peak soon stops moving
#pragma unroll
    for (int i = 0; i < kFragments * 8; ++i) mixed[i / 8][i % 8] *= shrink[Accumulator::side(i % 8)];
  }

  __device__ float total(int side) const { return Accumulator::reduce_row(totals[side], Sum{}); }

  // Normalises, gates and writes the rows from `first_row` that lie before `end_row`.
  __device__ void write(const AttentionShape& shape, int head, Rows projected, Rows out, int first_row, int end_row,
                        int slice = 0) {
    const int first_column = slice * kSliceWidth<HeadSize>;
    const float inverses[2] = {1 / total(0), 1 / total(Accumulator::kSides - 1)};
#pragma unroll
    for (int i = 0; i < kFragments * 8; i += 2) {
      const int row = first_row + Accumulator::row(i % 8),
                column = first_column + i / 8 * kFragment + Accumulator::column(i % 8);
      if (row >= end_row || (HeadSize % kFragment != 0 && column >= HeadSize)) continue;
      const float inverse = inverses[Accumulator::side(i % 8)];
      float values[2] = {mixed[i / 8][i % 8] * inverse, mixed[i / 8][i % 8 + 1] * inverse};
      if (shape.gated) {
        const uint32_t gates = __ldg(
            reinterpret_cast<const uint32_t*>(projected.row<half>(row) + shape.query_at(head) + HeadSize + column));
        values[0] *= sigmoid(unpack_pair(gates, 0));
        values[1] *= sigmoid(unpack_pair(gates, 1));
      }
      store_values(out.row<half>(row) + head * HeadSize + column, values);
    }
  }
};

template <class Visitor>
void with_head_size(int size, Visitor visit) {
  if (size == 64) return visit(std::integral_constant<int, 64>{});
  if (size == 128) return visit(std::integral_constant<int, 128>{});
  if (size == 256) return visit(std::integral_constant<int, 256>{});
  return visit(std::integral_constant<int, 512>{});
}

}  // namespace pflash::gpu
