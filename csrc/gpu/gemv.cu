// Matrix products for decode, straight from the quantised weights. Few lanes of a warp differ in their columns, so they
// mostly share their loads of the activations.
#include "gpu/gemv_block.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

using Block = GemvBlock<8>;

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
    for (int r = 0; r < kLaneRows; ++r) fetched[r].fetch(task.weights, rows[r] * groups + group);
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

// The last set repeats its last token.
template <class Format, int Tokens>
__global__ void __launch_bounds__(Block::kThreads) gemv_kernel(GemvTask task) {
  const int first_token = blockIdx.y * Tokens, rows[kLaneRows] = {Block::row(0, task.out), Block::row(1, task.out)};
  int tokens[Tokens];
#pragma unroll
  for (int t = 0; t < Tokens; ++t) tokens[t] = min(first_token + t, task.out.count - 1);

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
      launch(kernel, Block::grid(out, tokens), Block::kThreads, 0, stream,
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
