// Matrix products for decode, straight from the quantised weights. Few lanes of a warp differ in their columns, so they
// mostly share their loads of the activations.
#include "gpu/kernels.h"
#include "gpu/lanes.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kLaneRows = 2, kFewBlocks = 128;

// A block owns kRows outputs. Its warps and lanes stride over the columns in a fixed way, so a token's sums are the
// same whatever else is in the batch. Grid: row sets x token sets.
struct Block {
  static constexpr int kAlong = 8;  // lanes of a warp that share a row
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp;
  static constexpr int kDown = kWarp / kAlong, kRows = kDown * kLaneRows, kSweep = kAlong * kWarps;

  static dim3 grid(Rows out, int tokens) { return dim3(ceil_div(out.width, kRows), ceil_div(out.count, tokens)); }

  __device__ static int down() { return lane_index() / kAlong; }
  __device__ static int place_in_sweep() { return warp_index() * kAlong + lane_index() % kAlong; }
  // The last set repeats its last row, and drops it on the way out.
  __device__ static int row(int which, Rows out) {
    return min(static_cast<int>(blockIdx.x) * kRows + which * kDown + down(), out.width - 1);
  }

  template <int Tokens>
  __device__ static void finish(const float (&sums)[Tokens][kLaneRows], float scale, Rows out, Write write) {
    __shared__ float partials[kWarps][Tokens][kRows];
#pragma unroll
    for (int i = 0; i < Tokens * kLaneRows; ++i) {
      const float sum = reduce_lanes<kAlong>(sums[i / kLaneRows][i % kLaneRows], Sum{});
      if (lane_index() % kAlong == 0) partials[warp_index()][i / kLaneRows][i % kLaneRows * kDown + down()] = sum;
    }
    __syncthreads();
    for (int index = threadIdx.x; index < Tokens * kRows; index += kThreads) {
      const int token = blockIdx.y * Tokens + index / kRows, row = blockIdx.x * kRows + index % kRows;
      if (row >= out.width || token >= out.count) continue;
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp][index / kRows][index % kRows];
      sum *= scale;
      if (out.type == TensorType::F16) {
        out.row<half>(token)[row] = __float2half(sum);
      } else {
        float& target = out.row<float>(token)[row];
        target = write == Write::Add ? target + sum : sum;
      }
    }
  }
};

struct GemvTask {
  DeviceTensor weights;
  Rows halves;
  QuantRows quantised;
  Rows out;
  Write write;
};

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
__device__ inline void add_integer_dots(const GemvTask& task, const int (&rows)[kLaneRows], const int (&tokens)[Tokens],
                                        float (&sums)[Tokens][kLaneRows]) {
  const int groups = task.weights.columns / kGroup;
  // Few tokens leave the registers to unroll; with more, it is better to ask for the next weights before multiplying.
  constexpr bool kAhead = Tokens > 4;
  constexpr int kUnroll = kAhead || Format::kCodebook ? 1 : 2;
  FetchedGroup<Format> fetched[kLaneRows];
  const auto fetch = [&](int group) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) fetched[r].fetch(task.weights, rows[r], group);
  };
  if (kAhead && Block::place_in_sweep() < groups) fetch(Block::place_in_sweep());
#pragma unroll kUnroll
  for (int group = Block::place_in_sweep(); group < groups; group += Block::kSweep) {
    if (!kAhead) fetch(group);
    WeightGroup weights[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) weights[r] = unpack_group(fetched[r]);
    if (kAhead && group + Block::kSweep < groups) fetch(group + Block::kSweep);
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      const uint32_t index = tokens[t] * groups + group;
      const auto in = load_words<8>(reinterpret_cast<const uint8_t*>(task.quantised.codes) + size_t{index} * kGroup);
      const float2 scales = __ldg(task.quantised.groups + index);
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) sums[t][r] = add_group<Format>(sums[t][r], weights[r], in, scales);
    }
  }
}

template <class Format, int Tokens>
__device__ inline void add_float_dots(const GemvTask& task, const int (&rows)[kLaneRows], const int (&tokens)[Tokens],
                                      float (&sums)[Tokens][kLaneRows]) {
  const int columns = task.weights.columns;
#pragma unroll 2
  for (int column = Block::place_in_sweep() * 8; column < columns; column += Block::kSweep * 8) {
    float weights[kLaneRows][8], in[8];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r)
      load_eight<Format>(task.weights, size_t{1} * rows[r] * columns + column, weights[r]);
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      load_values(task.halves.row<half>(tokens[t]) + column, in);
#pragma unroll
      for (int i = 0; i < kLaneRows * 8; ++i) sums[t][i / 8] = fmaf(weights[i / 8][i % 8], in[i % 8], sums[t][i / 8]);
    }
  }
}

// A small matrix, such as a router, takes as long as its first loads do.
template <class Format>
__device__ inline void fetch_ahead(const DeviceTensor& weights, const int (&rows)[kLaneRows]) {
  let_next_start();
  for (int column = Block::place_in_sweep() * 8; column < weights.columns; column += Block::kSweep * 8) {
    for (const size_t row : rows) prefetch(weights.codes + (row * weights.columns + column) * Format::kBytes);
  }
}

// The last set repeats its last token.
template <class Format, int Tokens>
__global__ void __launch_bounds__(Block::kThreads) gemv_kernel(GemvTask task) {
  const int first_token = blockIdx.y * Tokens, rows[kLaneRows] = {Block::row(0, task.out), Block::row(1, task.out)};
  int tokens[Tokens];
#pragma unroll
  for (int t = 0; t < Tokens; ++t) tokens[t] = min(first_token + t, task.out.count - 1);

  if constexpr (!Format::kHasHeader) {
    if (gridDim.x <= kFewBlocks) fetch_ahead<Format>(task.weights, rows);
  }
  await_inputs();
  float sums[Tokens][kLaneRows] = {};
  if constexpr (Format::kQuantised) {
    add_integer_dots<Format>(task, rows, tokens, sums);
  } else {
    add_float_dots<Format>(task, rows, tokens, sums);
  }
  Block::finish(sums, task.weights.scale, task.out, task.write);
}

}  // namespace

void gemv(const DeviceTensor& weights, Rows halves, QuantRows quantised, Rows out, Write write, Stream stream) {
  with_format(weights.type, [&](auto format) {
    using Format = decltype(format);
    const auto launch_with = [&](auto kernel, int tokens) {
      launch<Start::Early>(kernel, Block::grid(out, tokens), Block::kThreads, 0, stream,
                           GemvTask{weights, halves, quantised, out, write});
    };
    // A count that is known when compiling lets the loads of all tokens be issued together.
    if (out.count == 1) return launch_with(gemv_kernel<Format, 1>, 1);
    if (out.count <= 4) return launch_with(gemv_kernel<Format, 4>, 4);
    if (out.count == 5) return launch_with(gemv_kernel<Format, 5>, 5);
    return launch_with(gemv_kernel<Format, 8>, 8);
  });
}

}  // namespace pflash::gpu
