// What the kernels of the delta scan share. delta_scan.cu has the formulas.
#pragma once

#include "gpu/kernels.h"
#include "gpu/tiles.cuh"

namespace pflash::gpu {

constexpr int kChunk = kTileRows, kTokenFragments = kChunk / kFragment, kKeyFragments = kDeltaHead / kFragment;
constexpr int kBlockValues = kTileRows;  // rows of S^T per block
using HeadTile = SharedTile<kDeltaHead>;
using SquareTile = SharedTile<kChunk>;

struct Decays {
  float from_start[kChunk], to_end[kChunk];
};

struct alignas(16) ChunkFactors {
  half solve[kChunk][kChunk], mix[kChunk][kChunk];
  Decays decays;
};
static_assert(kChunk == kScanChunk && sizeof(ChunkFactors) == kChunkFactorBytes);

// Token i of a chunk is batch row `origin + i`. Only tokens in [first, end) belong to the span; the others act as
// zeros.
struct ChunkRows {
  int origin, first, end;

  __device__ ChunkRows(const Span& span, int chunk) {
    const int offset = chunk * kChunk - span.position % kChunk;
    origin = span.first_row + offset;
    first = max(0, -offset);
    end = min(kChunk, span.rows - offset);
  }
  __device__ half* start(Rows rows, int column) const {
    return static_cast<half*>(rows.data) + ptrdiff_t{origin} * rows.stride + column;
  }
  template <class Tile>
  __device__ void fill(const Tile& tile, Rows rows, int column) const {
    tile.template fill<kTileThreads>(start(rows, column), rows.stride, first, end);
  }
};

PFLASH_SHARED int chunk_count(const Span& span) { return ceil_div(span.position % kChunk + span.rows, kChunk); }

// The rest is for a walk, whose grid is value heads x sets of values.

__device__ inline void scale_tokens(Accumulator (&values)[kTokenFragments], const float* factors) {
#pragma unroll
  for (int i = 0; i < kTokenFragments * 8; ++i)
    values[i / 8][i % 8] *= factors[i / 8 * kFragment + Accumulator::column(i % 8)];
}

__device__ inline int first_own_value() { return blockIdx.y * kBlockValues + wave_index() * kWaveRows; }

// A wave's rows of S^T.
struct ScanState {
  Accumulator sums[kKeyFragments];
  float* home;

  __device__ ScanState(const DeltaLayer& layer, const Span& span)
      : home(span.recurrent + layer.state_offset + layer.shape.matrix_at(blockIdx.x) + first_own_value() * kDeltaHead) {
#pragma unroll
    for (int i = 0; i < kKeyFragments * 8; ++i) sums[i / 8][i % 8] = stored(i);
  }
  __device__ void decay(const Decays& decays) {
    const float factor = decays.from_start[kChunk - 1];
#pragma unroll
    for (int i = 0; i < kKeyFragments * 8; ++i) sums[i / 8][i % 8] *= factor;
  }
  __device__ void store() {
#pragma unroll
    for (int i = 0; i < kKeyFragments * 8; ++i) stored(i) = sums[i / 8][i % 8];
  }
  __device__ float& stored(int i) const {
    return home[Accumulator::row(i % 8) * kDeltaHead + i / 8 * kFragment + Accumulator::column(i % 8)];
  }
};

// Turns K S into V - diag(d) K S.
__device__ inline void find_errors(Accumulator (&recalled)[kTokenFragments], SquareTile values, const Decays& decays) {
  scale_tokens(recalled, decays.from_start);
#pragma unroll
  for (int t = 0; t < kTokenFragments; ++t) {
    Accumulator wanted = values.transposed(t * kFragment, wave_index() * kWaveRows);
#pragma unroll
    for (int e = 0; e < Accumulator::kElements; ++e) recalled[t][e] = wanted[e] - recalled[t][e];
  }
}

__device__ inline void store_outputs(Accumulator (&outs)[kTokenFragments], ChunkRows chunk, Rows out) {
  half* first = chunk.start(out, blockIdx.x * kDeltaHead + first_own_value());
#pragma unroll
  for (int t = 0; t < kTokenFragments; ++t) {
    const int token = t * kFragment;
    outs[t].store_transposed(first + token * out.stride, out.stride, chunk.first - token, chunk.end - token);
  }
}

}  // namespace pflash::gpu
