// Prefill attention for Hopper. One warpgroup only copies keys and values, two tiles ahead. Two more take 64 queries
// each and drift apart, so that one's softmax runs while the other has the tensor cores.
#include "gpu/cuda/warpgroup.cuh"
#include "gpu/softmax_tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kReaders = 2, kStages = 2;
constexpr int kThreads = (kReaders + 1) * kWarpgroup, kBlockQueries = kReaders * kTileRows;
constexpr int kTileAlignment = 1024;

// A tile has one slice of a head. Beside the queries of two slices, there is room for only one tile of values.
template <int HeadSize>
constexpr int kValueStages = kSlices<HeadSize> > 1 ? 1 : kStages;
template <int HeadSize>
constexpr size_t kSharedBytes =
    (kReaders * kSlices<HeadSize> + kStages + kValueStages<HeadSize>)*SharedTile<kSliceWidth<HeadSize>>::kBytes +
    kTileAlignment;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct RingBarriers {
  Barrier filled[kStages], drained[kStages];
};

// Passes a plane's tiles, in order, from the copying warpgroup to the readers.
template <int HeadSize, int Stages>
struct TileRing {
  using Tile = SharedTile<kSliceWidth<HeadSize>>;
  uint32_t base;
  RingBarriers& barriers;

  __device__ Tile slot(int index) const { return Tile(base + index % Stages * Tile::kBytes); }

  __device__ void put(int index, const uint8_t* from, int slice, int rows) const {
    if (index >= Stages) barriers.drained[index % Stages].await(index / Stages - 1);
    const auto* halves = reinterpret_cast<const half*>(from) + slice * kSliceWidth<HeadSize>;
    if (rows >= kTileRows) {
      slot(index).template fill<kWarpgroup>(halves, HeadSize, 0, kTileRows);  // compiles without bounds checks
    } else {
      slot(index).template fill<kWarpgroup>(halves, HeadSize, 0, rows);
    }
    barriers.filled[index % Stages].arrive_after_copies();
  }

  __device__ Tile take(int index) const {
    barriers.filled[index % Stages].await(index / Stages);
    return slot(index);
  }

  __device__ void give_back(int index) const { barriers.drained[index % Stages].arrive(); }
};

// `mask(logits, index)` hides what is not seen of a tile.
template <int HeadSize, int ValueStages, class Mask>
__device__ void read_tiles(uint32_t queries, TileRing<HeadSize, kStages> keys, TileRing<HeadSize, ValueStages> values,
                           int tiles, Mask mask, RunningSoftmax<HeadSize>& state) {
  constexpr int kWidth = kSliceWidth<HeadSize>;
  Accumulator logits[kKeyFragments] = {};
  for (int index = 0; index < tiles; ++index) {
#pragma unroll
    for (int part = 0; part < kSlices<HeadSize>; ++part) {
      const SharedTile<kWidth> query_tile(queries + part * SharedTile<kWidth>::kBytes);
      const auto key_tile = keys.take(index * kSlices<HeadSize> + part);
      run_products(logits, [&] {
#pragma unroll
        for (int column = 0; column < kWidth; column += kFragment) {
          start_product(logits, tile_descriptor(query_tile, 0, column), tile_descriptor(key_tile, 0, column),
                        part > 0 || column > 0);
        }
      });
      keys.give_back(index * kSlices<HeadSize> + part);
    }

    mask(logits, index);
    OperandA weights[kKeyFragments];
    state.absorb(logits, weights);

    const auto value_tile = values.take(index);
    run_products(state.mixed, [&] {
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
#pragma unroll
        for (int column = 0; column < kWidth; column += 64) {
          start_transposed_product(state.mixed + column / kFragment, weights[i],
                                   tile_descriptor(value_tile, i * kFragment, column));
        }
      }
    });
    values.give_back(index);
  }
}

#endif

// Grid: slices of heads x query tiles, longest first, x spans.
template <int HeadSize>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_prefill_kernel(AttentionLayer layer, SpanSet set, uint8_t* const* pages, Rows projected, Rows out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kWidth = kSliceWidth<HeadSize>, kParts = kSlices<HeadSize>;
  using Tile = SharedTile<kWidth>;
  extern __shared__ uint4 shared[];
  __shared__ RingBarriers barriers[2];
  const uint32_t base = round_up<uint32_t>(shared_address(shared), kTileAlignment);
  const TileRing<HeadSize, kStages> keys{base + kReaders * kParts * Tile::kBytes, barriers[0]};
  const TileRing<HeadSize, kValueStages<HeadSize>> values{keys.base + kStages * Tile::kBytes, barriers[1]};

  const int head = blockIdx.x / kParts, slice = blockIdx.x % kParts;
  const int offset = (gridDim.y - 1 - blockIdx.y) * kBlockQueries;
  const Span span = set.spans[blockIdx.z];
  if (offset >= span.rows) return;
  const int first_row = span.first_row + offset, count = min(kBlockQueries, span.rows - offset);
  const Sight sight = Sight(set.sights[blockIdx.z]).from(offset);
  const int begin = sight.first_key(0) / kTileRows * kTileRows, length = sight.last_key(count - 1) + 1;
  const int tiles = ceil_div(length - begin, kTileRows);
  const int reader = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);  // tells the compiler that a warp agrees on it
  const uint32_t queries = base + reader * kParts * Tile::kBytes;

  if (reader < kReaders) {
    const int first = min(reader * kTileRows, count - 1);  // a reader without queries repeats the last one
    const half* from = projected.row<half>(first_row + first) + layer.shape.query_at(head);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Tile(queries + part * Tile::kBytes)
          .template fill<kWarpgroup>(from + part * kWidth, projected.stride, 0, count - first);
    }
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
      const int start = begin + index * kTileRows;
      const uint8_t* key_rows = layer.keys.at(pages + span.first_page, kv_head, start);
      const uint8_t* value_rows = layer.values.at(pages + span.first_page, kv_head, start);
#pragma unroll
      for (int part = 0; part < kParts; ++part) keys.put(index * kParts + part, key_rows, part, length - start);
      values.put(index, value_rows, slice, length - start);
    }
    finish_copies();
  } else {
    raise_registers<224>();
    const int first_query = warp_index() * kFragment;
    RunningSoftmax<HeadSize> state;
    const auto mask = [&](Accumulator(&logits)[kKeyFragments], int index) {
      state.mask_unseen(logits, sight, count - 1, begin + index * kTileRows,
                        [&](int query) { return min(first_query + query, count - 1); });
    };
    read_tiles(queries, keys, values, tiles, mask, state);
    state.write(layer.shape, head, projected, out, first_row + first_query, first_row + count, slice);
  }
#endif
}

}  // namespace

void attend_prefill_on_hopper(const AttentionLayer& layer, const SpanSet& set, uint8_t* const* pages, Rows projected,
                              Rows out, Stream stream) {
  with_head_size(layer.shape.head_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    launch(hopper_prefill_kernel<kSize>,
           dim3(layer.shape.heads * kSlices<kSize>, ceil_div(set.longest, kBlockQueries), set.count), kThreads,
           kSharedBytes<kSize>, stream, layer, set, pages, projected, out);
  });
}

}  // namespace pflash::gpu
