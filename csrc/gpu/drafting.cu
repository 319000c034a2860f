// The steps of a block draft that the decoder has no kernel for.
#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {
namespace {

constexpr int kMixThreads = 256;
constexpr int kListThreads = 1024, kListWarps = kListThreads / kWarp;

// Grid: rows x column slices.
__global__ void __launch_bounds__(kMixThreads) mix_kernel(RowMix mix, Rows in, Rows out, Write write) {
  const int row = blockIdx.x, column = blockIdx.y * kMixThreads + threadIdx.x;
  const bool inside = column < in.width;
  float sum = 0;
  for (int tap = 0; tap < mix.taps_of(row); ++tap) {
    const float* values = in.row<float>(row - tap);
    float value = inside ? values[column] : 0;
    if (mix.norm) {
      float squares = 0;
      for (int i = threadIdx.x; i < in.width; i += kMixThreads) squares = fmaf(values[i], values[i], squares);
      value *= rsqrtf(reduce_block(squares, Sum{}) / in.width + mix.epsilon) * (inside ? mix.norm[column] : 0);
    }
    if (inside) sum = fmaf(mix.weight(row, tap, column, in.width), value, sum);
  }
  if (!inside) return;
  if (write == Write::Add) {
    out.row<float>(row)[column] += sum;
  } else {
    out.row<half>(row)[column] = __float2half(saturate_half(sum));
  }
}

// Grid: rows. Each round takes the best logit out of the segment with the highest peak.
__global__ void __launch_bounds__(kListThreads) shortlist_kernel(ShortlistTask task) {
  extern __shared__ float peaks[];
  float* logits = task.logits.row<float>(blockIdx.x);
  const int segments = ceil_div(task.logits.width, kSegment);
  const auto logit_of = [&](int token) {
    return token < task.logits.width ? fmaxf(logits[token], -INFINITY) : -INFINITY;
  };
  for (int segment = warp_index(); segment < segments; segment += kListWarps) {
    float peak = -INFINITY;
#pragma unroll
    for (int i = 0; i < kSegment; i += kWarp) peak = fmaxf(peak, logit_of(segment * kSegment + i + lane_index()));
    peak = reduce_lanes(peak, Largest{});
    if (lane_index() == 0) peaks[segment] = peak;
  }

  for (int rank = 0; rank < task.count; ++rank) {
    __syncthreads();
    float highest = -INFINITY;
    int own = 0;
    for (int segment = threadIdx.x; segment < segments; segment += kListThreads) {
      if (peaks[segment] > highest) highest = peaks[segment], own = segment;
    }
    const int segment = winner_of(highest, own), token = segment * kSegment + threadIdx.x;
    const float logit = threadIdx.x < kSegment ? logit_of(token) : -INFINITY;
    const bool wins = winner_of(logit, token) == token;
    const float rest = reduce_block(wins ? -INFINITY : logit, Largest{});
    if (wins) {
      task.best[blockIdx.x * task.count + rank] = {token, logit};
      logits[token] = -INFINITY;
      peaks[segment] = rest;
    }
  }
}

}  // namespace

void mix_rows(const RowMix& mix, Rows in, Rows out, Write write, Stream stream) {
  launch(mix_kernel, dim3(in.count, ceil_div(in.width, kMixThreads)), kMixThreads, 0, stream, mix, in, out, write);
}

void shortlist(const ShortlistTask& task, Stream stream) {
  const size_t bytes = sizeof(float) * ceil_div(task.logits.width, kSegment);
  launch(shortlist_kernel, task.logits.count, kListThreads, bytes, stream, task);
}

}  // namespace pflash::gpu
