// Chooses each token's experts, sorts the pairs by expert, and adds up their results. Nothing leaves the device.
#include "gpu/experts.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 256, kSortThreads = 512, kAddValues = 8;

// A warp takes a token, and finds the best expert that is left, again and again. Among equals the first wins. Each lane
// rates every 32nd expert, and ends up with one slot.
template <int PerLane>
__global__ void __launch_bounds__(kThreads) choose_kernel(ExpertShape shape, ExpertMemory memory, const float* scales) {
  let_next_start();
  await_inputs();
  const int token = blockIdx.x * (kThreads / kWarp) + warp_index(), lane = lane_index();
  if (token >= memory.ratings.count) return;
  const float* ratings = memory.ratings.row<float>(token);
  float keys[PerLane];  // NaN where there is no expert, or no longer one
#pragma unroll
  for (int i = 0; i < PerLane; ++i)
    keys[i] = i * kWarp + lane < shape.count ? ranked_as(ratings[i * kWarp + lane]) : NAN;

  int own_expert = shape.count;
  float top = 0, total = 0, own_share = 0;
  for (int slot = 0; slot < shape.chosen; ++slot) {
    float best = -INFINITY;
#pragma unroll
    for (const float key : keys) best = fmaxf(best, key);
    best = reduce_lanes(best, Largest{});
    int expert = kMostExperts;
#pragma unroll
    for (int i = PerLane - 1; i >= 0; --i) expert = keys[i] == best ? i * kWarp + lane : expert;
    expert = reduce_lanes(expert, [](int a, int b) { return min(a, b); });
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys[i] = i * kWarp + lane == expert ? NAN : keys[i];
    if (slot == 0) top = best;
    const float share = expf(best - top);
    total += share;
    if (lane == slot) own_expert = expert, own_share = share;
  }
  if (lane >= shape.slots()) return;
  memory.experts[token * shape.slots() + lane] = own_expert;
  memory.weights[token * shape.slots() + lane] =
      lane < shape.chosen ? own_share / total * (scales ? scales[own_expert] : 1) : sigmoid(ratings[shape.count]);
}

// Grid: experts. Each block finds its expert's place by counting the pairs of those before it, so none waits for
// another. A pair's result does not depend on where it lies among its expert's.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(ExpertMemory memory, int pairs) {
  __shared__ int counts[kSortThreads], earlier_counts[kSortThreads / kWarp];
  const int expert = blockIdx.x;
  int own = 0, earlier = 0;
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += kSortThreads) {
    const int other = memory.experts[pair];
    own += other == expert, earlier += other < expert;
  }
  counts[threadIdx.x] = own;
  earlier = reduce_lanes(earlier, Sum{});
  if (lane_index() == 0) earlier_counts[warp_index()] = earlier;
  __syncthreads();

  int begin = 0, count = 0, place = 0;
  for (const int some : earlier_counts) begin += some;
  for (int thread = 0; thread < kSortThreads; ++thread) {
    if (thread == threadIdx.x) place = begin + count;
    count += counts[thread];
  }
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += kSortThreads) {
    if (memory.experts[pair] == expert) memory.sorted[place++] = pair;
  }
  const int first_tile = first_expert_tile(expert, begin), tiles = first_expert_tile(expert + 1, begin + count);
  for (int tile = first_tile + threadIdx.x; tile < tiles; tile += kSortThreads) {
    const int done = (tile - first_tile) * kExpertTileRows;
    memory.tiles[tile] = {expert, begin + done, min(count - done, kExpertTileRows)};
  }
}

// Grid: tokens x column slices.
__global__ void __launch_bounds__(kThreads) add_kernel(ExpertMemory memory, int slots, Rows residual) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kAddValues;
  if (column >= residual.width) return;
  float sums[kAddValues], result[kAddValues];
  load_values(residual.row<float>(blockIdx.x) + column, sums);
#pragma unroll 3
  for (int pair = blockIdx.x * slots; pair < (blockIdx.x + 1) * slots; ++pair) {
    load_values(memory.results.row<half>(pair) + column, result);
#pragma unroll
    for (int i = 0; i < kAddValues; ++i) sums[i] = fmaf(memory.weights[pair], result[i], sums[i]);
  }
  store_values(residual.row<float>(blockIdx.x) + column, sums);
}

}  // namespace

void choose_experts(const ExpertTask& task, Stream stream) {
  const auto kernel = task.shape.count <= 8 * kWarp ? choose_kernel<8> : choose_kernel<kMostExperts / kWarp>;
  launch<Start::Early>(kernel, ceil_div(task.residual.count, kThreads / kWarp), kThreads, 0, stream, task.shape,
                       task.memory, task.scales);
}

void sort_pairs(const ExpertTask& task, Stream stream) {
  launch(sort_kernel, task.shape.ratings(), kSortThreads, 0, stream, task.memory, task.memory.hidden.count);
}

void add_slots(const ExpertTask& task, Stream stream) {
  const dim3 grid(task.residual.count, ceil_div(task.residual.width, kThreads * kAddValues));
  launch(add_kernel, grid, kThreads, 0, stream, task.memory, task.shape.slots(), task.residual);
}

}  // namespace pflash::gpu
