// The walk of delta_scan.cu for Hopper. Its chunks follow one another, so what counts is how soon one is done: four
// warps multiply together, and a fifth has the copy engine fetch ahead.
#include "gpu/cuda/tile_copies.cuh"
#include "gpu/cuda/warpgroup.cuh"
#include "gpu/delta_chunks.cuh"

namespace pflash::gpu {
namespace {

struct alignas(kTileAlignment) Slot {
  uint8_t keys[HeadTile::kBytes], queries[HeadTile::kBytes];
  uint8_t values[SquareTile::kBytes], solve[SquareTile::kBytes], mix[SquareTile::kBytes];
  Decays decays;
};
constexpr int kSlots = 3, kFactorRows = sizeof(ChunkFactors) / (kChunk * sizeof(half));

struct Maps {
  CUtensorMap convolved, factors;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ inline void fetch_chunks(const DeltaShape& shape, const Span& span, const Maps& maps,
                                    const ChunkFactors* all_factors, Ring ring) {
  const int head = blockIdx.x;
  for (int index = 0; index < chunk_count(span); ++index, ring.advance()) {
    const SharedAddress slot = ring.start_filling();
    const int row = ChunkRows(span, index).origin - span.first_row, factors = index * gridDim.x + head;
    Barrier& filled = ring.barriers[ring.index].filled;
    filled.arrive_and_expect(offsetof(Slot, decays) + sizeof(Decays));
#pragma unroll
    for (int column = 0; column < kDeltaHead; column += kPanelColumns) {
      const SharedAddress panel = slot + column / kPanelColumns * HeadTile::kPanelBytes;
      fetch_panel(panel + offsetof(Slot, keys), maps.convolved, row, shape.key_at(head) + column, filled);
      fetch_panel(panel + offsetof(Slot, queries), maps.convolved, row, shape.query_at(head) + column, filled);
    }
    const int first_value = shape.value_at(head) + blockIdx.y * kBlockValues;
    fetch_panel(slot + offsetof(Slot, values), maps.convolved, row, first_value, filled);
    fetch_panel(slot + offsetof(Slot, solve), maps.factors, factors * kFactorRows, 0, filled);
    fetch_panel(slot + offsetof(Slot, mix), maps.factors, factors * kFactorRows + kChunk, 0, filled);
    fetch_bytes(slot + offsetof(Slot, decays), &all_factors[factors].decays, sizeof(Decays), filled);
  }
}

// Until its batch has ended, `rounded` must stay as it is.
template <int Count>
__device__ inline void round_all(Accumulator (&values)[Count], OperandA (&rounded)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) rounded[i] = values[i].operand();
  pin(rounded);
}

// out (+)= in x tile^T, or in x tile.
template <bool IsTransposed = false, int Count, int Depth, class Tile>
__device__ inline void start_products(Accumulator (&out)[Count], const OperandA (&in)[Depth], Tile tile, bool adds) {
  start_batch(out, [&] {
#pragma unroll
    for (int k = 0; k < Depth * kFragment; k += kFragment) {
      const uint64_t part = IsTransposed ? tile_descriptor(tile, k, 0) : tile_descriptor(tile, 0, k);
      start_product<IsTransposed>(out, in[k / kFragment], part, adds || k);
    }
  });
}

#endif

// Grid: value heads x sets of values.
__global__ void __launch_bounds__(kWarpgroup + kWarp, 1)
    hopper_scan_kernel(DeltaLayer layer, Span span, const __grid_constant__ Maps maps, const ChunkFactors* factors,
                       Rows out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint8_t shared[];
  __shared__ SlotBarriers barriers[kSlots];
  Ring ring{aligned_for_tiles(shared), barriers, kSlots, sizeof(Slot)};
  if (threadIdx.x < kSlots) barriers[threadIdx.x].filled.init(1), barriers[threadIdx.x].drained.init(kWarpgroup);
  publish_shared();
  __syncthreads();
  if (warpgroup_index() > 0) {
    if (lane_index() == 0) fetch_chunks(layer.shape, span, maps, factors, ring);
    return;
  }

  ScanState state(layer, span);
  Accumulator errors[kTokenFragments] = {}, updates[kTokenFragments] = {}, outs[kTokenFragments] = {};
#pragma unroll 1
  for (int index = 0; index < chunk_count(span); ++index) {
    OperandA rounded_state[kKeyFragments], rounded[kTokenFragments], decayed[kTokenFragments];
    round_all(state.sums, rounded_state);
    const Slot& slot = *reinterpret_cast<const Slot*>(ring.take());
    const HeadTile keys{shared_address(slot.keys)};
    start_products(errors, rounded_state, keys, false);
    state.decay(slot.decays);

    await_batches<0>();
    pin(errors);
    start_products(outs, rounded_state, HeadTile{shared_address(slot.queries)}, false);
    find_errors(errors, SquareTile{shared_address(slot.values)}, slot.decays);
    round_all(errors, rounded);
    start_products(updates, rounded, SquareTile{shared_address(slot.solve)}, false);
    await_batches<1>();
    pin(outs);
    scale_tokens(outs, slot.decays.from_start);

    await_batches<0>();
    pin(updates);
    round_all(updates, rounded);
    start_products(outs, rounded, SquareTile{shared_address(slot.mix)}, true);
    scale_tokens(updates, slot.decays.to_end);
    round_all(updates, decayed);
    start_products<true>(state.sums, decayed, keys, true);
    await_batches<1>();
    pin(outs);
    store_outputs(outs, ChunkRows(span, index), out);
    await_batches<0>();
    pin(state.sums);
    ring.give_back();
  }
  state.store();
#endif
}

}  // namespace

void walk_chunks_on_hopper(const DeltaLayer& layer, const Span& span, Rows convolved, void* factors, Rows out,
                           Stream stream) {
  const int heads = layer.shape.value_heads;
  convolved.data = convolved.row<half>(span.first_row), convolved.count = span.rows;
  const Rows factor_rows{factors, TensorType::F16, chunk_count(span) * heads * kFactorRows, kChunk, kChunk};
  launch(hopper_scan_kernel, dim3(heads, kDeltaHead / kBlockValues), kWarpgroup + kWarp,
         kSlots * sizeof(Slot) + kTileAlignment, stream, layer, span,
         Maps{map_of(convolved, kChunk), map_of(factor_rows, kChunk)}, static_cast<const ChunkFactors*>(factors), out);
}

}  // namespace pflash::gpu
