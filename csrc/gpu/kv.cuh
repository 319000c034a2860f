// Keys and values in their pages. A quantised token is all its codes, in order, and then one F16 scale per group.
#pragma once

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

__device__ inline int kv_code_bytes(TensorType type, int size) { return type == TensorType::Q8_0 ? size : size / 2; }

// A warp stores one head.
__device__ inline void store_token(TensorType type, const float* head, int size, uint8_t* out) {
  if (type == TensorType::F16) {
    for (int i = 2 * lane_index(); i < size; i += 2 * kWarp) {
      store_values(reinterpret_cast<half*>(out) + i, {saturate_half(head[i]), saturate_half(head[i + 1])});
    }
    return;
  }
  for (int i = lane_index(); i < size; i += kWarp) {
    const float value = head[i];
    if (type == TensorType::BF16) {
      const uint32_t bits = __float_as_uint(value);
      reinterpret_cast<uint16_t*>(out)[i] = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      continue;
    }
    const KvRounding rounding(type, -reduce_lanes(-value, Largest{}), reduce_lanes(value, Largest{}));
    const int code = rounding.code(value), nibbles = (code + 8) | (from_lane_xor(code, 1) + 8) << 4;
    if (type == TensorType::Q8_0) out[i] = static_cast<uint8_t>(code);
    if (type == TensorType::Q4_0 && i % 2 == 0) out[i / 2] = static_cast<uint8_t>(nibbles);
    if (lane_index() == 0) {
      reinterpret_cast<half*>(out + kv_code_bytes(type, size))[i / kGroup] =
          __float2half(saturate_half(rounding.scale));
    }
  }
}

// Eight values of a token as halves, from `column` on. The type is not F16.
template <TensorType Type>
__device__ inline uint4 widen_piece(const uint8_t* token, int size, int column) {
  uint32_t pairs[4];
  if constexpr (Type == TensorType::BF16) {
    const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(token + 2 * column));
    const uint32_t words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack_pair(saturate_half(__uint_as_float(words[i] << 16)),
                           saturate_half(__uint_as_float(words[i] & 0xffff0000)));
    }
  } else {
    constexpr bool kBytes = Type == TensorType::Q8_0;
    const auto* words = reinterpret_cast<const uint32_t*>(token + (kBytes ? column : column / 2));
    const uint32_t first = __ldg(words);
    const uint32_t low = kBytes ? first ^ 0x80808080 : first & 0x0f0f0f0f;
    const uint32_t high = kBytes ? __ldg(words + 1) ^ 0x80808080 : first >> 4 & 0x0f0f0f0f;
    const half2 scale = __half2half2(__ushort_as_half(
        __ldg(reinterpret_cast<const uint16_t*>(token + kv_code_bytes(Type, size)) + column / kGroup)));
    const half2 zero = __float2half2_rn(kBytes ? 1024 + 128 : 1024 + 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A byte planted in the mantissa of 1024 is an exact conversion.
      const uint32_t planted =
          (pick_bytes(low, high, kBytes ? 0x0100 + 0x0202 * i : 0x0400 + 0x0101 * i) & 0x00ff00ff) | 0x64006400;
      const half2 pair = __hmul2(__hsub2(reinterpret_cast<const half2&>(planted), zero), scale);
      pairs[i] = reinterpret_cast<const uint32_t&>(pair);
    }
  }
  return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

template <class Visitor>
__device__ inline void with_narrow_type(TensorType type, Visitor visit) {
  if (type == TensorType::Q4_0) return visit(std::integral_constant<TensorType, TensorType::Q4_0>{});
  if (type == TensorType::Q8_0) return visit(std::integral_constant<TensorType, TensorType::Q8_0>{});
  return visit(std::integral_constant<TensorType, TensorType::BF16>{});
}

}  // namespace pflash::gpu
