// Matrix products for decode, straight from the quantised weights. A warp owns kRows outputs and its lanes stride over
// the columns, so a token's sums are the same whatever else is in the batch.
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kWarps = 4, kRows = 2;
constexpr int kBatch = 4;  // tokens that share one pass over the weights
constexpr int kAhead = 3;  // sweeps of a warp that are on their way into the L2 cache

struct GemvTask {
  DeviceTensor weights;
  Rows halves;
  QuantRows quantised;
  Rows out;
  Write write;
};

// Asks for the kWarp groups from `group` on.
template <class Format>
__device__ void prefetch_sweep(const DeviceTensor& weights, uint32_t row_start, int group, int groups) {
  const int mine = group + lane_index();
  if (mine >= groups) return;
  const size_t index = row_start + mine;
  prefetch(weights.codes + index * (Format::kCodeBytes / Format::kGroups));
  prefetch(weights.headers + index / Format::kGroups * sizeof(typename Format::Header));
}

template <class Format, int Tokens>
__device__ void add_integer_dots(const GemvTask& task, const int (&rows)[kRows], const int (&tokens)[Tokens],
                                 float (&sums)[Tokens][kRows]) {
  const int groups = task.weights.columns / kGroup;
#pragma unroll
  for (int sweep = 1; sweep < kAhead; ++sweep) {
#pragma unroll
    for (const int row : rows) prefetch_sweep<Format>(task.weights, row * groups, sweep * kWarp, groups);
  }
  for (int group = lane_index(); group < groups; group += kWarp) {
    WeightGroup weights[kRows];
#pragma unroll
    for (const int row : rows) {
      prefetch_sweep<Format>(task.weights, row * groups, group - lane_index() + kAhead * kWarp, groups);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) weights[r] = load_group<Format>(task.weights, rows[r] * groups + group);
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      const size_t index = size_t{1} * tokens[t] * groups + group;
      const auto in = load_words<8>(reinterpret_cast<const uint8_t*>(task.quantised.codes) + index * kGroup);
      const float2 scales = __ldg(task.quantised.groups + index);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        int dots[2] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) dots[i / 4] = dot_bytes(weights[r].words[i], in.values[i], dots[i / 4]);
        const float dot = Format::kSplitScale ? fmaf(weights[r].first, dots[0], __fmul_rn(weights[r].second, dots[1]))
                                              : __fmul_rn(weights[r].first, dots[0] + dots[1]);
        sums[t][r] = fmaf(dot, scales.x, sums[t][r]);
        if (Format::kShifted) sums[t][r] = fmaf(weights[r].offset, scales.y, sums[t][r]);
      }
    }
  }
}

template <class Format, int Tokens>
__device__ void add_float_dots(const GemvTask& task, const int (&rows)[kRows], const int (&tokens)[Tokens],
                               float (&sums)[Tokens][kRows]) {
  const int columns = task.weights.columns;
#pragma unroll 2
  for (int column = lane_index() * 8; column < columns; column += kWarp * 8) {
    float weights[kRows][8], in[8];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      load_eight<Format>(task.weights, size_t{1} * rows[r] * columns + column, weights[r]);
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      load_values(task.halves.row<half>(tokens[t]) + column, in);
#pragma unroll
      for (int i = 0; i < kRows * 8; ++i) sums[t][i / 8] = fmaf(weights[i / 8][i % 8], in[i % 8], sums[t][i / 8]);
    }
  }
}

// Grid: row sets x token sets. Sets at an edge repeat their last member, and drop it on the way out.
template <class Format, int Tokens>
__global__ void __launch_bounds__(kWarps* kWarp) gemv_kernel(GemvTask task) {
  const int first_row = (blockIdx.x * kWarps + warp_index()) * kRows, first_token = blockIdx.y * Tokens;
  int rows[kRows], tokens[Tokens];
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r] = min(first_row + r, task.weights.rows - 1);
#pragma unroll
  for (int t = 0; t < Tokens; ++t) tokens[t] = min(first_token + t, task.out.count - 1);

  float sums[Tokens][kRows] = {};
  if constexpr (Format::kQuantised) {
    add_integer_dots<Format>(task, rows, tokens, sums);
  } else {
    add_float_dots<Format>(task, rows, tokens, sums);
  }

  float mine = 0;  // lane i writes sum i
#pragma unroll
  for (int i = 0; i < Tokens * kRows; ++i) {
    const float sum = reduce_lanes(sums[i / kRows][i % kRows], Sum{});
    if (lane_index() == i) mine = sum;
  }
  const int token = first_token + lane_index() / kRows, row = first_row + lane_index() % kRows;
  if (lane_index() >= Tokens * kRows || token >= task.out.count || row >= task.weights.rows) return;
  if (task.out.type == TensorType::F16) {
    task.out.row<half>(token)[row] = __float2half(mine);
  } else {
    float& out = task.out.row<float>(token)[row];
    out = task.write == Write::Add ? out + mine : mine;
  }
}

}  // namespace

void gemv(const DeviceTensor& weights, Rows halves, QuantRows quantised, Rows out, Write write, Stream stream) {
  with_format(weights.type, [&](auto format) {
    using Format = decltype(format);
    const dim3 grid(ceil_div(weights.rows, kWarps * kRows), ceil_div(out.count, kBatch));
    launch(out.count == 1 ? gemv_kernel<Format, 1> : gemv_kernel<Format, kBatch>, grid, kWarps * kWarp, 0, stream,
           GemvTask{weights, halves, quantised, out, write});
  });
}

}  // namespace pflash::gpu
