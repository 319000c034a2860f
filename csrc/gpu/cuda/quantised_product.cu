// The matrix product for decode and short prefills. It reads the quantised weights once for a whole set of tokens.
//
// A lane turns whole groups into F16 and feeds them to the tensor cores as they are, with the inputs in the same order
// of columns. Every size of set adds the same products in the same order, so a token's sums do not depend on its batch.
#include <algorithm>

#include "gpu/cuda/half_groups.cuh"
#include "gpu/cuda/product_feed.cuh"
#include "gpu/cuda/warpgroup.cuh"

namespace pflash::gpu {
namespace {

constexpr int kLaneRows = 4, kWarpRows = kLaneRows * kWarp / kQuad;
constexpr int kMostThreads = 2 * kCopiers + kMostTileRows / kWarpRows * kWarp;
// The next kernels start this long before the end, to fetch their own weights. Sooner gains nothing more.
constexpr int kLeadUnits = 4;
constexpr int kSmallKernelBytes = 8 << 10;  // of shared memory, for those that run beside a narrow set

// For each pair of a lane's rows: [token / 8][row of the pair][token % 2].
template <int Tokens>
using Sums = Accumulator[kLaneRows / 2][(Tokens + 15) / 16];
using Groups = HalfGroup[kLaneRows];

__device__ inline OperandA operand(const Groups& groups, int pair, int k) {
  const uint32_t *first = groups[2 * pair].pairs + 2 * k, *second = groups[2 * pair + 1].pairs + 2 * k;
  return {{first[0], second[0], first[1], second[1]}};
}

// Each warp multiplies by itself. A slot has [token][group], with groups 80 bytes apart to spread the banks.
template <int Tokens>
struct NarrowSet {
  static constexpr int kTokens = Tokens, kTokenBytes = kQuad * 80, kSlotBytes = Tokens * kTokenBytes;
  static constexpr bool kIsWide = false;

  __device__ static int place(int token, int piece) { return token * kTokenBytes + piece / 4 * 80 + piece % 4 * 16; }

  __device__ static void multiply(Groups& groups, const uint8_t* slot, Sums<Tokens>& sums) {
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
#pragma unroll
      for (int t = 0; t < Tokens / 8; ++t) {
        const auto in = *reinterpret_cast<const Words<4>*>(slot + 8 * t * kTokenBytes + lane_index() * 80 + piece * 16);
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          sums[i / 2][t / 2].add_half_product(t % 2, operand(groups, i / 2, 2 * piece + i % 2), in.values[i % 2 * 2],
                                              in.values[i % 2 * 2 + 1]);
        }
      }
    }
  }
};

// On Hopper, four warps multiply together while the other four unpack. The inputs are interleaved, and a slot has two
// swizzled panels of 64 columns.
template <int Tokens>
struct WideSet {
  static constexpr int kTokens = Tokens, kPanelBytes = Tokens * 128, kSlotBytes = 2 * kPanelBytes;
  static constexpr bool kIsWide = true;

  __device__ static int place(int token, int piece) {
    return piece / 8 * kPanelBytes + token * 128 + (piece % 8 ^ token % 8) * 16;
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ static void multiply(Groups& groups, const uint8_t* slot, Sums<Tokens>& sums) {
    // Unpacking must not sink in between the products, or the compiler runs them one by one.
#pragma unroll
    for (int i = 0; i < kLaneRows * 16; ++i) asm volatile("" : "+r"(groups[i / 16].pairs[i % 16])::"memory");
    const uint64_t inputs = tile_descriptor(SharedTile<64>(shared_address(slot)), 0, 0);
    run_products(reinterpret_cast<Accumulator(&)[Tokens / 8]>(sums), [&] {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int pair = i / 8, k = i % 8;
        start_product(sums[pair], operand(groups, pair, k), inputs + (k / 4 * kPanelBytes + k % 4 * 32) / 16);
      }
    });
  }
#endif
};

template <class Format>
__device__ inline HalfGroup read_group(const ProductTask& task, const uint8_t* slot, int row, int group,
                                       SharedAddress table) {
  using Slot = WeightSlot<Format>;
  const uint8_t* headers = slot + task.tile_rows * Slot::kCodeStride + row * Slot::kHeaderBytes;
  FetchedGroup<Format> fetched;
  fetched.template read<false>(slot + row * Slot::kCodeStride, headers, group);
  return widen_group(fetched, table);
}

// Calls visit(token, values) for the lane's rows.
template <int Tokens, class Visit>
__device__ inline void for_each_token(Sums<Tokens>& sums, int tokens, Visit visit) {
#pragma unroll
  for (int i = 0; i < Tokens / 4; ++i) {
    const int token = i / 2 * 8 + lane_index() % kQuad * 2 + i % 2;
    float values[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) values[r] = sums[r / 2][i / 4][i / 2 % 2 * 4 + r % 2 * 2 + i % 2];
    if (token < tokens) visit(token, values);
  }
}

