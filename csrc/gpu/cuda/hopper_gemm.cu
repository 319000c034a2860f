// The large products of a long prefill on Hopper. They are bound by the card's power, so this kernel moves as few bytes
// as it can. A block has as large a tile as its registers hold, which leaves none for a warp that only copies. The two
// blocks of a cluster have different tokens, and each fetches half of the weights for both. SwiGLU is applied before
// anything is stored.
#include "gpu/cuda/cluster.cuh"
#include "gpu/cuda/tile_copies.cuh"
#include "gpu/cuda/warpgroup.cuh"
#include "gpu/operand.cuh"

namespace pflash::gpu {
namespace {

constexpr int kCluster = 2, kTokens = kHopperTileTokens / kCluster, kWarps = kTokens / kFragment;
constexpr int kHalfRows = kHopperTileRows / 2;  // that one block fetches: gates or factors, if there are those
constexpr int kSlots = 3, kSlotBytes = (kTokens + kHopperTileRows) * kPanelRowBytes;
constexpr int kOutPanelBytes = kFragment * kPanelRowBytes;  // a warp has two, which take turns
constexpr int kSharedBytes = kSlots * kSlotBytes + 2 * kWarps * kOutPanelBytes + kTileAlignment;

enum class Result { Halves, Floats, Gated };

struct Task {
  CUtensorMap in, weights, out;
  Write write;
  int tile_columns;  // of `out`
  int second_half;   // how many rows of the weights it lies after the first
  int steps, token_tiles, tiles;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using Sums = Accumulator[kHopperTileRows / kFragment];

// A block's way through its tiles. Those that run at one time form a square, whose sides pass the L2 cache once.
struct Walk {
  static constexpr int kBand = 8;  // tiles of tokens
  int tile = blockIdx.x / kCluster, token, column;

  // Returns false after the last.
  __device__ bool next(const Task& task) {
    if (tile >= task.tiles) return false;
    const int across = task.tiles / task.token_tiles, first = tile / (kBand * across) * kBand;
    const int inner = tile - first * across, band = min(kBand, task.token_tiles - first);
    token = (first + inner % band) * kHopperTileTokens + blockIdx.x % kCluster * kTokens;
    column = inner / band * task.tile_columns;
    tile += gridDim.x / kCluster;
    return true;
  }
};

// One warp refills each slot as soon as both blocks are done with it.
struct Feeder {
  Ring ring;
  Walk walk = {};
  int step = 0;

