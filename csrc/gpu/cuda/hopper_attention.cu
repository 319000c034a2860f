// Prefill attention for Hopper. One warpgroup only copies keys and values, two tiles ahead. Two more take 64 queries
// each and drift apart, so that one's softmax runs while the other has the tensor cores.
#include "gpu/cuda/warpgroup.cuh"
#include "gpu/softmax_tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kReaders = 2, kStages = 2;
constexpr int kThreads = (kReaders + 1) * kWarpgroup, kBlockQueries = kReaders * kTileRows;
constexpr int kTileAlignment = 1024;

template <int HeadSize>
constexpr size_t kSharedBytes = (kReaders + 2 * kStages) * SharedTile<HeadSize>::kBytes + kTileAlignment;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct RingBarriers {
  Barrier filled[kStages], drained[kStages];
};

// Passes a plane's tiles, in order, from the copying warpgroup to the readers.
template <int HeadSize>
struct TileRing {
  using Tile = SharedTile<HeadSize>;
  uint32_t base;
  RingBarriers& barriers;

  __device__ Tile slot(int index) const { return Tile(base + index % kStages * Tile::kBytes); }

  __device__ void put(int index, const uint8_t* from, int rows) const {
    if (index >= kStages) barriers.drained[index % kStages].await(index / kStages - 1);
    const auto* halves = reinterpret_cast<const half*>(from);
    if (rows >= kTileRows) {
      slot(index).template fill<kWarpgroup>(halves, HeadSize, 0, kTileRows);  // compiles without bounds checks
    } else {
      slot(index).template fill<kWarpgroup>(halves, HeadSize, 0, rows);
    }
    barriers.filled[index % kStages].arrive_after_copies();
  }

  __device__ Tile take(int index) const {
    barriers.filled[index % kStages].await(index / kStages);
    return slot(index);
  }

  __device__ void give_back(int index) const { barriers.drained[index % kStages].arrive(); }
};

template <int HeadSize>
__device__ void read_tiles(SharedTile<HeadSize> queries, TileRing<HeadSize> keys, TileRing<HeadSize> values, int tiles,
                           int warp_position, RunningSoftmax<HeadSize>& state) {
  Accumulator logits[kKeyFragments] = {};
  for (int index = 0; index < tiles; ++index) {
    const auto key_tile = keys.take(index);
    run_products(logits, [&] {
#pragma unroll
      for (int column = 0; column < HeadSize; column += kFragment) {
        start_product(logits, tile_descriptor(queries, 0, column), tile_descriptor(key_tile, 0, column), column > 0);
      }
    });
    keys.give_back(index);

    const int last_key = warp_position - index * kTileRows;
    if (last_key < kTileRows - 1) {
      state.mask(logits, [&](int row) { return last_key + row; });
    }
    OperandA weights[kKeyFragments];
    state.absorb(logits, weights);

    const auto value_tile = values.take(index);
    run_products(state.mixed, [&] {
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
#pragma unroll
        for (int column = 0; column < HeadSize; column += 64) {
          start_transposed_product(state.mixed + column / kFragment, weights[i],
                                   tile_descriptor(value_tile, i * kFragment, column));
        }
      }
    });
    values.give_back(index);
  }
}

#endif

// Grid: heads x query tiles, longest first.
template <int HeadSize>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_prefill_kernel(AttentionLayer layer, Span span, uint8_t* const* pages, Rows projected, Rows out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Tile = SharedTile<HeadSize>;
  extern __shared__ uint4 shared[];
  __shared__ RingBarriers barriers[2];
  const uint32_t base = round_up<uint32_t>(shared_address(shared), kTileAlignment);
  const TileRing<HeadSize> keys{base + kReaders * Tile::kBytes, barriers[0]};
  const TileRing<HeadSize> values{keys.base + kStages * Tile::kBytes, barriers[1]};

  const int head = blockIdx.x, offset = (gridDim.y - 1 - blockIdx.y) * kBlockQueries;
  const int first_row = span.first_row + offset, count = min(kBlockQueries, span.rows - offset);
  const int position = span.position + offset, length = position + count, tiles = ceil_div(length, kTileRows);
  const int reader = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);  // tells the compiler that a warp agrees on it
  const Tile queries{base + reader * Tile::kBytes};

  if (reader < kReaders) {
    const int first = min(reader * kTileRows, count - 1);  // a reader without queries repeats the last one
    queries.template fill<kWarpgroup>(projected.row<half>(first_row + first) + layer.shape.query_at(head),
                                      projected.stride, 0, count - first);
  } else if (threadIdx.x % kWarpgroup < 2 * kStages) {
    RingBarriers& ring = barriers[lane_index() / kStages];
    ring.filled[lane_index() % kStages].init(kWarpgroup);
    ring.drained[lane_index() % kStages].init(kReaders * kWarpgroup);
  }
  await_copies();

  if (reader == kReaders) {
    lower_registers<56>();
    const int kv_head = head / layer.shape.group();
    for (int index = 0; index < tiles; ++index) {
      const int start = index * kTileRows;
      const uint8_t* key_rows = layer.keys.at(pages + span.first_page, kv_head, start);
      const uint8_t* value_rows = layer.values.at(pages + span.first_page, kv_head, start);
      keys.put(index, key_rows, length - start);
      values.put(index, value_rows, length - start);
    }
    finish_copies();
  } else {
    raise_registers<224>();
    const int first_query = warp_index() * kFragment;
    RunningSoftmax<HeadSize> state;
    read_tiles(queries, keys, values, tiles, position + first_query, state);
    state.write(layer.shape, head, projected, out, first_row + first_query, first_row + count);
  }
#endif
}

}  // namespace

void attend_prefill_on_hopper(const AttentionLayer& layer, const Span& span, BatchTables tables, Rows projected,
                              Rows out, Stream stream) {
  with_head_size(layer.shape.head_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    launch(hopper_prefill_kernel<kSize>, dim3(layer.shape.heads, ceil_div(span.rows, kBlockQueries)), kThreads,
           kSharedBytes<kSize>, stream, layer, span, tables.pages, projected, out);
  });
}

}  // namespace pflash::gpu
