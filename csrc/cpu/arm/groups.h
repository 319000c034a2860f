// A group of 32 codes, or eight floats, in two 128-bit vectors. x86/groups.h says what each operation means.
#pragma once

struct Bytes {
  uint8x16_t low, high;
};
struct Eight {
  Floats low, high;
};

PFLASH_INLINE Bytes operator|(Bytes a, Bytes b) { return {a.low | b.low, a.high | b.high}; }
PFLASH_INLINE Bytes operator&(Bytes a, Bytes b) { return {a.low & b.low, a.high & b.high}; }
PFLASH_INLINE Bytes operator^(Bytes a, Bytes b) { return {a.low ^ b.low, a.high ^ b.high}; }
PFLASH_INLINE Bytes subtract(Bytes a, Bytes b) { return {a.low - b.low, a.high - b.high}; }
PFLASH_INLINE Bytes splat_bytes(int8_t value) { return {vdupq_n_u8(value), vdupq_n_u8(value)}; }

PFLASH_INLINE Bytes load_bytes(const void* from) {
  const auto* bytes = static_cast<const uint8_t*>(from);
  return {vld1q_u8(bytes), vld1q_u8(bytes + 16)};
}

PFLASH_INLINE Bytes join(const uint64_t (&parts)[4]) {
  return {vcombine_u8(vcreate_u8(parts[0]), vcreate_u8(parts[1])),
          vcombine_u8(vcreate_u8(parts[2]), vcreate_u8(parts[3]))};
}

template <int Bits>
PFLASH_INLINE Bytes bit_field(Bytes bytes, int shift) {
  const int8x16_t down = vdupq_n_s8(-shift);
  return Bytes{vshlq_u8(bytes.low, down), vshlq_u8(bytes.high, down)} & splat_bytes((1 << Bits) - 1);
}

template <int Bits>
PFLASH_INLINE Bytes raised(Bytes bytes) {
  return {vshlq_n_u8(bytes.low, Bits), vshlq_n_u8(bytes.high, Bits)};
}

PFLASH_INLINE Bytes spread_bits(uint32_t bits) {
  const uint8x16_t all = vreinterpretq_u8_u32(vdupq_n_u32(bits)),
                   masks = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
  const uint8x16_t owners = vcombine_u8(vdup_n_u8(0), vdup_n_u8(1));
  return {vtstq_u8(vqtbl1q_u8(all, owners), masks), vtstq_u8(vqtbl1q_u8(all, owners + vdupq_n_u8(2)), masks)};
}

PFLASH_INLINE Bytes split_nibbles(const uint8_t* from) {
  const uint8x16_t nibbles = vld1q_u8(from);
  return {nibbles & vdupq_n_u8(15), vshrq_n_u8(nibbles, 4)};
}

PFLASH_INLINE Bytes swap_middle_quarters(Bytes bytes) {
  return {vcombine_u8(vget_low_u8(bytes.low), vget_low_u8(bytes.high)),
          vcombine_u8(vget_high_u8(bytes.low), vget_high_u8(bytes.high))};
}

PFLASH_INLINE Bytes look_up(const int8_t* sixteen, Bytes indices) {
  const uint8x16_t table = vreinterpretq_u8_s8(vld1q_s8(sixteen));
  return {vqtbl1q_u8(table, indices.low), vqtbl1q_u8(table, indices.high)};
}

PFLASH_INLINE float widen_half(uint16_t bits) { return bit_cast<__fp16>(bits); }
PFLASH_INLINE Eight as_words(Bytes bytes) {
  return {vreinterpretq_f32_u8(bytes.low), vreinterpretq_f32_u8(bytes.high)};
}
PFLASH_INLINE Eight splat_halves(float first, float second) { return {splat(first), splat(second)}; }
PFLASH_INLINE Eight splat_eight(float value) { return splat_halves(value, value); }
PFLASH_INLINE Eight operator*(Eight values, float factor) { return {values.low * factor, values.high * factor}; }
PFLASH_INLINE float lane_sum(Eight values) { return total(values.low + values.high); }

PFLASH_INLINE Eight add_products(Eight sums, Eight a, Eight b) {
  return {multiply_add(a.low, b.low, sums.low), multiply_add(a.high, b.high, sums.high)};
}

