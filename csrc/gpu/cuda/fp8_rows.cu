// Rounds both sides of a matrix product to E4M3, with one scale for each row. A row is read once to find its scale and
// again, from the cache, to round it.
#include <cuda_fp8.h>

#include "gpu/operand.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

using Eight = float[kPerThread];

// NaN stays NaN.
__device__ inline __nv_fp8x2_storage_t encode_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

// `sweep(visit)` calls `visit(column, values)` for this thread's share of the block's row.
template <class Sweep>
__device__ inline void round_row(Sweep sweep, ScaleRule rule, Fp8Rows out) {
  float largest = 0;
  sweep([&](int, const Eight& values) {
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
  });
  const float scale = choose_scale(rule, reduce_block(largest, Largest{}), [&](float tried) {
    const float inverse = 1 / tried;
    float total = 0;
    sweep([&](int, const Eight& values) {
#pragma unroll
      for (const float value : values) {
        const float error = unpack_e4m3(encode_pair(value * inverse, 0)) * tried - value;
        total = fmaf(error, error, total);
      }
    });
    return reduce_block(total, Sum{});
  });

  const float inverse = 1 / scale;
  sweep([&](int column, const Eight& values) {
    using Codes = Packed<__nv_fp8x2_storage_t, kPerThread / 2>;
    Codes codes;
#pragma unroll
    for (int i = 0; i < kPerThread / 2; ++i) {
      codes.values[i] = encode_pair(values[2 * i] * inverse, values[2 * i + 1] * inverse);
    }
    *reinterpret_cast<Codes*>(out.codes + size_t{blockIdx.x} * out.width + column) = codes;
  });
  if (threadIdx.x == 0) out.scales[blockIdx.x] = scale;
}

// Grid: rows.
template <Operand::Step Step>
__global__ void __launch_bounds__(kRowThreads) round_operand_kernel(Operand in, Fp8Rows out) {
  const float norm = norm_factor<Step>(in, blockIdx.x, out.width);
  const auto sweep = [&](auto visit) {
    for (int column = threadIdx.x * kPerThread; column < out.width; column += kRowSweep) {
      Eight values;
      load_stepped<Step>(in, blockIdx.x, column, out.width, norm, values);
      visit(column, values);
    }
  };
  round_row(sweep, ScaleRule::Amax, out);
}

// Grid: rows. A thread takes whole groups.
template <class Format>
__global__ void __launch_bounds__(kRowThreads)
    round_weights_kernel(DeviceTensor weights, int first_row, ScaleRule rule, Fp8Rows out) {
  const uint32_t groups = out.width / kGroup, first_group = (first_row + blockIdx.x) * groups;
  const auto sweep = [&](auto visit) {
    for (uint32_t group = threadIdx.x; group < groups; group += blockDim.x) {
      Eight values[4];
      dequantize_group<Format>(weights, first_group + group, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(group * kGroup + i * kPerThread, values[i]);
    }
  };
  round_row(sweep, rule, out);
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
  launch(kernel, out.count, kRowThreads, 0, stream, in, out);
}

void round_weights(const DeviceTensor& weights, int first_row, ScaleRule rule, Fp8Rows out, Stream stream) {
  const int threads = std::min(kRowThreads, round_up(out.width / kGroup, kWarp));
  with_format(weights.type, [&](auto format) {
    launch(round_weights_kernel<decltype(format)>, out.count, threads, 0, stream, weights, first_row, rule, out);
  });
}

void apply_scales(Rows sums, const float* weight_scales, const float* token_scales, Rows out, Write write,
                  Stream stream) {
  launch(apply_scales_kernel, dim3(out.count, ceil_div(out.width, kRowThreads)), kRowThreads, 0, stream, sums,
         weight_scales, token_scales, out, write);
}

}  // namespace pflash::gpu
