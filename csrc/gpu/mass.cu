// Attention mass in F32, 64 queries at a time: logits, each query's normaliser, then the sum down each key's column.
#include <algorithm>

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {
namespace {

constexpr int kTile = 64, kDepth = 32, kThreads = 256, kSide = 16, kEach = kTile / kSide;

// Grid: tiles of keys. Hidden keys get -infinity.
__global__ void __launch_bounds__(kThreads) logits_kernel(MassTask task, float* logits) {
  __shared__ float queries[kTile][kDepth + 1], keys[kTile][kDepth + 1];
  const int first_key = blockIdx.x * kTile, across = threadIdx.x % kSide, down = threadIdx.x / kSide;
  float sums[kEach][kEach] = {};
  for (int start = 0; start < task.head_size; start += kDepth) {
    for (int row = threadIdx.x / kDepth; row < kTile; row += kThreads / kDepth) {
      const int column = threadIdx.x % kDepth;
      queries[row][column] = task.queries[min(row, task.query_count - 1) * task.head_size + start + column];
      keys[row][column] =
          task.keys[size_t{1} * min(first_key + row, task.key_count - 1) * task.head_size + start + column];
    }
    __syncthreads();
    for (int column = 0; down * kEach < task.query_count && column < kDepth; ++column) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        float& sum = sums[i / kEach][i % kEach];
        sum = fmaf(queries[down * kEach + i / kEach][column], keys[across + i % kEach * kSide][column], sum);
      }
    }
    __syncthreads();
  }
  const float scale = rsqrtf(task.head_size);
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    const int query = down * kEach + i / kEach, key = first_key + across + i % kEach * kSide;
    if (query >= task.query_count || key >= task.key_count) continue;
    logits[size_t{1} * query * task.key_count + key] =
        task.visible[key] && key <= task.last_key + query ? sums[i / kEach][i % kEach] * scale : -INFINITY;
  }
}

// Grid: queries. Writes each one's largest logit and its sum of weights.
__global__ void normaliser_kernel(const float* logits, int keys, float2* normalisers) {
  logits += size_t{1} * blockIdx.x * keys;
  float peak = -INFINITY, total = 0;
  for (int key = threadIdx.x; key < keys; key += blockDim.x) peak = fmaxf(peak, logits[key]);
  peak = reduce_block(peak, Largest{});
  for (int key = threadIdx.x; key < keys; key += blockDim.x) total += expf(logits[key] - peak);
  total = reduce_block(total, Sum{});
  if (threadIdx.x == 0) normalisers[blockIdx.x] = {peak, total};
}

__global__ void column_sum_kernel(MassTask task, const float* logits, const float2* normalisers) {
  const int key = blockIdx.x * blockDim.x + threadIdx.x;
  if (key >= task.key_count) return;
  float sum = 0;
  for (int query = 0; query < task.query_count; ++query) {
    const size_t at = size_t{1} * query * task.key_count + key;
    const float share = expf(logits[at] - normalisers[query].x) / normalisers[query].y;
    if (task.peaks) task.mass[at] = larger(task.mass[at], share);
    sum += share;
  }
  if (!task.peaks) task.mass[key] += task.weight * sum;
}

}  // namespace

size_t attention_mass_floats(const MassTask& task) { return kTile * (size_t{2} + task.key_count); }

void add_attention_mass(const MassTask& task, float* workspace, Stream stream) {
  auto* normalisers = reinterpret_cast<float2*>(workspace);
  float* logits = workspace + 2 * kTile;
  for (int first = 0; first < task.query_count; first += kTile) {
    MassTask part = task;
    part.queries += first * task.head_size;
    part.last_key += first;
    if (task.peaks) part.mass += size_t{1} * first * task.key_count;
    part.query_count = std::min(kTile, task.query_count - first);
    launch(logits_kernel, ceil_div(task.key_count, kTile), kThreads, 0, stream, part, logits);
    launch(normaliser_kernel, part.query_count, 1024, 0, stream, logits, task.key_count, normalisers);
    launch(column_sum_kernel, ceil_div(task.key_count, kThreads), kThreads, 0, stream, part, logits, normalisers);
  }
}

}  // namespace pflash::gpu