template <int Tokens>
__device__ inline void store_sums(const ProductTask& task, int tile, int row, Sums<Tokens>& sums) {
  const bool is_whole = tile * task.steps >= task.begin() && (tile + 1) * task.steps <= task.end();
  if (Tokens == kWideTokens && task.writes_whole_tiles && is_whole) {
    if ((row += task.first_row(tile)) >= task.out.width) return;
    half* to = task.out.row<half>(task.first_token(tile)) + row;
    for_each_token<Tokens>(sums, task.tokens(tile), [&](int token, float (&values)[kLaneRows]) {
#pragma unroll
      for (float& value : values) value *= task.scale;
      store_values(to + token * task.out.stride, values);
    });
  } else {
    float* to = task.partials_of(blockIdx.x, tile) + row;
    for_each_token<Tokens>(sums, task.set_tokens, [&](int token, float (&values)[kLaneRows]) {
      store_values(to + token * task.tile_rows, values);
    });
  }
}

// With no barrier among them, the compiler spreads the products of one side of a step over the unpacking of the next.
template <class Format, class Set, int Sides>
__device__ inline void multiply_sides(const ProductTask& task, const uint8_t* weights, int row, int first_side,
                                      Ring& inputs, SharedAddress table, Sums<Set::kTokens>& sums) {
  const uint8_t* slots[Sides];
  Ring ahead = inputs;
#pragma unroll
  for (int i = 0; i < Sides; ++i, ahead.advance()) slots[i] = ahead.take();
#pragma unroll
  for (int i = 0; i < Sides; ++i) {
    const int group = (first_side + i) * kQuad + lane_index() % kQuad;
    Groups groups;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) groups[r] = read_group<Format>(task, weights, row + r, group, table);
    Set::multiply(groups, slots[i], sums);
  }
#pragma unroll
  for (int i = 0; i < Sides; ++i) inputs.give_back();
}

template <class Format, class Set>
__device__ inline void multiply_tiles(const ProductTask& task, Ring weights, Ring inputs, SharedAddress table) {
  constexpr int kSidesAtOnce = Set::kTokens <= 16 && kHasPairedNibbles<Format> ? 2 : 1;  // as registers allow
  const int row = (threadIdx.x - 2 * kCopiers) / kQuad * kLaneRows;
  await_inputs();
  for (int unit = task.begin(), tile = unit / task.steps; unit < task.end(); ++tile) {
    Sums<Set::kTokens> sums = {};
#pragma unroll 1
    for (const int end = min(task.end(), (tile + 1) * task.steps); unit < end; ++unit) {
      if (unit + kLeadUnits >= task.end()) let_next_start();
      const uint8_t* slot = weights.take();
#pragma unroll 1
      for (int side = 0; side < 2; side += kSidesAtOnce)
        multiply_sides<Format, Set, kSidesAtOnce>(task, slot, row, side, inputs, table, sums);
      weights.give_back();
    }
    store_sums<Set::kTokens>(task, tile, row, sums);
  }
}

// Narrow sets leave registers for the small kernels that run while the next product fetches its first weights.
template <class Format, class Set>
__global__ void __launch_bounds__(Set::kTokens > 16 ? kMostThreads : 512, 1)
    product_kernel(const __grid_constant__ ProductTask task) {
  extern __shared__ __align__(1024) uint8_t memory[];  // inputs, weights, the table, barriers
  const int slot_bytes = task.tile_rows * WeightSlot<Format>::kRowBytes;
  uint8_t* weight_memory = memory + task.input_slots * Set::kSlotBytes;
  uint8_t* table = weight_memory + task.weight_slots * slot_bytes;
  auto* barriers = reinterpret_cast<SlotBarriers*>(table + kPairTableBytes<Format>);
  const Ring weights{weight_memory, barriers, task.weight_slots, slot_bytes};
  const Ring inputs{memory, barriers + kMostSlots, task.input_slots, Set::kSlotBytes};
  // A warp sets up one barrier at a time, so the copiers share them out.
  if (constexpr int kApart = kCopiers / kMostSlots; threadIdx.x >= 2 * kCopiers) {
    fill_pair_table<Format>(shared_address(table), threadIdx.x - 2 * kCopiers, blockDim.x - 2 * kCopiers);
  } else if (threadIdx.x % kApart == 0) {
    barriers[threadIdx.x / kApart].filled.init(kCopiers);
    barriers[threadIdx.x / kApart].drained.init(blockDim.x - 2 * kCopiers);
  }
  __syncthreads();

  if constexpr (!Set::kIsWide || kHasWarpgroups) {
    if (threadIdx.x < 2 * kCopiers) {
      if constexpr (Set::kIsWide) lower_registers<40>();
      threadIdx.x < kCopiers ? copy_weights<Format>(task, weights) : copy_inputs<Set>(task, inputs);
    } else {
      if constexpr (Set::kIsWide) raise_registers<232>();
      multiply_tiles<Format, Set>(task, weights, inputs, shared_address(table));
    }
  }
}

