// Rounds both sides of a matrix product to E4M3, with one scale for each row. A block keeps its row in registers, a
// group's worth to a thread, so that it is read once.
#include <cuda_fp8.h>

#include "gpu/operand.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kPieces = kGroup / kPerThread, kMostThreads = kWidestFp8Row / kGroup;
using Share = float[kPieces][kPerThread];
using PieceCodes = Packed<__nv_fp8x2_storage_t, kPerThread / 2>;
using ShareCodes = Packed<PieceCodes, kPieces>;

int threads_for(int width) { return round_up(width / kGroup, kWarp); }

// NaN stays NaN.
__device__ inline __nv_fp8x2_storage_t encode_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

// Stores the row's scale.
__device__ inline ShareCodes round_row(const Share& share, ScaleRule rule, Fp8Rows out) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) largest = fmaxf(largest, fabsf(share[i / kPerThread][i % kPerThread]));
  const float scale = choose_scale(rule, reduce_block(largest, Largest{}), [&](float tried) {
    const float inverse = 1 / tried;
    float total = 0;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float value = share[i / kPerThread][i % kPerThread];
      const float error = unpack_e4m3(encode_pair(value * inverse, 0)) * tried - value;
      total = fmaf(error, error, total);
    }
    return reduce_block(total, Sum{});
  });
  if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;

  const float inverse = 1 / scale;
  ShareCodes codes;
#pragma unroll
  for (int i = 0; i < kGroup; i += 2) {
    const float* pair = &share[i / kPerThread][i % kPerThread];
    codes.values[i / kPerThread].values[i % kPerThread / 2] = encode_pair(pair[0] * inverse, pair[1] * inverse);
  }
  return codes;
}

// Grid: rows. Neighbouring threads take neighbouring pieces.
template <Operand::Step Step>
__global__ void __launch_bounds__(kMostThreads) round_operand_kernel(Operand in, Fp8Rows out) {
  const auto column_of = [](int piece) -> int { return (piece * blockDim.x + threadIdx.x) * kPerThread; };
  const float norm = norm_factor<Step>(in, blockIdx.x, out.width);
  Share share;
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {  // past the end, a repeated piece leaves the largest value alone
    load_stepped<Step>(in, blockIdx.x, min(column_of(piece), out.width - kPerThread), out.width, norm, share[piece]);
  }
  const ShareCodes codes = round_row(share, ScaleRule::Amax, out);
  uint8_t* row = out.codes + size_t{blockIdx.x} * out.width;
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    if (column_of(piece) < out.width) *reinterpret_cast<PieceCodes*>(row + column_of(piece)) = codes.values[piece];
  }
}

// Grid: rows. With no more registers than this, two rows of 17,408 share a multiprocessor.
template <class Format>
__global__ void
#if CUDART_VERSION >= 12040
__maxnreg__(56)
#else
__launch_bounds__(kMostThreads)
#endif
    round_weights_kernel(DeviceTensor weights, int first_row, ScaleRule rule, Fp8Rows out) {
  const uint32_t groups = out.width / kGroup;
  const bool inside = threadIdx.x < groups;
  Share share = {};
  if (inside) dequantize_group<Format>(weights, first_row + blockIdx.x, threadIdx.x, share);
  const ShareCodes codes = round_row(share, rule, out);
  if (inside) reinterpret_cast<ShareCodes*>(out.codes)[size_t{blockIdx.x} * groups + threadIdx.x] = codes;
}

// Grid: tokens x column slices.
__global__ void __launch_bounds__(kRowThreads)
    apply_scales_kernel(Rows sums, const float* weight_scales, const float* token_scales, Rows out, Write write) {
  const int token = blockIdx.x, column = blockIdx.y * kRowThreads + threadIdx.x;
  if (column >= out.width) return;
  const float value = sums.row<float>(token)[column] * weight_scales[column] * token_scales[token];
  if (out.type == TensorType::F16) {
    out.row<half>(token)[column] = __float2half(value);
  } else {
    float& target = out.row<float>(token)[column];
    target = write == Write::Add ? target + value : value;
  }
}

}  // namespace

void round_operand(const Operand& in, Fp8Rows out, Stream stream) {
  using Step = Operand::Step;
  const auto kernel = in.step == Step::RmsNorm  ? round_operand_kernel<Step::RmsNorm>
                      : in.step == Step::SwiGlu ? round_operand_kernel<Step::SwiGlu>
                                                : round_operand_kernel<Step::None>;
  launch(kernel, out.count, threads_for(out.width), 0, stream, in, out);
}

void round_weights(const DeviceTensor& weights, int first_row, ScaleRule rule, Fp8Rows out, Stream stream) {
  with_format(weights.type, [&](auto format) {
    launch(round_weights_kernel<decltype(format)>, out.count, threads_for(out.width), 0, stream, weights, first_row,
           rule, out);
  });
}

void apply_scales(Rows sums, const float* weight_scales, const float* token_scales, Rows out, Write write,
                  Stream stream) {
  launch(apply_scales_kernel, dim3(out.count, ceil_div(out.width, kRowThreads)), kRowThreads, 0, stream, sums,
         weight_scales, token_scales, out, write);
}

}  // namespace pflash::gpu
