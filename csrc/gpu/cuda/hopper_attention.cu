// Prefill attention for Hopper. One thread has the copy engine fetch keys and values ahead. Two warpgroups take 64
// queries each and drift apart, so that one's softmax runs while the other has the tensor cores.
#include "gpu/cuda/tile_copies.cuh"
#include "gpu/cuda/warpgroup.cuh"
#include "gpu/softmax_tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kReaders = 2;
constexpr int kThreads = (kReaders + 1) * kWarpgroup, kBlockQueries = kReaders * kTileRows;
constexpr int kTiles = 7;

// A tile has one slice of a head. Those that the queries leave form a ring, which has each slice of some keys in turn,
// and then their values.
template <int HeadSize>
using Tile = SharedTile<kSliceWidth<HeadSize>>;
template <int HeadSize>
constexpr int kSlots = kTiles - kReaders * kSlices<HeadSize>;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// `mask(logits, index)` hides what is not seen of a tile.
template <int HeadSize, class Mask>
__device__ void read_tiles(SharedAddress queries, Ring ring, int tiles, Mask mask, RunningSoftmax<HeadSize>& state) {
  Accumulator logits[kKeyFragments] = {};
  OperandA weights[kKeyFragments];
  Ring oldest = ring;  // of the slots that are being read
  const auto take = [&] {
    const Tile<HeadSize> tile(shared_address(ring.take()));
    ring.advance();
    return tile;
  };
  const auto start_mixing = [&](int index) {
    mask(logits, index);
    state.absorb(logits, weights);
    const auto values = take();
    start_batch(state.mixed, [&] {
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i)
        start_product<true>(state.mixed, weights[i], tile_descriptor(values, i * kFragment, 0));
    });
  };
  // With one slice, they are queued behind the mixing.
  const auto find_logits = [&](bool is_mixing) {
    if (is_mixing && kSlices<HeadSize> > 1) await_batches<0>(), pin(state.mixed), oldest.give_back();
#pragma unroll 1
    for (int part = 0; part < kSlices<HeadSize>; ++part) {
      const Tile<HeadSize> own(queries + part * Tile<HeadSize>::kBytes), keys = take();
      start_batch(logits, [&] {
#pragma unroll
        for (int column = 0; column < kSliceWidth<HeadSize>; column += kFragment)
          start_product(logits, tile_descriptor(own, 0, column), tile_descriptor(keys, 0, column), part || column);
      });
      if (is_mixing && kSlices<HeadSize> == 1) await_batches<1>(), oldest.give_back();
      await_batches<0>();
      pin(logits), pin(state.mixed);
      oldest.give_back();
    }
  };

  find_logits(false);
  for (int index = 1; index < tiles; ++index) start_mixing(index - 1), find_logits(true);
  start_mixing(tiles - 1);
  await_batches<0>();
  pin(state.mixed);
}

#endif

// Grid: slices of heads x query tiles, longest first, x spans.
template <int HeadSize>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_prefill_kernel(AttentionLayer layer, SpanSet set, uint8_t* const* pages, Rows projected, Rows out,
                          const __grid_constant__ CUtensorMap map) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kWidth = kSliceWidth<HeadSize>, kParts = kSlices<HeadSize>, kTileBytes = Tile<HeadSize>::kBytes;
  extern __shared__ uint8_t shared[];
  __shared__ SlotBarriers barriers[kSlots<HeadSize>];
  uint8_t* memory = aligned_for_tiles(shared);
  Ring ring{memory + kReaders * kParts * kTileBytes, barriers, kSlots<HeadSize>, kTileBytes};

  const int head = blockIdx.x / kParts, slice = blockIdx.x % kParts;
  const int offset = (gridDim.y - 1 - blockIdx.y) * kBlockQueries;
  const Span span = set.spans[blockIdx.z];
  if (offset >= span.rows) return;
  const int first_row = span.first_row + offset, count = min(kBlockQueries, span.rows - offset);
  const Sight sight = Sight(set.sights[blockIdx.z]).from(offset);
  const int begin = sight.first_key(0) / kTileRows * kTileRows, length = sight.last_key(count - 1) + 1;
  const int tiles = ceil_div(length - begin, kTileRows);
  const int reader = warpgroup_index();
  const SharedAddress queries = shared_address(memory) + reader * kParts * kTileBytes;

  if (reader < kReaders) {
    const int first = min(reader * kTileRows, count - 1);  // a reader without queries repeats the last one
    const half* from = projected.row<half>(first_row + first) + layer.shape.query_at(head);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Tile<HeadSize>(queries + part * kTileBytes)
          .template fill<kWarpgroup>(from + part * kWidth, projected.stride, 0, count - first);
    }
  } else if (threadIdx.x % kWarpgroup < kSlots<HeadSize>) {
    barriers[lane_index()].filled.init(1);
    barriers[lane_index()].drained.init(kReaders * kWarpgroup);
  }
  finish_copies();
  publish_shared();
  __syncthreads();

  if (reader == kReaders) {
    lower_registers<40>();
    const int kv_head = head / layer.shape.group();
    for (int start = begin; start < length && threadIdx.x % kWarpgroup == 0; start += kTileRows) {
      const auto put = [&](const uint8_t* rows, int part) {
        start_filling(Tile<HeadSize>(ring.start_filling()), map, reinterpret_cast<const half*>(rows) + part * kWidth,
                      HeadSize, length - start, barriers[ring.index].filled);
        ring.advance();
      };
      const uint8_t* keys = layer.keys.at(pages + span.first_page, kv_head, start);
      const uint8_t* values = layer.values.at(pages + span.first_page, kv_head, start);
#pragma unroll
      for (int part = 0; part < kParts; ++part) put(keys, part);
      put(values, slice);
    }
  } else {
    raise_registers<232>();
    const int first_query = warp_index() * kFragment;
    RunningSoftmax<HeadSize> state;
    const auto mask = [&](Accumulator(&logits)[kKeyFragments], int index) {
      state.mask_unseen(logits, sight, count - 1, begin + index * kTileRows,
                        [&](int query) { return min(first_query + query, count - 1); });
    };
    read_tiles(queries, ring, tiles, mask, state);
    state.write(layer.shape, head, projected, out, first_row + first_query, first_row + count, slice);
  }
#endif
}

}  // namespace

void attend_prefill_on_hopper(const AttentionLayer& layer, const SpanSet& set, uint8_t* const* pages, Rows projected,
                              Rows out, Stream stream) {
  with_head_size(layer.shape.head_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    static const CUtensorMap map = map_of_pages(kSize);
    launch(hopper_prefill_kernel<kSize>,
           dim3(layer.shape.heads * kSlices<kSize>, ceil_div(set.longest, kBlockQueries), set.count), kThreads,
           kTiles * Tile<kSize>::kBytes + kTileAlignment, stream, layer, set, pages, projected, out, map);
  });
}

}  // namespace pflash::gpu
