// Weights as the kernels take them: eight floats, or one group of a block as 32 signed codes and their scales.
#pragma once

#include "cpu/simd/vector_math.h"

template <>
PFLASH_INLINE Eight load_eight<format::F8_E4M3>(const uint8_t* row, int column) {
  return scaled_e4m3(row + column, 1);
}

template <>
PFLASH_INLINE Eight load_eight<format::E4M3>(const uint8_t* row, int column) {
  using format::E4M3;
  const uint8_t* block = row + size_t(column) / E4M3::kValues * E4M3::kBytes;
  return scaled_e4m3(block + E4M3::kCodesAt + size_t(column) % E4M3::kValues,
                     *reinterpret_cast<const float*>(block + E4M3::kHeaderAt));
}

struct WeightGroup {
  Bytes codes;
  float first, second, offset;  // value = (first or second, by half) * code + offset
  float second_offset;          // takes over for the second half, in a format with kSplitOffset
};

template <class Format>
PFLASH_INLINE WeightGroup unpack_group(const uint8_t* block, int group) {
  using namespace format;
  const auto& header = *reinterpret_cast<const typename Format::Header*>(block + Format::kHeaderAt);
  const uint8_t* packed = block + Format::kCodesAt;
  Bytes codes;
  if constexpr (kIsOneOf<Format, Q8_0>) {
    codes = load_bytes(packed);
  } else if constexpr (Format::kCodebook) {
    const SignedGroup found = look_up_group<Format>(codebook::kAll, packed, group);
    const Bytes negative = spread_bits(found.signs);
    codes = subtract(join(found.magnitudes) ^ negative, negative);
  } else if constexpr (kIsOneOf<Format, Q2_K>) {
    codes = bit_field<2>(load_bytes(packed + 16 + group / 4 * 32), group % 4 * 2);
  } else if constexpr (kIsOneOf<Format, Q3_K>) {
    codes = bit_field<2>(load_bytes(packed + 32 + group / 4 * 32), group % 4 * 2) |
            raised<2>(bit_field<1>(load_bytes(packed), group));
    codes = subtract(codes, splat_bytes(4));
  } else if constexpr (kIsOneOf<Format, Q4_K>) {
    codes = bit_field<4>(load_bytes(packed + group / 2 * 32), group % 2 * 4);
  } else if constexpr (kIsOneOf<Format, Q5_K>) {
    codes = bit_field<4>(load_bytes(packed + 32 + group / 2 * 32), group % 2 * 4) |
            raised<4>(bit_field<1>(load_bytes(packed), group));
  } else if constexpr (kIsOneOf<Format, Q6_K>) {
    const int half = group / 4, quarter = group % 4;
    codes = bit_field<4>(load_bytes(packed + half * 64 + quarter % 2 * 32), quarter / 2 * 4) |
            raised<4>(bit_field<2>(load_bytes(packed + 128 + half * 32), quarter * 2));
    codes = subtract(codes, splat_bytes(32));
  } else {
    codes = split_nibbles(packed + group * 16);
    if constexpr (kIsOneOf<Format, NVFP4>) codes = swap_middle_quarters(codes);
    if constexpr (kIsOneOf<Format, Q5_0, Q5_1>) codes = codes | (spread_bits(header.fifth_bits()) & splat_bytes(16));
    if constexpr (kHasLevels<Format>) codes = look_up(levels_of<Format>(), codes);
  }
  const GroupScales scales = group_scales<Format>(header, packed, group);
  const float scale = Format::kWideScale ? bf16_to_float(scales.scale) : widen_half(scales.scale) * Format::kUnit;
  const float base = widen_half(scales.base);
  return {codes, scale * scales.first, scale * scales.second, base * scales.shift, base * scales.second_shift};
}

// The types whose scales are best taken apart for a whole block at once.
template <class Format>
constexpr bool kHasScaleTable = kIsOneOf<Format, format::Q4_K, format::Q5_K, format::Q6_K, format::IQ4_XS>;

// The share of `total` that belongs to the first 16 activations.
PFLASH_INLINE float first_half_total(const QuantGroup& in) { return in.scale * (in.first_half_bias * (-1.0f / 128)); }
