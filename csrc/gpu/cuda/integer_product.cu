// A long prefill's product on the integer tensor cores, for cards that are slow at F16 products with F32 sums. Both
// operands have 8-bit codes and a scale for each group of 32, and each group's exact sum is scaled into an F32 total.
#include "gpu/tiles.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 256, kTokens = 128, kOutputs = 128, kWarpTokens = 64, kWarpOutputs = 32;
constexpr int kBand = 16;  // blocks walk this many token tiles before the next outputs, to stay in the L2 cache
// A row of a slot has two groups' codes and then their scales. That length also spreads the banks.
constexpr int kRowBytes = kIntegerStep + 16, kSlotBytes = (kTokens + kOutputs) * kRowBytes;
// An integer sum that starts from these bits is the float 1.5 x 2^23 plus that sum, so it needs no conversion.
constexpr int kPlantedBits = 0x4b400000;
constexpr float kPlanted = 12582912;

template <class Format>
__device__ constexpr bool has_plain_codes() {
  if constexpr (Format::kQuantised) return !Format::kSplitScale && !Format::kShifted;
  return false;
}

// One thread per group. Codes that share a scale and have no offset stay as they are, and others are rounded anew.
template <class Format>
__global__ void recode_kernel(DeviceTensor weights, int first_row, uint32_t groups, QuantRows out) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= groups) return;
  PendingGroup<Format> pending;
  const uint32_t per_row = weights.columns / kGroup;
  pending.fetch(weights, first_row + index / per_row, index % per_row);
  Words<8> codes = {};
  float scale = 0;
  if constexpr (has_plain_codes<Format>()) {
    const WeightGroup group = unpack_group(pending.fetched);
    for (int i = 0; i < 8; ++i) codes.values[i] = group.words[i];
    scale = group.first * weights.scale;
  } else {
    float values[4][8];
    pending.values(weights, values);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) scale = fmaxf(scale, fabsf(values[i / 8][i % 8]) * (1.0f / 127));
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      codes.values[i / 4] |= (__float_as_uint(fmaf(values[i / 8][i % 8], inverse, kPlanted)) & 0xff) << i % 4 * 8;
    }
  }
  scale = __uint_as_float(__float_as_uint(scale) & ~3u);  // so that its product with kPlanted is exact
  reinterpret_cast<Words<8>*>(out.codes)[index] = codes;
  out.groups[index] = {scale, -kPlanted * scale};
}

// A thread's share of the copying, kept in few registers: two pieces of each operand's codes, and one row's scales.
// Rows past an operand's end are zeros.
struct Copier {
  static constexpr int kSweep = kThreads / 4;
  static_assert(kTokens == 2 * kSweep && kOutputs == 2 * kSweep);
  uint32_t starts[2];  // in the codes of the tokens, and of the outputs
  int rows_left[2];
  const float2* scales;
  bool has_scales;

  __device__ Copier(const QuantRows (&sides)[2], const int (&firsts)[2], const int (&ends)[2], int width) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = firsts[side] + threadIdx.x / 4, scaled_row = firsts[side] + threadIdx.x % kTokens;
      starts[side] = uint32_t(row) * width + threadIdx.x % 4 * 16, rows_left[side] = ends[side] - row;
      if (side == 1 && threadIdx.x < kTokens) continue;
      scales = sides[side].groups + uint32_t(scaled_row) * (width / kGroup), has_scales = scaled_row < ends[side];
    }
  }

  // Each call takes the next step.
  __device__ void copy(const QuantRows (&sides)[2], int width, SharedAddress slot) {
    const SharedAddress own = slot + threadIdx.x / 4 * kRowBytes + threadIdx.x % 4 * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int side = i / 2, row = i % 2 * kSweep;
      copy_async(own + i * kSweep * kRowBytes, sides[side].codes + (starts[side] + row * width), row < rows_left[side]);
    }
    copy_async(slot + threadIdx.x * kRowBytes + kIntegerStep, scales, has_scales);
    starts[0] += kIntegerStep, starts[1] += kIntegerStep, scales += kIntegerStep / kGroup;
  }
};

__device__ inline Words<4> load_quarters(const uint8_t* lane_row) {
  Words<4> out;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out.values[0]), "=r"(out.values[1]), "=r"(out.values[2]), "=r"(out.values[3])
               : "r"(shared_address(lane_row)));
  return out;
}

__device__ inline void planted_products(const Words<4>& a, uint32_t b_low, uint32_t b_high, int (&out)[4]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
      : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
      : "r"(a.values[0]), "r"(a.values[1]), "r"(a.values[2]), "r"(a.values[3]), "r"(b_low), "r"(b_high),
        "r"(kPlantedBits));
}

// [token / 16][output / 8][token / 8 % 2, output % 2]
using Sums = float[kWarpTokens / 16][kWarpOutputs / 8][4];

