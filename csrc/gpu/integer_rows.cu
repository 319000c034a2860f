// Turns and rounds both sides of the integer product, as core/integers.h says. Neighbouring lanes share a block.
#include "gpu/operand.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kGroupsAcross = kProductStep / kGroup;  // with a band's rows, these are consecutive in memory

template <int Count>
__device__ inline void turn(float (&values)[Count]) {
#pragma unroll
  for (int reach = 1; reach < Count; reach *= 2) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i & reach) continue;
      const float low = values[i], high = values[i + reach];
      values[i] = low + high, values[i + reach] = low - high;
    }
  }
#pragma unroll
  for (int reach = 1; reach < kIntegerBlock / Count; reach *= 2) {
    const float sign = threadIdx.x & reach ? -1 : 1;
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = fmaf(sign, values[i], from_lane_xor(values[i], reach));
  }
}

// Every lane of the warp must call this; lanes past the rows pass `inside` = false.
template <int Count>
__device__ inline void round_piece(float (&values)[Count], IntegerRows out, int row, int column, bool inside) {
  turn(values);
  float peak = fabsf(values[0]);  // a NaN is in all of them by now, and so stays
#pragma unroll
  for (int i = 1; i < Count; ++i) peak = fmaxf(peak, fabsf(values[i]));
  const BlockScale scale(reduce_lanes<kIntegerBlock / Count>(peak, Largest{}));
  const auto pair_at = [&](int i) {
    return pick_bytes(__float_as_uint(fmaf(values[i], scale.to_codes, kPlanted)),
                      __float_as_uint(fmaf(values[i + 1], scale.to_codes, kPlanted)), 0x40);
  };
  Words<Count / 4> codes;
#pragma unroll
  for (int i = 0; i < Count; i += 4) codes.values[i / 4] = pick_bytes(pair_at(i), pair_at(i + 2), 0x5410);
  if (!inside) return;
  IntegerStripe& stripe = out.stripe(row, column);
  *reinterpret_cast<Words<Count / 4>*>(stripe.codes_of(row) + column % kIntegerBlock) = codes;
  if (column % kIntegerBlock == 0) stripe.scales[row % IntegerStripe::kRows] = scale.of_codes;
}

// Grid: rows.
template <Operand::Step Step>
__global__ void __launch_bounds__(kRowThreads) recode_operand_kernel(Operand in, IntegerRows out) {
  const float norm = norm_factor<Step>(in, blockIdx.x, out.width);
  for (int start = 0; start < out.width; start += kRowSweep) {
    const int column = start + threadIdx.x * kPerThread;
    float values[kPerThread] = {};
    if (column < out.width) load_stepped<Step>(in, blockIdx.x, column, out.width, norm, values);
    round_piece(values, out, blockIdx.x, column, column < out.width);
  }
}

// Grid: columns x rows, with a group for each thread.
template <class Format>
__global__ void __launch_bounds__(kBandRows* kGroupsAcross)
    recode_weights_kernel(DeviceTensor weights, int first_row, int rows, IntegerRows out, int first_out) {
  const int row = blockIdx.y * kBandRows + threadIdx.x / kGroupsAcross;
  const int group = blockIdx.x * kGroupsAcross + threadIdx.x % kGroupsAcross;
  const bool inside = row < rows && group * kGroup < out.width;
  float pieces[4][8], values[kGroup];
  dequantize_group<Format>(weights, inside ? first_row + row : 0, inside ? group : 0, pieces);
#pragma unroll
  for (int i = 0; i < kGroup; ++i) values[i] = pieces[i / 8][i % 8];
  round_piece(values, out, first_out + row, group * kGroup, inside);
}

}  // namespace

void recode_operand(const Operand& in, IntegerRows out, Stream stream) {
  using Step = Operand::Step;
  const auto kernel = in.step == Step::RmsNorm  ? recode_operand_kernel<Step::RmsNorm>
                      : in.step == Step::SwiGlu ? recode_operand_kernel<Step::SwiGlu>
                                                : recode_operand_kernel<Step::None>;
  launch(kernel, in.rows.count, kRowThreads, 0, stream, in, out);
}

void recode_weights(const DeviceTensor& weights, int first_row, int rows, IntegerRows out, int first_out,
                    Stream stream) {
  with_format(weights.type, [&](auto format) {
    launch(recode_weights_kernel<decltype(format)>, dim3(ceil_div(out.width, kProductStep), ceil_div(rows, kBandRows)),
           kBandRows * kGroupsAcross, 0, stream, weights, first_row, rows, out, first_out);
  });
}

}  // namespace pflash::gpu
