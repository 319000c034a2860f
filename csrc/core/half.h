// Portable conversions of 16-bit and 8-bit floats.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace pflash {

template <class To, class From>
inline To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof(To));
  return result;
}

inline float bf16_to_float(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

inline float half_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16, magnitude = bits & 0x7fffu;
  if (magnitude >= 0x7c00u) return bit_cast<float>(sign | 0x7f800000u | magnitude << 13);
  if (magnitude >= 0x0400u) return bit_cast<float>(sign | ((magnitude << 13) + (112u << 23)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f));
}

// Rounds to nearest even, and saturates so that one outlier cannot turn a whole sequence into NaN.
inline uint16_t float_to_half(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000u, magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return 0x7e00u;
  if (magnitude < 113u << 23) {  // subnormal: adding 0.5 makes the FPU round at 2^-24
    return static_cast<uint16_t>(sign | (bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ffu));
  }
  const uint32_t rounded = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  return static_cast<uint16_t>(sign | std::min(rounded, 0x7bffu));
}

// The nearest E4M3 number; ties go to the even one, and it saturates at 448. Adding 2^20 times the leading bit makes
// the FPU keep three bits after it.
inline float round_to_e4m3(float value) {
  const int32_t magnitude = std::min(bit_cast<int32_t>(value) & 0x7fffffff, 0x43e00000);
  const float lift = bit_cast<float>(std::max(magnitude & 0x7f800000, 121 << 23) + (20 << 23));
  return std::copysign(bit_cast<float>(magnitude) + lift - lift, value);
}

// No code is NaN: a block with a NaN has it as its scale.
inline uint8_t float_to_e4m3(float value) {
  const uint32_t bits = bit_cast<uint32_t>(round_to_e4m3(value) * 0x1p-120f);
  return static_cast<uint8_t>((bits >> 24 & 0x80) | (bits >> 20 & 0x7f));
}

inline float e4m3_to_float(uint8_t code) {
  return bit_cast<float>((code & 0x80u) << 24 | (code & 0x7fu) << 20) * 0x1p120f;
}

}  // namespace pflash
