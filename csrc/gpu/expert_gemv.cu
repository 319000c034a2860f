// Experts in decode. Each pair reads only its own expert's weights, so a token's sums do not depend on its batch. A
// step is short, so the routed and the shared experts share their launches, whatever their types.
#include "gpu/experts.h"
#include "gpu/tiles.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kRiseThreads = 256, kRiseLanes = kWarp / 2, kRiseRows = kRiseThreads / kWarp;
constexpr int kFallLanes = 4, kFallRows = kWarp / kFallLanes;

template <class Format>
__device__ inline float dot_as(const DeviceTensor& tensor, uint32_t row, const half* in, int lane, int lanes) {
  // For AMD cards this must stay 1: with more, ROCm 5.2's compiler does not finish.
  constexpr int kAtOnce = PendingGroup<Format>::kLoadsEarly ? kLoadsInFlight / 4 : 1;
  const int groups = tensor.columns / kGroup;
  float sum = 0;
#pragma unroll 1
  for (int first = lane; first < groups; first += kAtOnce * lanes) {
    PendingGroup<Format> pending[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) pending[i].fetch(tensor, row, min(first + i * lanes, groups - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int group = first + i * lanes;
      if (group >= groups) break;
      float weights[4][8], values[8];
      pending[i].values(tensor, weights);
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        load_values(in + group * kGroup + 8 * piece, values);
#pragma unroll
        for (int j = 0; j < 8; ++j) sum = fmaf(weights[piece][j], values[j], sum);
      }
    }
  }
  return sum;
}

// One lane's share of a row's product, where `lanes` take its groups in turn.
__device__ __attribute__((noinline)) float dot(DeviceTensor tensor, uint32_t row, const half* in, int lane, int lanes) {
  switch (tensor.type) {
#define PFLASH_CASE(name) \
  case TensorType::name:  \
    return dot_as<format::name>(tensor, row, in, lane, lanes);
    PFLASH_FORMATS(PFLASH_CASE)
#undef PFLASH_CASE
  }
  return NAN;
}

// Grid: sets of hidden values x pairs. One half of a warp takes a row of the gate, and the other that row of `up`.
__global__ void __launch_bounds__(kRiseThreads) rise_kernel(const ExpertTask task) {
  let_next_start();
  await_inputs();
  const int pair = blockIdx.y, expert = task.memory.experts[pair], row = blockIdx.x * kRiseRows + warp_index();
  const DeviceBank bank = expert < task.shape.count ? task.banks[0] : task.banks[1];
  if (row >= bank.hidden) return;
  const DeviceExpertRows weights = lane_index() < kRiseLanes ? bank.gate : bank.up;
  const half* in = task.memory.staged.row<half>(pair / task.shape.slots());
  const float own = reduce_lanes<kRiseLanes>(
      dot(weights.tensor, weights.row_at(expert, row), in, lane_index() % kRiseLanes, kRiseLanes), Sum{});
  const float up = from_lane_xor(own, kRiseLanes);
  if (lane_index() != 0) return;
  if (task.shape.gelu) {
    half* gate = task.memory.gate_then_up.row<half>(pair) + row;
    gate[0] = __float2half(saturate_half(own)), gate[bank.hidden] = __float2half(saturate_half(up));
  } else {
    task.memory.hidden.row<half>(pair)[row] = __float2half(saturate_half(silu(own) * up));
  }
}

// Grid: sets of outputs x tokens. A warp takes a slot.
__global__ void __launch_bounds__(kMostExpertSlots* kWarp) fall_kernel(const ExpertTask task) {
  __shared__ float results[kMostExpertSlots][kFallRows];
  let_next_start();
  await_inputs();
  const int slots = task.shape.slots(), pair = blockIdx.y * slots + warp_index(), expert = task.memory.experts[pair];
  const int first_output = blockIdx.x * kFallRows, own = lane_index() / kFallLanes;
  const DeviceExpertRows weights = expert < task.shape.count ? task.banks[0].down : task.banks[1].down;
  const float result =
      reduce_lanes<kFallLanes>(dot(weights.tensor, weights.row_at(expert, first_output + own),
                                   task.memory.hidden.row<half>(pair), lane_index() % kFallLanes, kFallLanes),
                               Sum{});
  if (lane_index() % kFallLanes == 0) results[warp_index()][own] = task.memory.weights[pair] * result;
  __syncthreads();
  if (threadIdx.x >= kFallRows) return;
  float* out = task.residual.row<float>(blockIdx.y) + first_output + threadIdx.x;
  float sum = *out;
  for (int slot = 0; slot < slots; ++slot) sum += results[slot][threadIdx.x];
  *out = sum;
}

}  // namespace

void decode_experts(const ExpertTask& task, Stream stream) {
  launch<Start::Early>(rise_kernel, dim3(task.shape.widest() / kRiseRows, task.memory.hidden.count), kRiseThreads, 0,
                       stream, task);
  if (task.shape.gelu) gate_experts_by_gelu(task, stream);
  launch<Start::Early>(fall_kernel, dim3(task.residual.width / kFallRows, task.residual.count),
                       task.shape.slots() * kWarp, 0, stream, task);
}

}  // namespace pflash::gpu