  __device__ void refill(const Task& task) {
    if (step == 0 && !walk.next(task)) return;
    const SharedAddress slot = ring.start_filling();
    Barrier& filled = ring.barriers[ring.index].filled;
    ring.advance();
    if (const int own = blockIdx.x % kCluster; lane_index() == 0) {
      filled.arrive_and_expect(kSlotBytes);
      fetch_panel(slot, task.in, walk.token, step * kPanelColumns, filled);
      fetch_panel_for_pair(slot + (kTokens + own * kHalfRows) * kPanelRowBytes, task.weights,
                           walk.column + own * task.second_half, step * kPanelColumns, filled);
    }
    if (++step == task.steps) step = 0;
  }
};

template <class Refill>
__device__ inline void multiply_tile(const Task& task, int first_token, Ring& ring, Refill refill, Sums& sums) {
  PairedRing oldest{ring};
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step, ring.advance()) {
    const SharedAddress slot = shared_address(ring.take());
    const SharedTile<kPanelColumns> tokens(slot + first_token * kPanelRowBytes),
        weights(slot + kTokens * kPanelRowBytes);
    start_batch(sums, [&] {
#pragma unroll
      for (int k = 0; k < kPanelColumns; k += kFragment)
        start_product(sums, tile_descriptor(tokens, 0, k), tile_descriptor(weights, 0, k), step || k);
    });
    await_batches<1>();
    if (step > 0) oldest.give_back(), refill();
  }
  await_batches<0>();
  pin(sums);
  oldest.give_back(), refill();
}

// Puts the outputs' fragment `index` into a panel. Rounding before SwiGLU gives what the two steps give apart.
template <Result Kind>
__device__ inline void put_fragment(Sums& sums, int index, TileReader panel, int column) {
  if constexpr (Kind == Result::Floats) {
#pragma unroll
    for (int e = 0; e < Accumulator::kElements; e += 2) {
      const int own = column + Accumulator::column(e);
      asm volatile(
          "st.shared.v2.f32 [%0], {%1,%2};" ::"r"(panel.address(0, 0, Accumulator::row(e), own / 4) + own % 4 * 4),
          "f"(sums[index][e]), "f"(sums[index][e + 1])
          : "memory");
    }
  } else if constexpr (Kind == Result::Halves) {
    panel.store(0, column, sums[index].operand());
  } else {
    const OperandA gates = sums[index].operand(), factors = sums[kHalfRows / kFragment + index].operand();
    Accumulator gated;
#pragma unroll
    for (int e = 0; e < Accumulator::kElements; ++e)
      gated[e] = gate_by_silu(unpack_pair(gates.pairs[e / 2], e % 2), unpack_pair(factors.pairs[e / 2], e % 2));
    panel.store(0, column, gated.operand());
  }
}

template <Result Kind>
__device__ inline void store_tile(const Task& task, const Walk& walk, SharedAddress panels, Sums& sums) {
  constexpr int kColumns = kPanelRowBytes / (Kind == Result::Floats ? sizeof(float) : sizeof(half));
#pragma unroll
  for (int first = 0; first < (Kind == Result::Gated ? kHalfRows : kHopperTileRows); first += kColumns) {
    const TileReader panel{panels + first / kColumns % 2 * kOutPanelBytes};
    await_panels_read<1>();
    sync_warp();
#pragma unroll
    for (int column = 0; column < kColumns; column += kFragment)
      put_fragment<Kind>(sums, (first + column) / kFragment, panel, column);
    publish_shared();
    sync_warp();
    if (lane_index() == 0)
      send_panel(panel.base, task.out, walk.token + warp_index() * kFragment, walk.column + first, task.write);
  }
}

#endif

template <Result Kind>
__global__ void __launch_bounds__(kWarps* kWarp, 1) hopper_gemm_kernel(const __grid_constant__ Task task) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ uint8_t shared[];
  __shared__ SlotBarriers barriers[kSlots];
  Ring ring{aligned_for_tiles(shared), barriers, kSlots, kSlotBytes};
  if (threadIdx.x < kSlots) barriers[threadIdx.x].filled.init(1), barriers[threadIdx.x].drained.init(kCluster * kWarps);
  __syncthreads();
  publish_barriers();

  Feeder feeder{ring};
  const bool feeds = __shfl_sync(~0u, warp_index(), 0) == kWarps - 1;
  const auto refill = [&] {
    if (feeds) feeder.refill(task);
  };
  for (int i = 0; i < kSlots; ++i) refill();
  const int first_token = warpgroup_index() * kTileRows;
  const SharedAddress panels = shared_address(ring.memory) + kSlots * kSlotBytes + 2 * warp_index() * kOutPanelBytes;
  Sums sums = {};
#pragma unroll 1
  for (Walk walk; walk.next(task);) {
    multiply_tile(task, first_token, ring, refill, sums);
    store_tile<Kind>(task, walk, panels, sums);
    sync_warp();
  }
  await_panels_read<0>();
  PairedRing::close();
#endif
}

}  // namespace

void gemm_on_hopper(Rows weights, Rows in, Rows out, Write write, int multiprocessors, Stream stream) {
  const bool is_gated = weights.count == 2 * out.width;
  const int columns = is_gated ? kHalfRows : kHopperTileRows, token_tiles = ceil_div(in.count, kHopperTileTokens);
  const Task task{map_of(in, kTokens),
                  map_of(weights, kHalfRows),
                  map_of(out, kFragment),
                  write,
                  columns,
                  is_gated ? out.width : kHalfRows,
                  ceil_div(in.width, kPanelColumns),
                  token_tiles,
                  token_tiles * ceil_div(out.width, columns)};
  const auto kernel = is_gated                      ? hopper_gemm_kernel<Result::Gated>
                      : out.type == TensorType::F16 ? hopper_gemm_kernel<Result::Halves>
                                                    : hopper_gemm_kernel<Result::Floats>;
  const int clusters = std::min(multiprocessors / kCluster, task.tiles);
  launch<Start::InTurn, kCluster>(kernel, clusters * kCluster, kWarps * kWarp, kSharedBytes, stream, task);
}

}  // namespace pflash::gpu