PFLASH_INLINE void store_scaled(uint64_t bytes, float scale, float* to) {
  const int16x8_t wide = vmovl_s8(vcreate_s8(bytes));
  vst1q_f32(to, vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))) * scale);
  vst1q_f32(to + 4, vcvtq_f32_s32(vmovl_high_s16(wide)) * scale);
}

template <bool SignedWeights>
PFLASH_INLINE Eight quad_dots(Bytes weights, Bytes activations) {
  return {vcvtq_f32_s32(add_byte_products(splat(0), Ints(weights.low), Ints(activations.low))),
          vcvtq_f32_s32(add_byte_products(splat(0), Ints(weights.high), Ints(activations.high)))};
}

template <class Format>
PFLASH_INLINE Eight load_eight(const uint8_t* row, int column) {
  const uint8_t* from = row + column * Format::kBytes;
  if constexpr (kIsOneOf<Format, format::F32>) return as_words(load_bytes(from));
  const uint16x8_t bits = vreinterpretq_u16_u8(vld1q_u8(from));
  if constexpr (kIsOneOf<Format, format::F16>) {
    return {vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(bits))), vcvt_high_f32_f16(vreinterpretq_f16_u16(bits))};
  }
  return {Floats(vshll_n_u16(vget_low_u16(bits), 16)), Floats(vshll_high_n_u16(bits, 16))};
}

// With a zero put above its exponent, a code is the F16 of 1/256 of its value.
PFLASH_INLINE Eight scaled_e4m3(const uint8_t* from, float scale) {
  const int8x8_t codes = vreinterpret_s8_u8(vld1_u8(from));
  const float16x8_t halves = vreinterpretq_f16_s16(vbicq_s16(vshll_n_s8(codes, 7), vdupq_n_s16(0x4000)));
  return Eight{vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)} * (scale * 256);
}

// Word i of the four rows goes to `to + i * stride`.
PFLASH_INLINE void store_quarter(Floats a, Floats b, Floats c, Floats d, float* to, int stride) {
  const Floats low_ac = vzip1q_f32(a, c), low_bd = vzip1q_f32(b, d), high_ac = vzip2q_f32(a, c),
               high_bd = vzip2q_f32(b, d);
  const Floats words[] = {vzip1q_f32(low_ac, low_bd), vzip2q_f32(low_ac, low_bd), vzip1q_f32(high_ac, high_bd),
                          vzip2q_f32(high_ac, high_bd)};
  // As bytes, because the panel is read back as integers too.
  PFLASH_UNROLL for (int i = 0; i < 4; ++i) std::memcpy(to + i * stride, &words[i], sizeof(Floats));
}

PFLASH_INLINE void store_transposed(const Eight (&rows)[8], float* to, int stride) {
  PFLASH_UNROLL for (int i = 0; i < 8; i += 4) {
    store_quarter(rows[i].low, rows[i + 1].low, rows[i + 2].low, rows[i + 3].low, to + i, stride);
    store_quarter(rows[i].high, rows[i + 1].high, rows[i + 2].high, rows[i + 3].high, to + i + 4 * stride, stride);
  }
}

inline void quantize_group(const float* in, QuantGroup& out) {
  Floats values[8], peaks = splat(0.0f);
  PFLASH_UNROLL for (int i = 0; i < 8; ++i) {
    values[i] = vld1q_f32(in + 4 * i);
    peaks = vmaxq_f32(peaks, vabsq_f32(values[i]));  // keeps NaN
  }
  const float largest = vmaxvq_f32(peaks), inverse = largest > 1e-30f ? 127 / largest : 0;

  float sums[2];
  PFLASH_UNROLL for (int half = 0; half < 2; ++half) {
    int16x8_t shorts[4];
    PFLASH_UNROLL for (int i = 0; i < 4; ++i) shorts[i] = int16x8_t(vcvtnq_s32_f32(values[4 * half + i] * inverse));
    const int8x16_t codes =
        vuzp1q_s8(int8x16_t(vuzp1q_s16(shorts[0], shorts[1])), int8x16_t(vuzp1q_s16(shorts[2], shorts[3])));
    vst1q_s8(out.codes + 16 * half, codes);
    sums[half] = vaddlvq_s8(codes);
  }
  describe_group(largest, sums[0], sums[0] + sums[1], std::isnan(largest), out);
}
