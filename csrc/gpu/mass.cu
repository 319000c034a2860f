// Attention mass, 64 queries at a time: logits, each query's normaliser, then the sum down each key's column.
// Each F32 operand is split into two F16 parts, so that tensor cores give the logits to about F32 precision.
#include <algorithm>
#include <cfloat>

#include "gpu/kernels.h"
#include "gpu/tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kTile = kTileRows, kDepth = 64, kFragments = kTile / kFragment;
constexpr int kThreads = kTileThreads, kSumThreads = 256;
using Tile = SharedTile<kDepth>;
static_assert(kTile == kMassTile);

// Writes the values' F16 roundings to `tile`, and what rounding lost to the tile after it. The last row repeats.
__device__ void fill_split(Tile tile, const float* from, int stride, int rows) {
  tile.for_each_piece<kThreads>([&](int row, int column, SharedAddress to) {
    float values[8];
    load_values(from + min(row, rows - 1) * stride + column, values);
    store_shared(to, pack_piece(values));
#pragma unroll
    for (float& value : values) value -= __half2float(__float2half(value));
    store_shared(to + Tile::kBytes, pack_piece(values));
  });
}

// Grid: tiles of keys. Hidden keys get -infinity. `partials` is [query][tile]: the largest logit, the sum of weights.
__global__ void __launch_bounds__(kThreads) logits_kernel(MassTask task, float* logits, float2* partials) {
  __shared__ __align__(128) uint8_t shared[4 * Tile::kBytes];
  const auto tile = [&](int index) { return Tile{shared_address(shared + index * Tile::kBytes)}; };
  const int first_key = blockIdx.x * kTile, first_query = wave_index() * kWaveRows;
  Accumulator sums[kFragments] = {};
  for (int start = 0; start < task.head_size; start += kDepth) {
    fill_split(tile(0), task.queries + start, task.head_size, task.query_count);
    fill_split(tile(2), task.keys + size_t{1} * first_key * task.head_size + start, task.head_size,
               task.key_count - first_key);
    __syncthreads();
    for (int column = 0; first_query < task.query_count && column < kDepth; column += kFragment) {
      const OperandA query = tile(0).a(first_query, column), query_rest = tile(1).a(first_query, column);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const OperandB keys = tile(2).b(i * kFragment, column);
        sums[i].add_product(query_rest, keys);
        sums[i].add_product(query, tile(3).b(i * kFragment, column));
        sums[i].add_product(query, keys);
      }
    }
    __syncthreads();
  }

  const float scale = rsqrtf(task.head_size);
  float peaks[2] = {-FLT_MAX, -FLT_MAX}, totals[2] = {};
#pragma unroll
  for (int i = 0; i < kFragments * 8; ++i) {
    const int query = first_query + Accumulator::row(i % 8), side = Accumulator::side(i % 8);
    const int key = first_key + i / 8 * kFragment + Accumulator::column(i % 8);
    const bool exists = query < task.query_count && key < task.key_count;
    float& logit = sums[i / 8][i % 8];
    logit = exists && task.visible[key] && key <= task.last_key + query ? logit * scale : -INFINITY;
    if (exists) logits[size_t{1} * query * task.key_count + key] = logit;
    peaks[side] = fmaxf(peaks[side], logit);
  }
#pragma unroll
  for (int side = 0; side < Accumulator::kSides; ++side) peaks[side] = Accumulator::reduce_row(peaks[side], Largest{});
#pragma unroll
  for (int i = 0; i < kFragments * 8; ++i) {
    const int side = Accumulator::side(i % 8);
    totals[side] += expf(sums[i / 8][i % 8] - peaks[side]);
  }
#pragma unroll
  for (int side = 0; side < Accumulator::kSides; ++side) {
    const float total = Accumulator::reduce_row(totals[side], Sum{});
    const int query = first_query + Accumulator::side_row(side);
    if (Accumulator::column(0) == 0) partials[query * gridDim.x + blockIdx.x] = {peaks[side], total};
  }
}

// Grid: queries. Joins each one's partials.
__global__ void normaliser_kernel(const float2* partials, int tiles, float2* normalisers) {
  partials += blockIdx.x * tiles;
  float peak = -FLT_MAX, total = 0;
  for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) peak = fmaxf(peak, partials[tile].x);
  peak = reduce_block(peak, Largest{});
  for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) {
    total += partials[tile].y * expf(partials[tile].x - peak);
  }
  total = reduce_block(total, Sum{});
  if (threadIdx.x == 0) normalisers[blockIdx.x] = {peak, total};
}

__global__ void column_sum_kernel(MassTask task, const float* logits, const float2* normalisers) {
  const int key = blockIdx.x * blockDim.x + threadIdx.x;
  if (key >= task.key_count) return;
  float sum = 0;
#pragma unroll 8
  for (int query = 0; query < task.query_count; ++query) {
    const size_t at = size_t{1} * query * task.key_count + key;
    const float share = expf(logits[at] - normalisers[query].x) / normalisers[query].y;
    if (task.peaks) task.mass[at] = larger(task.mass[at], share);
    sum += share;
  }
  if (!task.peaks) task.mass[key] += task.weight * sum;
}

}  // namespace

void add_attention_mass(const MassTask& task, float* workspace, Stream stream) {
  const int tiles = ceil_div(task.key_count, kTile);
  auto *normalisers = reinterpret_cast<float2*>(workspace), *partials = normalisers + kTile;
  auto* logits = reinterpret_cast<float*>(partials + kTile * tiles);
  for (int first = 0; first < task.query_count; first += kTile) {
    MassTask part = task;
    part.queries += first * task.head_size;
    part.last_key += first;
    if (task.peaks) part.mass += size_t{1} * first * task.key_count;
    part.query_count = std::min(kTile, task.query_count - first);
    launch(logits_kernel, tiles, kThreads, 0, stream, part, logits, partials);
    launch(normaliser_kernel, part.query_count, 1024, 0, stream, partials, tiles, normalisers);
    launch(column_sum_kernel, ceil_div(task.key_count, kSumThreads), kSumThreads, 0, stream, part, logits, normalisers);
  }
}

}  // namespace pflash::gpu
