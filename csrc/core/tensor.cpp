#include "core/tensor.h"

#include "core/codebook_groups.h"
#include "core/half.h"

namespace pflash {
namespace {

// Code `i` of a block's group.
template <class Format>
int code_at(const typename Format::Header& header, const uint8_t* codes, int group, int i) {
  using namespace format;
  if constexpr (kIsOneOf<Format, Q8_0>) {
    return static_cast<int8_t>(codes[i]);
  } else if constexpr (Format::kCodebook) {
    const SignedGroup found = look_up_group<Format>(codebook::kAll, codes, group);
    const int magnitude = static_cast<int8_t>(found.magnitudes[i / 8] >> i % 8 * 8);
    return found.signs >> i & 1 ? -magnitude : magnitude;
  } else if constexpr (kIsOneOf<Format, Q2_K>) {
    return codes[16 + group / 4 * 32 + i] >> group % 4 * 2 & 3;
  } else if constexpr (kIsOneOf<Format, Q3_K>) {
    return ((codes[32 + group / 4 * 32 + i] >> group % 4 * 2 & 3) | (codes[i] >> group & 1) << 2) - 4;
  } else if constexpr (kIsOneOf<Format, Q4_K>) {
    return codes[group / 2 * 32 + i] >> group % 2 * 4 & 15;
  } else if constexpr (kIsOneOf<Format, Q5_K>) {
    return (codes[32 + group / 2 * 32 + i] >> group % 2 * 4 & 15) | (codes[i] >> group & 1) << 4;
  } else if constexpr (kIsOneOf<Format, Q6_K>) {
    const int half = group / 4, quarter = group % 4;
    const int low = codes[half * 64 + quarter % 2 * 32 + i] >> quarter / 2 * 4 & 15;
    const int high = codes[128 + half * 32 + i] >> quarter * 2 & 3;
    return (low | high << 4) - 32;
  } else {
    const int nibble = nibble_at<Format>(codes + group * 16, i);
    if constexpr (kHasLevels<Format>) return levels_of<Format>()[nibble];
    if constexpr (kIsOneOf<Format, Q5_0, Q5_1>) return nibble | (header.fifth_bits() >> i & 1) << 4;
    return nibble;
  }
}

template <class Format>
void dequantize_block(const uint8_t* block, float* out) {
  if constexpr (Format::kQuantised) {
    const auto& header = *reinterpret_cast<const typename Format::Header*>(block + Format::kHeaderAt);
    for (int group = 0; group < Format::kGroups; ++group) {
      const GroupScales scales = group_scales<Format>(header, block + Format::kCodesAt, group);
      const float scale =
          Format::kWideScale ? bf16_to_float(scales.scale) : half_to_float(scales.scale) * Format::kUnit;
      const float base = half_to_float(scales.base);
      for (int i = 0; i < kGroup; ++i) {
        const int code = code_at<Format>(header, block + Format::kCodesAt, group, i);
        const int shift = Format::kSplitOffset && i >= kGroup / 2 ? scales.second_shift : scales.shift;
        *out++ = scale * (i < kGroup / 2 ? scales.first : scales.second) * code + base * shift;
      }
    }
  } else if constexpr (kIsOneOf<Format, format::E4M3>) {
    const float scale = *reinterpret_cast<const float*>(block + Format::kHeaderAt);
    for (int i = 0; i < Format::kValues; ++i) out[i] = e4m3_to_float(block[Format::kCodesAt + i]) * scale;
  } else {
    const auto value = *reinterpret_cast<const typename Format::Value*>(block);
    if constexpr (kIsOneOf<Format, format::F32>) *out = value;
    if constexpr (kIsOneOf<Format, format::F16>) *out = half_to_float(value);
    if constexpr (kIsOneOf<Format, format::BF16>) *out = bf16_to_float(value);
    if constexpr (kIsOneOf<Format, format::F8_E4M3>) *out = e4m3_to_float(value);
  }
}

}  // namespace

void dequantize_row(const Tensor& tensor, int row, float* out) {
  with_format(tensor.type, [&](auto format) {
    using Format = decltype(format);
    const uint8_t* block = tensor.row(row);
    for (int column = 0; column < tensor.columns; column += Format::kValues, block += Format::kBytes) {
      dequantize_block<Format>(block, out + column);
    }
  });
  if (tensor.scale != 1) std::for_each(out, out + tensor.columns, [&](float& value) { value *= tensor.scale; });
}

}  // namespace pflash
