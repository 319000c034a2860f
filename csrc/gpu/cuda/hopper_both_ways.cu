// Attention both ways for Hopper, with the heads of the large vision towers. One warpgroup only copies keys and values.
// So short a head costs as much in softmax as in products, so three more, of 64 queries each, take turns on the tensor
// cores.
#include "gpu/cuda/warpgroup.cuh"
#include "gpu/softmax_tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kReaders = 3, kStages = 4;
constexpr int kThreads = (kReaders + 1) * kWarpgroup, kBlockQueries = kReaders * kTileRows;
using Tile = SharedTile<128>;
constexpr size_t kSharedBytes = (kReaders + 2 * kStages) * Tile::kBytes + kTileAlignment;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using State = RunningSoftmax<kTowerHead>;
static_assert(kTowerHead == 64 + 8);

// A warpgroup copies one head of `count` rows, and zeros up to whole fragments. Eight threads share a row's first
// panel, and two its last fragment.
__device__ void fill_head(Tile tile, const half* from, int stride, int count) {
  SharedTile<64>(tile.base).fill<kWarpgroup>(from, stride, 0, count);
  const int row = threadIdx.x % kWarpgroup / 2, piece = threadIdx.x % 2;
  const bool valid = row < count && piece == 0;
  copy_async(tile.address(0, 64, row, piece), from + (valid ? row * stride + 64 : 0), valid);
}

// Left to themselves, the readers fall into step, and all wait for the tensor cores at once.
struct Turns {
  int reader;

  __device__ void await() const { asm volatile("bar.sync %0, %1;" ::"r"(1 + reader), "n"(2 * kWarpgroup) : "memory"); }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (reader + 1) % kReaders), "n"(2 * kWarpgroup) : "memory");
  }
};

__device__ void start_logits(Accumulator (&logits)[kKeyFragments], Tile queries, Tile keys) {
#pragma unroll
  for (int column = 0; column < kTowerHead; column += kFragment) {
    start_product(logits, tile_descriptor(queries, 0, column), tile_descriptor(keys, 0, column), column > 0);
  }
}

__device__ void start_mixing(State& state, const OperandA (&weights)[kKeyFragments], Tile values) {
#pragma unroll
  for (int i = 0; i < kKeyFragments; ++i) {
    start_product<true>(state.mixed, weights[i], tile_descriptor(values, i * kFragment, 0));
  }
}

#endif

// Grid: query tiles of the longest span x heads x spans, so that blocks that run together read the same keys.
__global__ void __launch_bounds__(kThreads, 1)
    hopper_both_ways_kernel(AttentionShape shape, const Span* spans, Rows projected, Rows out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint8_t shared[];
  __shared__ SlotBarriers barriers[kStages];
  const int span_start = spans[blockIdx.z].first_row, length = spans[blockIdx.z].rows;
  const int head = blockIdx.y, offset = blockIdx.x * kBlockQueries, tiles = ceil_div(length, kTileRows);
  if (offset >= length) return;
  uint8_t* memory = aligned_for_tiles(shared);
  Ring ring{memory + kReaders * Tile::kBytes, barriers, kStages, 2 * Tile::kBytes};  // keys, then values
  const auto values_after = [](Tile keys) { return Tile(keys.base + Tile::kBytes); };
  const int reader = warpgroup_index();
  const Tile queries(shared_address(memory) + reader * Tile::kBytes);

  if (reader < kReaders) {
    const int first = min(offset + reader * kTileRows, length - 1);  // a reader without queries repeats the last one
    fill_head(queries, projected.row<half>(span_start + first) + shape.query_at(head), projected.stride,
              length - first);
  } else if (threadIdx.x % kWarpgroup < kStages) {
    barriers[lane_index()].filled.init(kWarpgroup);
    barriers[lane_index()].drained.init(kReaders * kWarpgroup);
  }
  await_copies();

  if (reader == kReaders) {
    lower_registers<32>();
    const half* keys = projected.row<half>(span_start) + shape.key_at(head);
    const int to_values = shape.value_at(head) - shape.key_at(head);
    for (int index = 0; index < tiles; ++index, keys += kTileRows * projected.stride) {
      const Tile slot(ring.start_filling());
      const int count = length - index * kTileRows;
      fill_head(slot, keys, projected.stride, count);
      fill_head(values_after(slot), keys + to_values, projected.stride, count);
      ring.finish_filling();
    }
    finish_copies();
  } else {
    raise_registers<160>();
    State state;
    Accumulator logits[kKeyFragments];
    OperandA weights[kKeyFragments];
    const Turns turns{reader};
    if (reader == kReaders - 1) turns.pass();
    Ring oldest = ring;  // of the slots that are being read
    Tile keys(shared_address(ring.take()));
    run_products(logits, [&] { start_logits(logits, queries, keys); });
    // In one turn, a reader mixes a tile's values and works out the next tile's logits.
    for (int index = 1; index < tiles; ++index) {
      state.absorb(logits, weights);
      const Tile values = values_after(keys);
      ring.advance();
      keys = Tile(shared_address(ring.take()));
      turns.await();
      pin(state.mixed);
      run_products(logits, [&] {
        start_mixing(state, weights, values);
        start_logits(logits, queries, keys);
        turns.pass();
      });
      pin(state.mixed);
      oldest.give_back();
    }
    if (reader == 0) turns.await();  // the last reader's last
    state.mask(logits, [&](int) { return (length - 1) % kTileRows; });
    state.absorb(logits, weights);
    run_products(state.mixed, [&] { start_mixing(state, weights, values_after(keys)); });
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
