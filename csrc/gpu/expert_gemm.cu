// Experts in prefill. A block multiplies a tile of one expert's pairs, and unpacks that expert's weights as it goes.
#include "gpu/block_product.cuh"
#include "gpu/experts.h"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

using namespace block_product;
static_assert(kSide == kExpertTileRows && kSide * kDepth == kThreads * kGroup);

struct GroupedProduct {
  DeviceExpertRows weights;
  const ExpertTile* tiles;
  const int* sorted;
  Rows in, out;
  int pairs_per_input;  // a token's pairs share its row
};

// One group of weights on its way to shared memory. Past a row's end its last group is repeated, for inputs of zero.
template <class Format>
struct CarriedGroup {
  const DeviceTensor& tensor;
  uint32_t tensor_row;
  PendingGroup<Format> pending = {};

  __device__ static int row() { return threadIdx.x / 2; }
  __device__ static int column() { return threadIdx.x % 2 * kGroup; }

  __device__ void load(int start, int depth) {
    pending.fetch(tensor, tensor_row, min(start + column(), depth - 1) / kGroup);
  }
  __device__ void store(SharedAddress operand) const {
    float values[4][8];
    pending.values(tensor, values);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_shared(tile_with(operand, row()).address(0, column() + 8 * i, row() % kTileRows, 0), pack_piece(values[i]));
  }
};

// Grid: output tiles x tiles of pairs.
template <class Format>
__global__ void __launch_bounds__(kThreads, 2) grouped_kernel(const GroupedProduct task) {
  __shared__ int pairs[kSide];
  const ExpertTile tile = task.tiles[blockIdx.y];
  if (tile.count <= 0) return;
  if (threadIdx.x < kSide) pairs[threadIdx.x] = task.sorted[tile.first + min(int(threadIdx.x), tile.count - 1)];
  __syncthreads();

  const int first_output = blockIdx.x * kSide;
  const int own_output = min(first_output + CarriedGroup<Format>::row(), task.out.width - 1);
  const CarriedHalves inputs(task.in.row<half>(0), task.in.stride,
                             [&](int row) { return pairs[row] / task.pairs_per_input; });
  const CarriedGroup<Format> weights{task.weights.tensor, task.weights.row_at(tile.expert, own_output)};
  multiply(inputs, tile.count, weights, task.weights.tensor.columns,
           [&](int row, int output, float first, float second) {
             if (first_output + output >= task.out.width) return;
             store_values(task.out.row<half>(pairs[row]) + first_output + output,
                          {saturate_half(first), saturate_half(second)});
           });
}

}  // namespace

void prefill_experts(const ExpertTask& task, Stream stream) {
  const ExpertShape& shape = task.shape;
  const ExpertMemory& memory = task.memory;
  const int tile_bounds[] = {0, first_expert_tile(shape.count, task.residual.count * shape.chosen),
                             first_expert_tile(shape.ratings(), memory.hidden.count)};
  const auto project = [&](int bank, const DeviceExpertRows& weights, Rows in, Rows out) {
    const GroupedProduct product{
        weights, memory.tiles + tile_bounds[bank], memory.sorted, in, out, out.count / in.count};
    const dim3 grid(ceil_div(out.width, kSide), tile_bounds[bank + 1] - tile_bounds[bank]);
    with_format(weights.tensor.type,
                [&](auto format) { launch(grouped_kernel<decltype(format)>, grid, kThreads, 0, stream, product); });
  };

  const int banks = shape.shared_hidden ? 2 : 1;
  sort_pairs(task, stream);
  for (int bank = 0; bank < banks; ++bank) {
    const DeviceBank& weights = task.banks[bank];
    project(bank, weights.gate, memory.staged, columns_of(memory.gate_then_up, 0, weights.hidden));
    project(bank, weights.up, memory.staged, columns_of(memory.gate_then_up, shape.widest(), weights.hidden));
  }
  if (shape.gelu) {
    gate_experts_by_gelu(task, stream);
  } else {
    stage(Operand::swiglu(memory.gate_then_up), memory.hidden, {}, {}, Phase::Prefill, stream);
  }
  for (int bank = 0; bank < banks; ++bank) project(bank, task.banks[bank].down, memory.hidden, memory.results);
  add_slots(task, stream);
}

}  // namespace pflash::gpu
