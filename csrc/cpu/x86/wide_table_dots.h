// What simd/table_dots.h does, with a whole block in four 512-bit vectors and its scales in a fifth.
#pragma once

#include "cpu/simd/gemv.h"

PFLASH_INLINE __m512i in_each_quarter(const void* from) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
PFLASH_INLINE __m512i by_quarter(int a, int b, int c, int d) {
  return _mm512_setr_epi32(a, a, a, a, b, b, b, b, c, c, c, c, d, d, d, d);
}
PFLASH_INLINE __m512i nibbles(__m512i bytes, bool high) {
  return (high ? _mm512_srli_epi16(bytes, 4) : bytes) & _mm512_set1_epi8(15);
}

// The half group that a quarter of one of the four vectors holds.
template <class Format>
constexpr int half_group_in(int vector, int quarter) {
  if (kIsOneOf<Format, format::Q6_K>) return 4 * vector + quarter;
  if (kIsOneOf<Format, format::IQ4_XS>) return vector / 2 * 8 + 2 * quarter + vector % 2;
  return 4 * quarter + vector;
}

// No code is negative: Q6_K's carry 32 more than they stand for, and IQ4_XS's 128.
template <class Format>
PFLASH_INLINE __m512i block_codes(const uint8_t* block, int vector) {
  using namespace format;
  const uint8_t* packed = block + Format::kCodesAt;
  if constexpr (kIsOneOf<Format, Q6_K>) {
    const __m512i tops = _mm512_broadcast_i64x4(load_bytes(packed + 128 + vector / 2 * 32));
    const __m512i moved = _mm512_rolv_epi32(tops, vector % 2 ? by_quarter(0, 0, 30, 30) : by_quarter(4, 4, 2, 2));
    return nibbles(_mm512_loadu_si512(packed + vector / 2 * 64), vector % 2) | (moved & _mm512_set1_epi8(0x30));
  } else if constexpr (kIsOneOf<Format, IQ4_XS>) {
    return _mm512_shuffle_epi8(in_each_quarter(kIq4Levels) ^ _mm512_set1_epi8(-128),
                               nibbles(_mm512_loadu_si512(packed + vector / 2 * 64), vector % 2));
  } else {
    const uint8_t* low = packed + Format::kCodeBytes - 128;
    const __m512i a = _mm512_loadu_si512(low), b = _mm512_loadu_si512(low + 64);
    const __m512i codes =
        nibbles(vector % 2 ? _mm512_shuffle_i32x4(a, b, 0xdd) : _mm512_shuffle_i32x4(a, b, 0x88), vector / 2);
    if constexpr (kIsOneOf<Format, Q4_K>) return codes;
    const __m512i bits = _mm512_slli_epi32(by_quarter(0x01010101, 0x04040404, 0x10101010, 0x40404040), vector / 2);
    const __mmask64 is_high = _mm512_test_epi8_mask(in_each_quarter(packed + vector % 2 * 16), bits);
    return _mm512_mask_add_epi8(codes, is_high, codes, _mm512_set1_epi8(16));
  }
}

// For Q6_K, the scales of 16 half groups. For IQ4_XS, eight scales twice. Otherwise eight scales and eight minimums,
// all times 16.
template <class Format>
PFLASH_INLINE Floats block_table(const uint8_t* block) {
  const auto& header = *reinterpret_cast<const typename Format::Header*>(block + Format::kHeaderAt);
  __m512i factors;
  __m256i halves;
  if constexpr (Format::kSplitScale) {
    factors = _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(header.factors)));
    halves = _mm256_set1_epi16(header.scale);
  } else if constexpr (!Format::kShifted) {
    constexpr Ints kOwner{0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
    const Ints low = splat(static_cast<int32_t>(header.low_bits)) >> 4 * kOwner;
    const Ints high = splat(static_cast<int32_t>(header.scale_and_high_bits)) >> (12 + 2 * kOwner);
    factors = __m512i(((low & 15) | (high & 0x30)) - 32);
    halves = _mm256_set1_epi16(static_cast<int16_t>(header.scale_and_high_bits));
  } else {
    // Each lane gets the byte with its low bits and the byte with its top two, masks them, and adds them with weights.
    constexpr Ints kSources{4, 5, 6, 7, 0x40c, 0x50d, 0x60e, 0x70f, 8, 9, 10, 11, 0x80c, 0x90d, 0xa0e, 0xb0f};
    const __m512i bytes = in_each_quarter(&header);
    const __m512i fields = _mm512_shuffle_epi8(bytes, __m512i(kSources)) & by_quarter(63, 0xc00f, 63, 0xc0f0);
    factors = _mm512_maddubs_epi16(fields, by_quarter(16, 0x410, 16, 0x401));
    halves = _mm256_shuffle_epi8(_mm512_castsi512_si256(bytes),
                                 _mm256_set_m128i(_mm_set1_epi16(0x302), _mm_set1_epi16(0x100)));
  }
  return _mm512_cvtepi32_ps(factors) * _mm512_cvtph_ps(halves);
}

