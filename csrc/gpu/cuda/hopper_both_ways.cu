// Attention both ways for Hopper, with the heads of the large vision towers. One warpgroup only copies keys and values.
// So short a head costs more in softmax than in products, so four more, of 64 queries each, take turns on the tensor
// cores.
#include "gpu/cuda/warpgroup.cuh"
#include "gpu/softmax_tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kReaders = 4, kStages = 4;
constexpr int kThreads = (kReaders + 1) * kWarpgroup, kBlockQueries = kReaders * kTileRows;
constexpr int kTileAlignment = 1024;
using Tile = SharedTile<128>;
constexpr size_t kSharedBytes = (kReaders + 2 * kStages) * Tile::kBytes + kTileAlignment;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using State = RunningSoftmax<kTowerHead>;

// A warpgroup copies one head of `count` rows, and zeros up to whole fragments. Two threads share a row.
__device__ void fill_head(Tile tile, const half* from, int stride, int count) {
  const int row = threadIdx.x % kWarpgroup / 2, first = threadIdx.x % 2 * 8;
  const bool has_row = row < count;
  from += has_row * row * stride;
#pragma unroll
  for (int column = 0; column < kTowerHead; column += kFragment) {
    const bool valid = has_row && column + first < kTowerHead;
    copy_async(tile.address(0, column, row, first / 8), from + (valid ? column + first : 0), valid);
  }
}

__device__ void read_tile(Tile queries, Tile keys, int count, State& state) {
  const Tile values(keys.base + Tile::kBytes);
  Accumulator logits[kKeyFragments];
  run_products(logits, [&] {
#pragma unroll
    for (int column = 0; column < kTowerHead; column += kFragment) {
      start_product(logits, tile_descriptor(queries, 0, column), tile_descriptor(keys, 0, column), column > 0);
    }
  });
  if (count < kTileRows) state.mask(logits, [&](int) { return count - 1; });
  OperandA weights[kKeyFragments];
  state.absorb(logits, weights);
  run_products(state.mixed, [&] {
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
      start_transposed_product_of_80(state.mixed, weights[i], tile_descriptor(values, i * kFragment, 0));
    }
  });
}

#endif

// Grid: query tiles of the longest span x heads x spans, so that blocks that run together read the same keys.
__global__ void __launch_bounds__(kThreads, 1)
    hopper_both_ways_kernel(AttentionShape shape, const Span* spans, Rows projected, Rows out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint4 shared[];
  __shared__ Barrier filled[kStages], drained[kStages];
  const int span_start = spans[blockIdx.z].first_row, length = spans[blockIdx.z].rows;
  const int head = blockIdx.y, offset = blockIdx.x * kBlockQueries, tiles = ceil_div(length, kTileRows);
  if (offset >= length) return;
  const uint32_t base = round_up<uint32_t>(shared_address(shared), kTileAlignment);
  const auto keys_of = [base](int index) { return Tile(base + (kReaders + index % kStages * 2) * Tile::kBytes); };
  const int reader = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);  // tells the compiler that a warp agrees on it
  const Tile queries(base + reader * Tile::kBytes);

  if (reader < kReaders) {
    const int first = min(offset + reader * kTileRows, length - 1);  // a reader without queries repeats the last one
    fill_head(queries, projected.row<half>(span_start + first) + shape.query_at(head), projected.stride,
              length - first);
  } else if (threadIdx.x % kWarpgroup < kStages) {
    filled[lane_index()].init(kWarpgroup);
    drained[lane_index()].init(kReaders * kWarpgroup);
  }
  await_copies();

  if (reader == kReaders) {
    lower_registers<32>();
    const half* keys = projected.row<half>(span_start) + shape.key_at(head);
    const int to_values = shape.value_at(head) - shape.key_at(head);
    for (int index = 0; index < tiles; ++index, keys += kTileRows * projected.stride) {
      if (index >= kStages) drained[index % kStages].await(index / kStages - 1);
      const int count = length - index * kTileRows;
      fill_head(keys_of(index), keys, projected.stride, count);
      fill_head(Tile(keys_of(index).base + Tile::kBytes), keys + to_values, projected.stride, count);
      filled[index % kStages].arrive_after_copies();
    }
    finish_copies();
  } else {
    raise_registers<112>();
    State state;
    for (int index = 0; index < tiles; ++index) {
      filled[index % kStages].await(index / kStages);
      read_tile(queries, keys_of(index), length - index * kTileRows, state);
      drained[index % kStages].arrive();
    }
    state.write(shape, head, projected, out, span_start + offset + warp_index() * kFragment, span_start + length);
  }
#endif
}

}  // namespace

void attend_both_ways_on_hopper(const AttentionShape& shape, const Batch& batch, Rows projected, Rows out,
                                Stream stream) {
  if (shape.head_size != kTowerHead) return attend_both_ways(shape, batch, projected, out, stream);
  const dim3 grid(ceil_div(batch.longest_span(), kBlockQueries), shape.heads,
                  static_cast<unsigned>(batch.spans.size()));
  launch(hopper_both_ways_kernel, grid, kThreads, kSharedBytes, stream, shape, batch.tables.spans, projected, out);
}

}  // namespace pflash::gpu
