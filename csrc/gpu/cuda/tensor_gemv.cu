// Decode's matrix product on the integer tensor cores, where eight tokens cost little more than one.
//
// Each group has its own scale, so groups must not be summed as integers. A lane therefore holds whole groups, as in
// gemv.cu, and the activations form a block-diagonal matrix: column 2g + t is token t in the place of a quad's lane g,
// and zero elsewhere. Each lane then gets back the dots of its own two groups with two tokens.
#include <array>

#include "gpu/gemv_block.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kQuad = 4, kMostTokens = kMostSetRows;
constexpr int kAhead = 2;  // sweeps of weights in flight
using Block = GemvBlock<kQuad>;

// Sums start from the bits of this float, whose last place is 1, so they need no conversion.
constexpr float kOrigin = 0x1.8p23f;

template <class Format>
constexpr bool is_taken() {
  if constexpr (Format::kQuantised) return FetchedGroup<Format>::kNibbles && !Format::kSplitScale;
  return false;
}

// `dots` is [row][token].
__device__ inline void add_dots(const WeightGroup (&weights)[kLaneRows], const Words<8>& in, int (&dots)[4]) {
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])
        : "r"(weights[0].words[i]), "r"(weights[1].words[i]), "r"(weights[0].words[i + 1]),
          "r"(weights[1].words[i + 1]), "r"(in.values[i]), "r"(in.values[i + 1]));
  }
}

template <class Format>
__device__ inline float add_scaled(float sum, int dot, const WeightGroup& weights, float2 scales) {
  sum = fmaf(fmaf(__int_as_float(dot), weights.first, -kOrigin * weights.first), scales.x, sum);
  return Format::kShifted ? fmaf(weights.offset, scales.y, sum) : sum;
}

template <class Format, int Tokens>
__global__ void __launch_bounds__(Block::kThreads, 1)
    tensor_gemv_kernel(DeviceTensor tensor, QuantRows quantised, Rows out, Write write) {
  static_assert(!Format::kSplitScale && !Format::kSplitOffset);
  const int groups = tensor.columns / kGroup;
  int sweeps = ceil_div<int>(groups - warp_index() * kQuad, Block::kSweep);
  FetchedGroup<Format> next[kLaneRows], fetched[kAhead][kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) next[r].locate(tensor, Block::row(r, out) * groups + Block::place_in_sweep());
  const auto fetch = [&](int slot) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      fetched[slot][r] = next[r];
      fetched[slot][r].fetch();
      next[r].template skip<Block::kSweep>();
    }
  };
#pragma unroll
  for (int slot = 0; slot < kAhead; ++slot) {
    if (slot < sweeps) fetch(slot);
  }
  await_inputs();

  const bool is_on_diagonal = Block::down() / 2 == lane_index() % kQuad;
  const uint32_t first = (blockIdx.y * groups + Block::place_in_sweep()) * Tokens;
  const auto* codes = reinterpret_cast<const Words<8>*>(quantised.codes) + first + Block::down() % 2;
  const float2* scales = quantised.groups + first;
  Words<8> pairs[Tokens / 2] = {};
  float sums[Tokens][kLaneRows] = {};
#pragma unroll 1
  while (sweeps > 0) {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      if (slot > 0 && sweeps == 0) break;
      float2 token_scales[Tokens];
#pragma unroll
      for (int t = 0; t < Tokens; ++t) {
        if (t % 2 == 0 && is_on_diagonal) pairs[t / 2] = codes[t];
        token_scales[t] = scales[t];
      }
      codes += Block::kSweep * Tokens, scales += Block::kSweep * Tokens;
      const WeightGroup weights[kLaneRows] = {unpack_group(fetched[slot][0]), unpack_group(fetched[slot][1])};
      if (sweeps-- > kAhead) fetch(slot);
#pragma unroll
      for (int t = 0; t < Tokens; t += 2) {
        const int origin = __float_as_int(kOrigin);
        int dots[4] = {origin, origin, origin, origin};
        add_dots(weights, pairs[t / 2], dots);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums[t + i % 2][i / 2];
          sum = add_scaled<Format>(sum, dots[i], weights[i / 2], token_scales[t + i % 2]);
        }
      }
    }
  }
  Block::finish(sums, tensor.scale, out, write);
}

}  // namespace

bool suits_tensor_gemv(const DeviceTensor& weights) {
  return weights.columns % (kQuad * kGroup) == 0 &&
         with_format(weights.type, [](auto format) { return is_taken<decltype(format)>(); });
}

int tensor_gemv_set_rows(int rows) { return round_up(ceil_div(rows, ceil_div(rows, kMostTokens)), 2); }

void tensor_gemv(const DeviceTensor& weights, QuantRows quantised, Rows out, Write write, Stream stream) {
  with_format(weights.type, [&](auto format) {
    using Format = decltype(format);
    if constexpr (is_taken<Format>()) {
      const std::array kernels{tensor_gemv_kernel<Format, 2>, tensor_gemv_kernel<Format, 4>,
                               tensor_gemv_kernel<Format, 6>, tensor_gemv_kernel<Format, kMostTokens>};
      launch<Start::Early>(kernels.at(quantised.set_rows / 2 - 1), Block::grid(out, quantised.set_rows),
                           Block::kThreads, 0, stream, weights, quantised, out, write);
    }
  });
}

}  // namespace pflash::gpu
