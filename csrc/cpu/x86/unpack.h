// Weights and activations into 256-bit vectors, which hold exactly one group of codes.
#pragma once

PFLASH_INLINE __m256i load_bytes(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

// `Bits` bits of every byte, from bit `shift` up.
template <int Bits>
PFLASH_INLINE __m256i bit_field(__m256i bytes, int shift) {
  return _mm256_srli_epi16(bytes, shift) & _mm256_set1_epi8((1 << Bits) - 1);
}

// -1 in byte i where bit i is set.
PFLASH_INLINE __m256i spread_bits(uint32_t bits) {
  const __m256i owners = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
  const __m256i masks = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(bits)), owners);
  return _mm256_cmpeq_epi8(bytes & masks, masks);
}

struct WeightGroup {
  __m256i codes;
  float first, second, offset;  // value = (first or second, by half) * code + offset
  float second_offset;          // takes over for the second half, in a format with kSplitOffset
};

template <class Format>
PFLASH_INLINE WeightGroup unpack_group(const uint8_t* block, int group) {
  using namespace format;
  const auto& header = *reinterpret_cast<const typename Format::Header*>(block + Format::kHeaderAt);
  const uint8_t* packed = block + Format::kCodesAt;
  __m256i codes;
  if constexpr (kIsOneOf<Format, Q8_0>) {
    codes = load_bytes(packed);
  } else if constexpr (Format::kCodebook) {
    const SignedGroup found = look_up_group<Format>(codebook::kAll, packed, group);
    const auto& eights = found.magnitudes;
    const __m256i negative = spread_bits(found.signs);
    codes = _mm256_sub_epi8(_mm256_setr_epi64x(eights[0], eights[1], eights[2], eights[3]) ^ negative, negative);
  } else if constexpr (kIsOneOf<Format, Q2_K>) {
    codes = bit_field<2>(load_bytes(packed + 16 + group / 4 * 32), group % 4 * 2);
  } else if constexpr (kIsOneOf<Format, Q3_K>) {
    codes = bit_field<2>(load_bytes(packed + 32 + group / 4 * 32), group % 4 * 2) |
            _mm256_slli_epi16(bit_field<1>(load_bytes(packed), group), 2);
    codes = _mm256_sub_epi8(codes, _mm256_set1_epi8(4));
  } else if constexpr (kIsOneOf<Format, Q4_K>) {
    codes = bit_field<4>(load_bytes(packed + group / 2 * 32), group % 2 * 4);
  } else if constexpr (kIsOneOf<Format, Q5_K>) {
    codes = bit_field<4>(load_bytes(packed + 32 + group / 2 * 32), group % 2 * 4) |
            _mm256_slli_epi16(bit_field<1>(load_bytes(packed), group), 4);
  } else if constexpr (kIsOneOf<Format, Q6_K>) {
    const int half = group / 4, quarter = group % 4;
    codes = bit_field<4>(load_bytes(packed + half * 64 + quarter % 2 * 32), quarter / 2 * 4) |
            _mm256_slli_epi16(bit_field<2>(load_bytes(packed + 128 + half * 32), quarter * 2), 4);
    codes = _mm256_sub_epi8(codes, _mm256_set1_epi8(32));
  } else {
    const __m128i nibbles = _mm_loadu_si128(reinterpret_cast<const __m128i*>(packed + group * 16));
    codes = _mm256_set_m128i(_mm_srli_epi16(nibbles, 4), nibbles) & _mm256_set1_epi8(15);
    if constexpr (kIsOneOf<Format, Q5_0, Q5_1>) codes |= spread_bits(header.fifth_bits()) & _mm256_set1_epi8(16);
    if constexpr (kHasLevels<Format>) {
      const __m128i levels = _mm_load_si128(reinterpret_cast<const __m128i*>(levels_of<Format>()));
      codes = _mm256_shuffle_epi8(_mm256_set_m128i(levels, levels), codes);
    }
  }
  const GroupScales scales = group_scales<Format>(header, packed, group);
  const float scale = Format::kWideScale ? bf16_to_float(scales.scale) : _cvtsh_ss(scales.scale) * Format::kUnit;
  const float base = _cvtsh_ss(scales.base);
  return {codes, scale * scales.first, scale * scales.second, base * scales.shift, base * scales.second_shift};
}

template <class Format>
PFLASH_INLINE __m256 load_eight(const uint8_t* row, int column) {
  const uint8_t* from = row + column * Format::kBytes;
  if constexpr (kIsOneOf<Format, format::F32>) return _mm256_castsi256_ps(load_bytes(from));
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  if constexpr (kIsOneOf<Format, format::F16>) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

// The share of `total` that belongs to the first 16 activations.
PFLASH_INLINE float first_half_total(const QuantGroup& in) { return in.scale * (in.first_half_bias * (-1.0f / 128)); }

inline void quantize_group(const float* in, QuantGroup& out) {
  __m256 values[4], peaks = _mm256_setzero_ps();
  PFLASH_UNROLL for (int i = 0; i < 4; ++i) {
    values[i] = _mm256_loadu_ps(in + 8 * i);
    peaks = _mm256_max_ps(peaks, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), values[i]));
  }
  __m128 peak = _mm_max_ps(_mm256_castps256_ps128(peaks), _mm256_extractf128_ps(peaks, 1));
  peak = _mm_max_ps(peak, _mm_movehl_ps(peak, peak));
  const float largest = peak[0] > peak[1] ? peak[0] : peak[1];
  const float inverse = largest > 1e-30f ? 127 / largest : 0;

  __m256i codes[4];
  PFLASH_UNROLL for (int i = 0; i < 4; ++i) codes[i] = _mm256_cvtps_epi32(values[i] * inverse);
  const __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out.codes),
                      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));

  const float first = lane_sum(_mm256_cvtepi32_ps(_mm256_add_epi32(codes[0], codes[1])));
  const float sum = first + lane_sum(_mm256_cvtepi32_ps(_mm256_add_epi32(codes[2], codes[3])));
  // Rounding would hide a NaN, which has to reach the caller's check of the result.
  const bool broken = _mm256_movemask_ps(_mm256_cmp_ps(values[0] + values[1], values[2] + values[3], _CMP_UNORD_Q));
  out.scale = broken ? std::numeric_limits<float>::quiet_NaN() : largest / 127;
  out.total = out.scale * sum;
  out.bias = broken ? 0 : static_cast<int32_t>(-128 * sum);
  out.first_half_bias = broken ? 0 : static_cast<int32_t>(-128 * first);
}
