// The first product of a feed-forward network in a long prefill, with its SwiGLU. The gates and their factors never
// leave the registers, which spares the memory four fifths of its traffic between the network's two products.
//
// A block multiplies 128 tokens with 128 gates' rows and their factors' rows. The two blocks of a cluster have
// different tokens, so each fetches half of the weights for both.
#include "gpu/cuda/cluster.cuh"
#include "gpu/cuda/tile_copies.cuh"
#include "gpu/cuda/warpgroup.cuh"
#include "gpu/operand.cuh"

namespace pflash::gpu {
namespace {

constexpr int kCluster = 2, kReaders = 2, kThreads = (kReaders + 1) * kWarpgroup;
constexpr int kSide = kReaders * kTileRows, kSideBytes = kSide * kPanelColumns * sizeof(half);
constexpr int kSlots = 4, kSlotBytes = 3 * kSideBytes;  // tokens, gates, factors
constexpr int kOutPanels = kSide / kPanelColumns;
constexpr int kSharedBytes = kSlots * kSlotBytes + kOutPanels * kSideBytes + kTileAlignment;

struct Task {
  CUtensorMap in, weights, out;
  int hidden, steps, token_tiles, row_tiles;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kOutFragments = kSide / kFragment, kOutPanelBytes = kFragment * kPanelColumns * sizeof(half);
// Clusters that run at one time keep to this many tiles of tokens, which then stay in the L2 cache.
constexpr int kBand = 8;

// Calls visit(first token, first row) for the block's tiles.
template <class Visit>
__device__ inline void for_each_tile(const Task& task, Visit visit) {
#pragma unroll 1
  for (int tile = blockIdx.x / kCluster; tile < task.token_tiles * task.row_tiles; tile += gridDim.x / kCluster) {
    const int first = tile / (kBand * task.row_tiles) * kBand, inner = tile - first * task.row_tiles;
    const int band = min(kBand, task.token_tiles - first);
    visit(((first + inner % band) * kCluster + blockIdx.x % kCluster) * kSide, inner / band * kSide);
  }
}

__device__ inline void fetch_tiles(const Task& task, Ring ring) {
  const int own = blockIdx.x % kCluster;
  for_each_tile(task, [&](int token, int row) {
#pragma unroll 1
    for (int column = 0; column < task.steps * kPanelColumns; column += kPanelColumns, ring.advance()) {
      const SharedAddress slot = ring.start_filling();
      Barrier& filled = ring.barriers[ring.index].filled;
      filled.arrive_and_expect(kSlotBytes);
      fetch_panel(slot, task.in, token, column, filled);
      fetch_panel_for_pair(slot + (1 + own) * kSideBytes, task.weights, own * task.hidden + row, column, filled);
    }
  });
  // The block must outlast the other's arrivals at its barriers.
  for (int i = 0; i < kSlots; ++i, ring.advance()) ring.start_filling();
}

__device__ inline void multiply_tile(const Task& task, int reader, Ring& ring, Accumulator (&sums)[2 * kOutFragments]) {
  Ring oldest = ring;
  const auto give_back = [&] {
    if (lane_index() < kCluster) arrive_in_block(lane_index(), oldest.barriers[oldest.index].drained);
    oldest.advance();
  };
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step, ring.advance()) {
    const SharedAddress slot = shared_address(ring.take());
    const SharedTile<kPanelColumns> tokens(slot + reader * TileReader::kPanelBytes), weights(slot + kSideBytes);
    start_batch(sums, [&] {
#pragma unroll
      for (int k = 0; k < kPanelColumns; k += kFragment)
        start_product(sums, tile_descriptor(tokens, 0, k), tile_descriptor(weights, 0, k), step || k);
    });
    await_batches<1>();
    if (step > 0) give_back();
  }
  await_batches<0>();
  pin(sums);
  give_back();
}

// A warp's 16 tokens pass through its own panels. Rounding first gives what the two steps give apart.
__device__ inline void store_gated(const Task& task, int token, int row, SharedAddress panels,
                                   Accumulator (&sums)[2 * kOutFragments]) {
  if (lane_index() == 0) await_panels_read();
  sync_warp();
#pragma unroll
  for (int i = 0; i < kOutFragments; ++i) {
    const OperandA gates = sums[i].operand(), factors = sums[kOutFragments + i].operand();
    Accumulator gated;
#pragma unroll
    for (int e = 0; e < Accumulator::kElements; ++e)
      gated[e] = gate_by_silu(unpack_pair(gates.pairs[e / 2], e % 2), unpack_pair(factors.pairs[e / 2], e % 2));
    const int column = i * kFragment;
    TileReader{panels + column / kPanelColumns * kOutPanelBytes}.store(0, column % kPanelColumns, gated.operand());
  }
  publish_shared();
  sync_warp();
  if (lane_index() > 0) return;
#pragma unroll
  for (int i = 0; i < kOutPanels; ++i)
    send_panel(panels + i * kOutPanelBytes, task.out, token, row + i * kPanelColumns);
}

#endif

__global__ void __launch_bounds__(kThreads, 1) gated_product_kernel(const __grid_constant__ Task task) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint8_t shared[];
  __shared__ SlotBarriers barriers[kSlots];
  uint8_t* memory = aligned_for_tiles(shared);
  Ring ring{memory, barriers, kSlots, kSlotBytes};
  if (threadIdx.x < kSlots) {
    barriers[threadIdx.x].filled.init(1);
    barriers[threadIdx.x].drained.init(kCluster * kReaders * kWarpgroup / kWarp);
  }
  __syncthreads();
  publish_barriers();

  if (const int reader = warpgroup_index(); reader == kReaders) {
    lower_registers<40>();
    if (threadIdx.x % kWarpgroup == 0) fetch_tiles(task, ring);
  } else {
    raise_registers<232>();
    const SharedAddress panels =
        shared_address(memory) + kSlots * kSlotBytes + warp_index() * kOutPanels * kOutPanelBytes;
    Accumulator sums[2 * kOutFragments] = {};
    for_each_tile(task, [&](int token, int row) {
      multiply_tile(task, reader, ring, sums);
      store_gated(task, token + warp_index() * kFragment, row, panels, sums);
      sync_warp();
    });
    await_panels_read();
  }
#endif
}

}  // namespace

void gated_product_on_hopper(Rows weights, Rows in, Rows out, int multiprocessors, Stream stream) {
  const Task task{map_of(in, kSide),
                  map_of(weights, kSide),
                  map_of(out, kFragment),
                  out.width,
                  ceil_div(in.width, kPanelColumns),
                  ceil_div(in.count, kCluster * kSide),
                  ceil_div(out.width, kSide)};
  const int clusters = std::min(multiprocessors / kCluster, task.token_tiles * task.row_tiles);
  launch<Start::InTurn, kCluster>(gated_product_kernel, clusters * kCluster, kThreads, kSharedBytes, stream, task);
}

}  // namespace pflash::gpu
