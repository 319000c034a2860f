// Matrix products for decode, straight from the quantised weights. A block owns kBlockRows outputs, and its warps and
// lanes stride over the columns in a fixed way, so a token's sums are the same whatever else is in the batch. Few lanes
// of a warp differ in their columns, so they mostly share their loads of the activations.
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kAlong = 8;  // lanes of a warp that share a row
constexpr int kRows = 2;   // per lane
constexpr int kWarps = 4;
constexpr int kDown = kWarp / kAlong, kBlockRows = kDown * kRows, kSweep = kAlong * kWarps;

struct GemvTask {
  DeviceTensor weights;
  Rows halves;
  QuantRows quantised;
  Rows out;
  Write write;
};

__device__ inline int place_in_sweep() { return warp_index() * kAlong + lane_index() % kAlong; }

template <class Format>
__device__ inline float add_group(float sum, const WeightGroup& weights, const Words<8>& in, float2 scales) {
  int dots[2] = {}, first_codes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    int& dot = dots[Format::kSplitScale ? i / 4 : 0];
    dot = dot_bytes(weights.words[i], in.values[i], dot);
    if (i < 4) first_codes = dot_bytes(0x01010101, in.values[i], first_codes);
  }
  float dot = __fmul_rn(weights.first, dots[0]);
  if constexpr (Format::kSplitScale) dot = fmaf(weights.second, dots[1], dot);
  if constexpr (Format::kSplitOffset) dot = fmaf(weights.offset - weights.second_offset, first_codes, dot);
  sum = fmaf(dot, scales.x, sum);
  return Format::kShifted ? fmaf(weights.second_offset, scales.y, sum) : sum;
}

template <class Format, int Tokens>
__device__ inline void add_integer_dots(const GemvTask& task, const int (&rows)[kRows], const int (&tokens)[Tokens],
                                        float (&sums)[Tokens][kRows]) {
  const int groups = task.weights.columns / kGroup;
  // Few tokens leave the registers to unroll; with more, it is better to ask for the next weights before multiplying.
  constexpr bool kAhead = Tokens > 4;
  constexpr int kUnroll = kAhead || Format::kCodebook ? 1 : 2;
  FetchedGroup<Format> fetched[kRows];
  const auto fetch = [&](int group) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) fetched[r].fetch(task.weights, rows[r] * groups + group);
  };
  if (kAhead && place_in_sweep() < groups) fetch(place_in_sweep());
#pragma unroll kUnroll
  for (int group = place_in_sweep(); group < groups; group += kSweep) {
    if (!kAhead) fetch(group);
    WeightGroup weights[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) weights[r] = unpack_group(fetched[r]);
    if (kAhead && group + kSweep < groups) fetch(group + kSweep);
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      const uint32_t index = tokens[t] * groups + group;
      const auto in = load_words<8>(reinterpret_cast<const uint8_t*>(task.quantised.codes) + size_t{index} * kGroup);
      const float2 scales = __ldg(task.quantised.groups + index);
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[t][r] = add_group<Format>(sums[t][r], weights[r], in, scales);
    }
  }
}

template <class Format, int Tokens>
__device__ inline void add_float_dots(const GemvTask& task, const int (&rows)[kRows], const int (&tokens)[Tokens],
                                      float (&sums)[Tokens][kRows]) {
  const int columns = task.weights.columns;
#pragma unroll 2
  for (int column = place_in_sweep() * 8; column < columns; column += kSweep * 8) {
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
  __shared__ float partials[kWarps][Tokens][kBlockRows];
  const int first_row = blockIdx.x * kBlockRows, first_token = blockIdx.y * Tokens, down = lane_index() / kAlong;
  int rows[kRows], tokens[Tokens];
#pragma unroll
  for (int t = 0; t < Tokens; ++t) tokens[t] = min(first_token + t, task.out.count - 1);
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r] = min(first_row + r * kDown + down, task.weights.rows - 1);

  float sums[Tokens][kRows] = {};
  if constexpr (Format::kQuantised) {
    add_integer_dots<Format>(task, rows, tokens, sums);
  } else {
    add_float_dots<Format>(task, rows, tokens, sums);
  }

#pragma unroll
  for (int i = 0; i < Tokens * kRows; ++i) {
    const float sum = reduce_lanes<kAlong>(sums[i / kRows][i % kRows], Sum{});
    if (lane_index() % kAlong == 0) partials[warp_index()][i / kRows][i % kRows * kDown + down] = sum;
  }
  __syncthreads();
  for (int index = threadIdx.x; index < Tokens * kBlockRows; index += kWarps * kWarp) {
    const int token = first_token + index / kBlockRows, row = first_row + index % kBlockRows;
    if (row >= task.weights.rows || token >= task.out.count) continue;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp][index / kBlockRows][index % kBlockRows];
    if (task.out.type == TensorType::F16) {
      task.out.row<half>(token)[row] = __float2half(sum);
    } else {
      float& out = task.out.row<float>(token)[row];
      out = task.write == Write::Add ? out + sum : sum;
    }
  }
}

}  // namespace

void gemv(const DeviceTensor& weights, Rows halves, QuantRows quantised, Rows out, Write write, Stream stream) {
  with_format(weights.type, [&](auto format) {
    using Format = decltype(format);
    const auto launch_with = [&](auto kernel, int tokens) {
      const dim3 grid(ceil_div(weights.rows, kBlockRows), ceil_div(out.count, tokens));
      launch(kernel, grid, kWarps * kWarp, 0, stream, GemvTask{weights, halves, quantised, out, write});
    };
    // A count that is known when compiling lets the loads of all tokens be issued together.
    if (out.count == 1) return launch_with(gemv_kernel<Format, 1>, 1);
    if (out.count <= 4) return launch_with(gemv_kernel<Format, 4>, 4);
    if (out.count == 5) return launch_with(gemv_kernel<Format, 5>, 5);
    return launch_with(gemv_kernel<Format, 8>, 8);
  });
}

}  // namespace pflash::gpu