template <class Format>
int shared_bytes(int tile_rows, int weight_slots, int input_bytes) {
  return input_bytes + weight_slots * tile_rows * WeightSlot<Format>::kRowBytes + kPairTableBytes<Format> +
         2 * kMostSlots * sizeof(SlotBarriers);
}

bool takes_whole_tiles(const ProductTask& task) {
  const Rows out = task.out;
  return task.write == Write::Replace && out.type == TensorType::F16 &&
         (reinterpret_cast<uintptr_t>(out.data) / sizeof(half) | out.stride | out.width) % kLaneRows == 0;
}

template <class Format, class Set>
Pieces multiply_set(ProductTask task, const ProductCard& card, Stream stream) {
  const auto bytes = [&](int weight_slots, int input_slots) {
    return shared_bytes<Format>(task.tile_rows, weight_slots, input_slots * Set::kSlotBytes);
  };
  const int limit = card.shared_bytes - (Set::kTokens > 16 ? 0 : kSmallKernelBytes);
  task.weight_slots = task.input_slots = 2;
  while (task.input_slots < (Set::kTokens > 8 ? 4 : 6) && bytes(2, task.input_slots + 1) <= limit) ++task.input_slots;
  while (task.weight_slots < kMostSlots && bytes(task.weight_slots + 1, task.input_slots) <= limit) ++task.weight_slots;

  task.sets = ceil_div(task.in.count, Set::kTokens), task.set_tokens = std::min(task.in.count, Set::kTokens);
  const int tiles = ceil_div(task.weights.rows, task.tile_rows) * task.sets;
  task.units = tiles * task.steps;
  task.share = ceil_div(task.units, std::min(card.multiprocessors, kMostProductBlocks));
  const int blocks = ceil_div(task.units, task.share);
  task.writes_whole_tiles = task.sets > 1 && Set::kIsWide && task.share > task.steps && takes_whole_tiles(task);
  launch<Start::Early>(product_kernel<Format, Set>, blocks, 2 * kCopiers + task.tile_rows / kWarpRows * kWarp,
                       bytes(task.weight_slots, task.input_slots), stream, task);
  return task;
}

Rows tokens_of(Rows rows, int first, int most) {
  void* data = static_cast<uint8_t*>(rows.data) + first * row_bytes(rows.type, rows.stride);
  return {data, rows.type, std::min(most, rows.count - first), rows.width, rows.stride};
}

template <class Format>
Pieces multiply_sets(ProductTask task, Phase phase, const ProductCard& card, Stream stream) {
  using Largest = NarrowSet<kNarrowTokens>;
  const bool is_roomy = shared_bytes<Format>(kMostTileRows, 2, 2 * Largest::kSlotBytes) <= card.shared_bytes;
  static_assert(kMostTileRows / 2 % kBandRows == 0);
  task.tile_rows = is_roomy ? kMostTileRows : kMostTileRows / 2;
  task.steps = task.weights.columns / kProductStep;

  const Rows in = task.in, out = task.out;
  const bool is_wide = card.wants_interleaved(in.count);
  const int most = phase == Phase::Prefill ? in.count : is_wide ? kWideTokens : kNarrowTokens;
  for (int first = 0;; first += most) {
    task.in = tokens_of(in, first, most), task.out = tokens_of(out, first, most);
    const int count = task.in.count;
    const auto multiply =
        is_wide      ? (count > 64 ? multiply_set<Format, WideSet<kWideTokens>> : multiply_set<Format, WideSet<64>>)
        : count > 16 ? multiply_set<Format, Largest>
        : count > 8  ? multiply_set<Format, NarrowSet<16>>
                     : multiply_set<Format, NarrowSet<8>>;
    const Pieces pieces = multiply(task, card, stream);
    if (first + most >= in.count) return pieces;
    gather(pieces, stream);
  }
}

}  // namespace

Pieces quantised_product(const DeviceTensor& weights, Rows in, Rows out, Write write, Phase phase, float* partials,
                         const ProductCard& card, Stream stream) {
  ProductTask task{};
  task.weights = weights, task.in = in, task.out = out, task.write = write, task.partials = partials;
  task.scale = weights.scale;
  Pieces pieces{};
  with_format(weights.type, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kQuantised) pieces = multiply_sets<Format>(task, phase, card, stream);
  });
  return pieces;
}

}  // namespace pflash::gpu
