// Looks up a group of an IQ1, IQ2 or IQ3 block, for every back end. Its 32 codes are magnitudes from a codebook, with
// signs.
#pragma once

#include "core/codebooks.h"
#include "core/formats.h"

namespace pflash {

struct SignedGroup {
  uint64_t magnitudes[kGroup / 8];  // a byte each, never 0. IQ1's are signed bytes, and it sets no signs
  uint32_t signs;                   // bit i is set if code i is negative
};

// Each byte holds seven signs. The eighth makes the number of negative codes even.
PFLASH_SHARED uint32_t complete_signs(uint32_t sevens) {
  uint32_t parity = sevens ^ sevens >> 4;
  parity ^= parity >> 2;
  parity ^= parity >> 1;
  return sevens | (parity & 0x01010101) << 7;
}

// Four runs of seven signs, from the low 28 bits.
PFLASH_SHARED uint32_t unpack_signs(uint32_t bits) {
  return complete_signs((bits & 0x7f) | (bits << 1 & 0x7f00) | (bits << 2 & 0x7f0000) | (bits << 3 & 0x7f000000));
}

// IQ1 moves all of a vector by an eighth. Its low three `bits` top the index, and the next one says which way.
PFLASH_SHARED uint64_t moved_vector(const Codebooks& books, uint32_t low_byte, uint32_t bits) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  return (books.iq1.vectors[(low_byte & 0xff) | (bits & 7) << 8] + (bits & 8 ? -kOnes : kOnes)) ^ 128 * kOnes;
}

template <class Format>
PFLASH_SHARED __attribute__((always_inline)) SignedGroup look_up_group(const Codebooks& books, const uint8_t* codes,
                                                                       int group) {
  using namespace format;
  SignedGroup out;
  if constexpr (kIsOneOf<Format, IQ1_S, IQ1_M>) {  // all indices' low bytes, then 16 bits for each group
    const uint32_t low = code_field<Format, uint32_t>(codes, 0, group);
    const uint32_t high = code_field<Format, uint16_t>(codes, 32, group);
    for (int i = 0; i < 4; ++i) {  // IQ1_S has one direction for the whole group, in the top bit
      const uint32_t bits = kIsOneOf<Format, IQ1_S> ? (high >> 3 * i & 7) | (high >> 12 & 8) : high >> 4 * i;
      out.magnitudes[i] = moved_vector(books, low >> 8 * i, bits);
    }
    out.signs = 0;
  } else if constexpr (kIsOneOf<Format, IQ2_XXS>) {  // per group: 4 indices, then signs and scale
    const auto bits = code_field<Format, uint64_t>(codes, 0, group);
    for (int i = 0; i < 4; ++i) out.magnitudes[i] = books.iq2_xxs.vectors[bits >> 8 * i & 0xff];
    out.signs = unpack_signs(static_cast<uint32_t>(bits >> 32));
  } else if constexpr (kIsOneOf<Format, IQ2_XS>) {  // per group: 4 x (a 9-bit index, then 7 signs)
    const auto bits = code_field<Format, uint64_t>(codes, 0, group);
    uint32_t sevens = 0;
    for (int i = 0; i < 4; ++i) {
      out.magnitudes[i] = books.iq2_xs.vectors[bits >> 16 * i & 0x1ff];
      sevens |= static_cast<uint32_t>(bits >> (16 * i + 9) & 0x7f) << 8 * i;
    }
    out.signs = complete_signs(sevens);
  } else if constexpr (kIsOneOf<Format, IQ2_S>) {  // all indices' low bytes, all signs, all indices' top two bits
    const uint32_t low = code_field<Format, uint32_t>(codes, 0, group), high = codes[64 + group];
    for (int i = 0; i < 4; ++i) {
      out.magnitudes[i] = books.iq2_s.vectors[(low >> 8 * i & 0xff) | (high >> 2 * i & 3) << 8];
    }
    out.signs = code_field<Format, uint32_t>(codes, 32, group);
  } else {  // IQ3_XXS: all indices, then signs and scales. IQ3_S: all indices' low bytes, their ninth bits, all signs
    constexpr bool kNineBits = kIsOneOf<Format, IQ3_S>;
    const uint32_t* vectors = kNineBits ? books.iq3_s.vectors : books.iq3_xxs.vectors;
    const uint32_t high = kNineBits ? codes[64 + group] : 0;
    for (int i = 0; i < 4; ++i) {
      const uint32_t low = code_field<Format, uint32_t>(codes, 0, 2 * group + i / 2) >> i % 2 * 16;
      out.magnitudes[i] = vectors[(low & 0xff) | (high >> 2 * i & 1) << 8] |
                          uint64_t{vectors[(low >> 8 & 0xff) | (high >> 2 * i & 2) << 7]} << 32;
    }
    out.signs = kNineBits ? code_field<Format, uint32_t>(codes, 72, group)
                          : unpack_signs(code_field<Format, uint32_t>(codes, 64, group));
  }
  return out;
}

}  // namespace pflash
