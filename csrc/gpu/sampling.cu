// Draws tokens where the logits lie. One block draws from a row, and reads only the segments that can matter.
#include <cfloat>

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kWarp, kPerLane = kSegment / kWarp;
constexpr int kMaskThreads = 256;

__global__ void change_kernel(DrawTask task) {
  const Draw draw = task.draws[blockIdx.x];
  for (int i = threadIdx.x; i < draw.change_count; i += blockDim.x) {
    float& logit = draw.logits[draw.changes[i].token];
    logit = draw.changes[i].applied_to(logit);
  }
}

// Grid: sets of segments x draws. A NaN gives its segment an infinite peak.
__global__ void __launch_bounds__(kMaskThreads) mask_kernel(DrawTask task) {
  const Draw draw = task.draws[blockIdx.y];
  const int segment = blockIdx.x * (kMaskThreads / kWarp) + warp_index(), first = segment * kSegment + lane_index();
  float logits[kPerLane], peak = -INFINITY;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int token = first + i * kWarp;
    logits[i] = token < task.vocabulary && draw.allows(token) ? draw.logits[token] : -INFINITY;
    peak = fmaxf(peak, isnan(logits[i]) ? INFINITY : logits[i]);
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (draw.allowed && first + i * kWarp < task.vocabulary) draw.logits[first + i * kWarp] = logits[i];
  }
  peak = reduce_lanes(peak, Largest{});
  if (lane_index() == 0 && segment < task.segments()) task.peaks[blockIdx.y * task.segments() + segment] = peak;
}

// Floats in their order, as unsigned numbers.
__device__ uint32_t rank_of(float value) { return __float_as_uint(value) ^ (signbit(value) ? ~0u : 1u << 31); }
__device__ float value_of(uint32_t rank) { return __uint_as_float(rank ^ (rank >> 31 ? 1u << 31 : ~0u)); }

// Counts are exact in any order, so this takes a quicker one than `reduce_block`.
__device__ int count_in_block(int count) {
  static_assert(kWarps == kWarp);
  __shared__ int counts[kWarps];
  count = reduce_lanes(count, Sum{});
  __syncthreads();  // an earlier call may still be reading
  if (lane_index() == 0) counts[warp_index()] = count;
  __syncthreads();
  return reduce_lanes(counts[lane_index()], Sum{});
}

// The largest bar from `low` to `high` that at least k values reach, or any that exactly k do. `low` must be one.
template <class Count>
__device__ float bar_for(int k, float low, float high, Count reaching) {
  uint32_t from = rank_of(low), to = rank_of(high);
  while (from < to) {
    const uint32_t middle = to - (to - from) / 2;
    const int count = count_in_block(reaching(value_of(middle)));
    if (count >= k) from = middle;
    if (count <= k) to = count == k ? middle : middle - 1;
  }
  return value_of(from);
}

struct Logits {
  const float *values, *peaks;
  int vocabulary, segments;

  // Calls visit(token, logit) for this thread's share of those that reach `least`, in ascending order of tokens.
  template <class Visit>
  __device__ void from(float least, Visit visit) const {
    for (int start = warp_index(); start < segments; start += kThreads) {
      const int own = start + lane_index() * kWarps;
      uint32_t wanted = reduce_lanes(own < segments && peaks[own] >= least ? 1u << lane_index() : 0u, Sum{});
      for (; wanted; wanted &= wanted - 1) {
        const int first = (start + (__ffs(wanted) - 1) * kWarps) * kSegment + lane_index();
        float logits[kPerLane];
#pragma unroll
        for (int i = 0; i < kPerLane; ++i)
          logits[i] = first + i * kWarp < vocabulary ? values[first + i * kWarp] : -INFINITY;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          if (logits[i] >= least) visit(first + i * kWarp, logits[i]);
        }
      }
    }
  }

  // The peaks alone give a bar that few more than k logits reach.
  __device__ float top_k_bar(int k, float best) const {
    const float rough = bar_for(k, -FLT_MAX, best, [&](float bar) {
      int count = 0;
      for (int i = threadIdx.x; i < segments; i += kThreads) count += peaks[i] >= bar;
      return count;
    });
    return bar_for(k, rough, best, [&](float bar) {
      int count = 0;
      from(bar, [&](int, float) { ++count; });
      return count;
    });
  }
};

__device__ int draw_token(const DrawRule& rule, const Logits& logits) {
  float best = -INFINITY;
  for (int i = threadIdx.x; i < logits.segments; i += kThreads) best = fmaxf(best, logits.peaks[i]);
  best = reduce_block(best, Largest{});
  if (isinf(best)) return kNoToken;
  if (rule.is_greedy()) {
    int first = logits.vocabulary;
    logits.from(best, [&](int token, float) { first = min(first, token); });
    return winner_of(0, first);
  }

  const uint64_t key = rule.noise_key();
  const auto race = [&](float least, float& total) {
    float fastest = -1;
    int winner = 0;
    logits.from(least, [&](int token, float logit) {
      const float weight = rule.weight(logit, best), noise = DrawRule::noise(key, token);
      total += weight;
      if (weight < rule.min_p || weight < fastest * noise) return;
      if (const float speed = DrawRule::speed(weight, noise); speed > fastest) fastest = speed, winner = token;
    });
    return winner_of(fastest, winner);
  };
  const bool has_top_k = rule.top_k > 0 && rule.top_k < logits.vocabulary;
  float total = 0;
  int winner = race(has_top_k ? logits.top_k_bar(rule.top_k, best) : -FLT_MAX, total);
  const float nucleus = rule.top_p * reduce_block(total, Sum{});
  while (rule.top_p < 1 && logits.values[winner] < best) {
    const float next = nextafterf(logits.values[winner], INFINITY);
    float above = 0;
    logits.from(next, [&](int, float logit) { above += rule.weight(logit, best); });
    if (reduce_block(above, Sum{}) < nucleus) break;
    winner = race(next, total);
  }
  return winner;
}

__global__ void __launch_bounds__(kThreads) draw_kernel(DrawTask task) {
  const Draw draw = task.draws[blockIdx.x];
  const int segments = task.segments();
  const int token = draw_token(draw.rule, {draw.logits, task.peaks + blockIdx.x * segments, task.vocabulary, segments});
  if (threadIdx.x == 0) task.tokens[blockIdx.x] = token;
}

__global__ void feed_kernel(const int* drawn, RowInfo* rows) { rows[blockIdx.x].token = max(drawn[blockIdx.x], 0); }

}  // namespace

void feed_tokens(const int* drawn, RowInfo* rows, int count, Stream stream) {
  launch(feed_kernel, count, 1, 0, stream, drawn, rows);
}

void draw_tokens(const DrawTask& task, Stream stream) {
  launch(change_kernel, task.count, kMaskThreads, 0, stream, task);
  launch(mask_kernel, dim3(ceil_div(task.segments(), kMaskThreads / kWarp), task.count), kMaskThreads, 0, stream, task);
  launch(draw_kernel, task.count, kThreads, 0, stream, task);
}

}  // namespace pflash::gpu