template <class Format>
struct TableDots {
  static constexpr bool kInHalves = Format::kSplitScale;

  // A block's activations as `block_codes` orders its weights, and what its table is multiplied with.
  struct Inputs {
    __m512i codes[4];
    Floats factors;  // for scales, and then for any offsets
    Floats totals;   // for the offsets of Q6_K
  };
  Inputs* inputs;  // [token][block]

  PFLASH_INLINE explicit TableDots(const MatmulTask& task) {
    const int blocks = task.in.count * (task.weights.columns / Format::kValues);
    inputs = static_cast<Inputs*>(thread_scratch(blocks * sizeof(Inputs)));
    for (int block = 0; block < blocks; ++block) {
      const QuantGroup* in = task.quantised + 8 * block;
      Inputs& it = inputs[block];
      PFLASH_UNROLL for (int at = 0; at < 16; ++at) {
        const int half = half_group_in<Format>(at / 4, at % 4);
        std::memcpy(reinterpret_cast<int8_t*>(it.codes) + 16 * at, in[half / 2].codes + half % 2 * 16, 16);
      }
      auto *factors = reinterpret_cast<float*>(&it.factors), *totals = reinterpret_cast<float*>(&it.totals);
      PFLASH_UNROLL for (int i = 0; i < 8; ++i) {
        if constexpr (kInHalves) {
          factors[2 * i] = factors[2 * i + 1] = in[i].scale;
          totals[2 * i] = -32 * first_half_total(in[i]);
          totals[2 * i + 1] = -32 * in[i].total - totals[2 * i];
        } else {
          factors[i] = in[i].scale * (Format::kShifted ? 1.0f / 16 : 1);
          factors[8 + i] = in[i].total * (Format::kShifted ? -1.0f / 16 : -128);
        }
      }
    }
  }

  PFLASH_INLINE static void add_block(const uint8_t* bytes, const Inputs& in, Floats& sums, Floats& offsets) {
    constexpr int kRun = kInHalves ? 1 : 2;  // vectors that have the same scales
    const Floats table = block_table<Format>(bytes), scales = table * in.factors;
    offsets = multiply_add(table, kInHalves ? in.totals : in.factors, offsets);
    PFLASH_UNROLL for (int first = 0; first < 4; first += kRun) {
      Ints dots = {};
      PFLASH_UNROLL for (int v = first; v < first + kRun; ++v) {
        dots = add_byte_products(dots, Ints(block_codes<Format>(bytes, v)), Ints(in.codes[v]));
      }
      const auto entry = [first](int quarter) { return half_group_in<Format>(first, quarter) / kRun; };
      const Floats spread = _mm512_permutexvar_ps(by_quarter(entry(0), entry(1), entry(2), entry(3)), scales);
      sums = multiply_add(__builtin_convertvector(dots, Floats), spread, sums);
    }
  }

  PFLASH_INLINE void operator()(const MatmulTask& task, const uint8_t* const* rows, int token, float* out) const {
    const int blocks = task.weights.columns / Format::kValues;
    Floats sums[kStreams] = {}, offsets[kStreams] = {};
    for (int block = 0; block < blocks; ++block) {
      PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) {
        const uint8_t* bytes = rows[s] + block * Format::kBytes;
        prefetch_block<Format>(bytes + kPrefetchBytes);
        add_block(bytes, inputs[size_t{1} * token * blocks + block], sums[s], offsets[s]);
      }
    }
    PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) {
      out[s] = total(_mm512_mask_add_ps(sums[s], kInHalves ? 0xffff : 0xff00, sums[s], offsets[s]));
    }
  }
};
