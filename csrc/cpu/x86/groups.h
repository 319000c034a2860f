// A group of 32 codes, or eight floats, in one 256-bit vector.
#pragma once

using Bytes = __m256i;
using Eight = __m256;

PFLASH_INLINE Bytes load_bytes(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

// `Bits` bits of every byte, from bit `shift` up.
template <int Bits>
PFLASH_INLINE Bytes bit_field(Bytes bytes, int shift) {
  return _mm256_srli_epi16(bytes, shift) & _mm256_set1_epi8((1 << Bits) - 1);
}

// -1 in byte i where bit i is set.
PFLASH_INLINE Bytes spread_bits(uint32_t bits) {
  const __m256i owners = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
  const __m256i masks = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(bits)), owners);
  return _mm256_cmpeq_epi8(bytes & masks, masks);
}

PFLASH_INLINE Bytes splat_bytes(int8_t value) { return _mm256_set1_epi8(value); }
PFLASH_INLINE Bytes subtract(Bytes a, Bytes b) { return _mm256_sub_epi8(a, b); }
PFLASH_INLINE Bytes join(const uint64_t (&parts)[4]) {
  return _mm256_setr_epi64x(parts[0], parts[1], parts[2], parts[3]);
}

// Shifts every byte up. No set bit may leave its byte.
template <int Bits>
PFLASH_INLINE Bytes raised(Bytes bytes) {
  return _mm256_slli_epi16(bytes, Bits);
}

// The low nibbles of 16 bytes, then their high ones.
PFLASH_INLINE Bytes split_nibbles(const uint8_t* from) {
  const __m128i nibbles = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_set_m128i(_mm_srli_epi16(nibbles, 4), nibbles) & _mm256_set1_epi8(15);
}

PFLASH_INLINE Bytes swap_middle_quarters(Bytes bytes) { return _mm256_permute4x64_epi64(bytes, 0xd8); }

PFLASH_INLINE Bytes look_up(const int8_t* sixteen, Bytes indices) {
  const __m128i table = _mm_load_si128(reinterpret_cast<const __m128i*>(sixteen));
  return _mm256_shuffle_epi8(_mm256_set_m128i(table, table), indices);
}

PFLASH_INLINE float widen_half(uint16_t bits) { return _cvtsh_ss(bits); }
PFLASH_INLINE Eight as_words(Bytes bytes) { return _mm256_castsi256_ps(bytes); }
PFLASH_INLINE Eight splat_eight(float value) { return _mm256_set1_ps(value); }
PFLASH_INLINE Eight splat_halves(float first, float second) {
  return _mm256_set_m128(_mm_set1_ps(second), _mm_set1_ps(first));
}
PFLASH_INLINE Eight add_products(Eight sums, Eight a, Eight b) { return _mm256_fmadd_ps(a, b, sums); }

// Writes eight signed bytes as floats, times `scale`.
PFLASH_INLINE void store_scaled(uint64_t bytes, float scale, float* to) {
  _mm256_storeu_ps(to, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes))) * scale);
}

// Each lane sums four neighbouring products. The instruction wants one unsigned side, so any signs of the weights move
// to the activations.
template <bool SignedWeights>
PFLASH_INLINE Eight quad_dots(Bytes weights, Bytes activations) {
  if constexpr (!SignedWeights) return _mm256_cvtepi32_ps(dot_bytes(weights, activations));
  return _mm256_cvtepi32_ps(dot_bytes(_mm256_abs_epi8(weights), _mm256_sign_epi8(activations, weights)));
}

template <class Format>
PFLASH_INLINE Eight load_eight(const uint8_t* row, int column) {
  const uint8_t* from = row + column * Format::kBytes;
  if constexpr (kIsOneOf<Format, format::F32>) return _mm256_castsi256_ps(load_bytes(from));
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  if constexpr (kIsOneOf<Format, format::F16>) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

// With a zero put above its exponent, a code is the F16 of 1/256 of its value.
PFLASH_INLINE Eight scaled_e4m3(const uint8_t* from, float scale) {
  const __m128i codes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  const __m128i halves = _mm_andnot_si128(_mm_set1_epi16(0x4000), _mm_slli_epi16(_mm_cvtepi8_epi16(codes), 7));
  return _mm256_cvtph_ps(halves) * (scale * 256);
}

PFLASH_INLINE float lane_sum(Eight values) {
  __m128 sum = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}

PFLASH_INLINE float total(Floats values) {
  __m256 parts[kLanes / 8];
  std::memcpy(parts, &values, sizeof(values));
  return lane_sum(kLanes == 8 ? parts[0] : parts[0] + parts[kLanes / 8 - 1]);
}

// Writes 8 x 8 words transposed: word i of every row goes to `to + i * stride`.
PFLASH_INLINE void store_transposed(const Eight (&rows)[8], float* to, int stride) {
  __m256 quads[8];
  PFLASH_UNROLL for (int half = 0; half < 8; half += 4) {
    const __m256 low01 = _mm256_unpacklo_ps(rows[half], rows[half + 1]);
    const __m256 high01 = _mm256_unpackhi_ps(rows[half], rows[half + 1]);
    const __m256 low23 = _mm256_unpacklo_ps(rows[half + 2], rows[half + 3]);
    const __m256 high23 = _mm256_unpackhi_ps(rows[half + 2], rows[half + 3]);
    quads[half] = _mm256_shuffle_ps(low01, low23, 0x44);
    quads[half + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
    quads[half + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    quads[half + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
  }
  PFLASH_UNROLL for (int i = 0; i < 4; ++i) {
    _mm256_store_ps(to + i * stride, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20));
    _mm256_store_ps(to + (i + 4) * stride, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31));
  }
}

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
  describe_group(largest, first, sum, broken, out);
}