__device__ inline void add_group(const uint8_t* tokens, const uint8_t* outputs, int group, Sums& sums) {
  const int lane = lane_index(), codes_at = group * kGroup, scales_at = kIntegerStep + group * sizeof(float2);
  Words<4> inputs[kWarpTokens / 16];
  float input_scales[kWarpTokens / 8];
#pragma unroll
  for (int i = 0; i < kWarpTokens / 8; ++i) {
    if (i % 2 == 0) inputs[i / 2] = load_quarters(tokens + (8 * i + lane % 16) * kRowBytes + codes_at + lane / 16 * 16);
    input_scales[i] = *reinterpret_cast<const float*>(tokens + (8 * i + lane / 4) * kRowBytes + scales_at);
  }
  Words<4> weights;
#pragma unroll
  for (int j = 0; j < kWarpOutputs / 8; ++j) {
    if (j % 2 == 0) {
      weights = load_quarters(outputs + (8 * j + lane % 8 + lane / 16 * 8) * kRowBytes + codes_at + lane / 8 % 2 * 16);
    }
    const uint8_t* own = outputs + (8 * j + lane % 4 * 2) * kRowBytes + scales_at;
    const float2 scales[2] = {*reinterpret_cast<const float2*>(own), *reinterpret_cast<const float2*>(own + kRowBytes)};
#pragma unroll
    for (int i = 0; i < kWarpTokens / 16; ++i) {
      int planted[4];
      planted_products(inputs[i], weights.values[j % 2 * 2], weights.values[j % 2 * 2 + 1], planted);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float scaled = fmaf(__int_as_float(planted[e]), scales[e % 2].x, scales[e % 2].y);
        sums[i][j][e] = fmaf(scaled, input_scales[2 * i + e / 2], sums[i][j][e]);
      }
    }
  }
}

template <class T>
__device__ inline void put_sums(Sums& sums, Rows out, int first_token, int first_output, Write write) {
  const bool is_aligned = (reinterpret_cast<uintptr_t>(out.data) / sizeof(T) | out.stride) % 2 == 0;
#pragma unroll
  for (int index = 0; index < kWarpTokens * kWarpOutputs / 64; ++index) {
    const int i = index / (kWarpOutputs / 8), j = index % (kWarpOutputs / 8);
    const int token = first_token + 8 * i + lane_index() / 4, output = first_output + 8 * j + lane_index() % 4 * 2;
    if (token >= out.count || output >= out.width) continue;
    T* to = out.row<T>(token) + output;
    const bool has_both = output + 1 < out.width;
    float pair[2] = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
    if (write == Write::Add) pair[0] += static_cast<float>(to[0]), pair[1] += static_cast<float>(to[has_both]);
    if (has_both && is_aligned) {
      store_values(to, pair);
    } else {
      to[has_both] = pair[1], to[0] = pair[0];
    }
  }
}

// Grid: token tiles of a band x output tiles x bands.
__global__ void __launch_bounds__(kThreads, 2)
    integer_kernel(QuantRows weights, QuantRows in, int width, Rows out, Write write) {
  extern __shared__ __align__(128) uint8_t slots[];
  const int first_token = (blockIdx.z * gridDim.x + blockIdx.x) * kTokens, first_output = blockIdx.y * kOutputs;
  if (first_token >= out.count) return;
  const QuantRows sides[] = {in, weights};
  Copier copier(sides, {first_token, first_output}, {out.count, out.width}, width);
  const int warp_token = warp_index() % 2 * kWarpTokens, warp_output = warp_index() / 2 * kWarpOutputs;
  Sums sums = {};
  copier.copy(sides, width, shared_address(slots));
#pragma unroll 1
  for (int left = width / kIntegerStep, at = 0; left > 0; --left, at = kSlotBytes - at) {
    finish_copies();
    __syncthreads();
    if (left > 1) copier.copy(sides, width, shared_address(slots) + kSlotBytes - at);  // all have just left that slot
#pragma unroll
    for (int group = 0; group < kIntegerStep / kGroup; ++group) {
      add_group(slots + at + warp_token * kRowBytes, slots + at + (kTokens + warp_output) * kRowBytes, group, sums);
    }
  }
  const int token = first_token + warp_token, output = first_output + warp_output;
  out.type == TensorType::F16 ? put_sums<half>(sums, out, token, output, Write::Replace)
                              : put_sums<float>(sums, out, token, output, write);
}

}  // namespace

void recode(const DeviceTensor& weights, int first_row, int rows, QuantRows out, Stream stream) {
  const uint32_t groups = rows * (weights.columns / kGroup);
  with_format(weights.type, [&](auto format) {
    launch(recode_kernel<decltype(format)>, ceil_div<uint32_t>(groups, kThreads), kThreads, 0, stream, weights,
           first_row, groups, out);
  });
}

void integer_product(QuantRows weights, QuantRows in, int width, Rows out, Write write, Stream stream) {
  const int tiles = ceil_div(out.count, kTokens), band = tiles < kBand ? tiles : kBand;
  launch(integer_kernel, dim3(band, ceil_div(out.width, kOutputs), ceil_div(tiles, band)), kThreads, 2 * kSlotBytes,
         stream, weights, in, width, out, write);
}

}  // namespace pflash::gpu
