// Reads weights from their planes, four codes to a word.
#pragma once

#include "core/codebook_groups.h"
#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

struct WeightGroup {
  uint32_t words[kGroup / 4];   // signed codes, in order
  float first, second, offset;  // value = (first or second, by half) * code + offset
  float second_offset;          // of the second half; it differs only in a format with kSplitOffset
};

static __device__ const Codebooks kDeviceCodebooks = codebook::kAll;

template <int Count>
using Words = Packed<uint32_t, Count>;

template <int Count>
__device__ inline Words<Count> load_words(const uint8_t* from) {
  Words<Count> words;
#pragma unroll
  for (int i = 0; i < Count / 4; ++i) {
    // Two loads share their sectors, so they need the cache.
    const uint4 piece = Count == 4 ? load_streaming(from) : __ldg(reinterpret_cast<const uint4*>(from) + i);
    words.values[4 * i] = piece.x, words.values[4 * i + 1] = piece.y;
    words.values[4 * i + 2] = piece.z, words.values[4 * i + 3] = piece.w;
  }
  return words;
}

template <int Bits>
__device__ inline uint32_t bit_field(uint32_t bytes, int shift) {
  return bytes >> shift & 0x01010101u * ((1 << Bits) - 1);
}

// Bit i of `bits` becomes the low bit of byte i, for i < 4.
__device__ inline uint32_t spread_bits(uint32_t bits) { return (bits & 15) * 0x00204081 & 0x01010101; }

// Each byte, which must be under 128, minus `Amount`, with no borrow between bytes.
template <int Amount>
__device__ inline uint32_t lower_bytes(uint32_t bytes) {
  return (bytes + 0x01010101u * (128 - Amount)) ^ 0x80808080;
}

// On the device, the types whose codes are just nibbles have them in the order of their columns.
template <class Format>
constexpr bool kHasPairedNibbles = kHasLevels<Format> || kIsOneOf<Format, format::Q4_0, format::Q4_1, format::Q4_K>;

// A nibble that picks a level also has its two high bits swapped. Levels that are 8 apart then have the same sign, as
// `look_up_bytes` needs; FP4's only once they are raised.
__host__ __device__ constexpr int swap_high_bits(int nibble) {
  return (nibble & 3) | (nibble & 4) << 1 | (nibble & 8) >> 1;
}

template <class Format>
constexpr int kLevelRise = kIsFp4<Format> ? 12 : 0;

template <class Format>
constexpr uint32_t level_word(int index) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const auto level = static_cast<uint8_t>(levels_of<Format>()[swap_high_bits(4 * index + i)] + kLevelRise<Format>);
    word |= uint32_t{level} << 8 * i;
  }
  return word;
}
template <class Format, int Index>
constexpr uint32_t kLevelWord = level_word<Format>(Index);

// The codes of the four nibbles on one side of a word.
template <class Format>
__device__ inline uint32_t unpack_pairs(uint32_t nibbles, int side) {
  if constexpr (kHasLevels<Format>) {
    const uint32_t levels =
        look_up_bytes<kLevelWord<Format, 0>, kLevelWord<Format, 1>, kLevelWord<Format, 2>, kLevelWord<Format, 3>>(
            nibbles, side);
    return kLevelRise<Format> ? lower_bytes<kLevelRise<Format>>(levels) : levels;
  } else {
    return pick_bytes(bit_field<4>(nibbles, 0), bit_field<4>(nibbles, 4), side ? 0x7362 : 0x5140);
  }
}

// On the device, a Q5_K or Q6_K block has 16 bytes of nibbles for each group, laid out as Q5_0's, and then this many
// words of higher bits for each. Byte b of those words has the bits for byte b of each word of codes in turn.
template <class Format>
constexpr int kTopBits = kIsOneOf<Format, format::Q5_K>   ? 1
                         : kIsOneOf<Format, format::Q6_K> ? 2
                                                          : 0;

// A group on its way from memory. Nibbles and bytes are asked for at once, and other codes when they are unpacked.
template <class Format>
struct FetchedGroup {
  using Header = typename Format::Header;
  static constexpr bool kNibbles = Format::kCodeBytes == 16 * Format::kGroups || kTopBits<Format> > 0;
  static constexpr bool kBytes = kIsOneOf<Format, format::Q8_0>;
  static constexpr bool kWholeHeader = (kNibbles || kBytes) && sizeof(Header) <= 16;
  const uint8_t* block;  // its codes
  uint32_t group;
  std::conditional_t<kWholeHeader, Header, GroupScales> header;
  Words<kBytes ? 8 : 4> codes;
  Words<kTopBits<Format> == 2 ? 2 : 1> top_bits;

  __device__ void fetch(const DeviceTensor& tensor, uint32_t row, uint32_t index) {
    read<true>(tensor.codes, tensor.headers, tensor.place_of(row, index));
  }

  template <bool IsGlobal>
  __device__ void read(const uint8_t* all_codes, const uint8_t* headers, uint32_t index) {
    group = index % Format::kGroups;
    block = all_codes + size_t{index / Format::kGroups} * Format::kCodeBytes;
    if constexpr (kNibbles || kBytes) {
      const uint8_t* own = block + group * sizeof(codes);
      codes = IsGlobal ? load_words<sizeof(codes) / 4>(own) : *reinterpret_cast<const decltype(codes)*>(own);
    }
    if constexpr (kTopBits<Format> > 0) {
      top_bits = reinterpret_cast<const decltype(top_bits)*>(block + 16 * Format::kGroups)[group];
    }
    const Header& stored = reinterpret_cast<const Header*>(headers)[index / Format::kGroups];
    if constexpr (kWholeHeader) {
      header = stored;
    } else {
      header = group_scales<Format>(stored, block, group);
    }
  }

  __device__ GroupScales scales() const {
    if constexpr (kWholeHeader) {
      return header.group(group);
    } else {
      return header;
    }
  }
};

// Without the tensor's scale, which a product can apply once, to its sums.
template <class Format>
__device__ inline WeightGroup unpack_group(const FetchedGroup<Format>& fetched) {
  using namespace format;
  const uint32_t group = fetched.group;
  const uint8_t* packed = fetched.block;
  WeightGroup out;
  if constexpr (kIsOneOf<Format, Q8_0>) {
#pragma unroll
    for (int i = 0; i < 8; ++i) out.words[i] = fetched.codes.values[i];
  } else if constexpr (Format::kCodebook) {
    const SignedGroup found = look_up_group<Format>(kDeviceCodebooks, packed, group);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t magnitudes = static_cast<uint32_t>(found.magnitudes[i / 2] >> i % 2 * 32);
      const uint32_t negative = spread_bits(found.signs >> 4 * i);
      out.words[i] = (magnitudes ^ negative * 0xff) + negative;  // no magnitude is 0, so nothing carries
    }
  } else if constexpr (kIsOneOf<Format, Q2_K, Q3_K>) {
    const auto low = reinterpret_cast<const Words<8>*>(packed + Format::kCodeBytes - 64)[group / 4];
#pragma unroll
    for (int i = 0; i < 8; ++i) out.words[i] = bit_field<2>(low.values[i], group % 4 * 2);
    if constexpr (kIsOneOf<Format, Q3_K>) {
      const auto high = *reinterpret_cast<const Words<8>*>(packed);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        out.words[i] = lower_bytes<4>(out.words[i] | bit_field<1>(high.values[i], group) << 2);
    }
  } else {
    static_assert(FetchedGroup<Format>::kNibbles);
    const Words<4>& nibbles = fetched.codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kHasPairedNibbles<Format>) {
        out.words[2 * i] = unpack_pairs<Format>(nibbles.values[i], 0);
        out.words[2 * i + 1] = unpack_pairs<Format>(nibbles.values[i], 1);
      } else {
        out.words[i] = bit_field<4>(nibbles.values[i], 0);
        out.words[i + 4] = bit_field<4>(nibbles.values[i], 4);
      }
    }
    if constexpr (kIsOneOf<Format, Q5_0, Q5_1>) {
      const uint32_t bits = fetched.header.fifth_bits();
#pragma unroll
      for (int i = 0; i < 8; ++i) out.words[i] |= spread_bits(bits >> 4 * i) << 4;
    } else if constexpr (constexpr int kBits = kTopBits<Format>; kBits > 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t bits = fetched.top_bits.values[i * kBits / 8], at = i * kBits % 8;
        out.words[i] |= (at > 4 ? bits >> (at - 4) : bits << (4 - at)) & 0x10101010u * ((1 << kBits) - 1);
        if (kIsOneOf<Format, Q6_K>) out.words[i] = lower_bytes<32>(out.words[i]);
      }
    }
  }
  const GroupScales scales = fetched.scales();
  const float scale = Format::kWideScale ? __uint_as_float(uint32_t{scales.scale} << 16)
                                         : half_bits_to_float(scales.scale) * Format::kUnit;
  out.first = scale * scales.first;
  out.second = scale * scales.second;
  out.offset = half_bits_to_float(scales.base) * scales.shift;
  out.second_offset = Format::kSplitOffset ? half_bits_to_float(scales.base) * scales.second_shift : out.offset;
  return out;
}

// Of the low byte. With a zero put above its exponent, a code is the F16 of 1/256 of its value.
__device__ inline float unpack_e4m3(uint32_t code) {
  return half_bits_to_float((code & 0x80) << 8 | (code & 0x7f) << 7) * 256;
}

// Eight values of a float type, without the tensor's scale. `index` counts values from the start of the tensor.
template <class Format>
__device__ inline void load_eight(const DeviceTensor& tensor, size_t index, float (&out)[8]) {
  const auto words = load_words<2 * Format::kBytes>(tensor.codes + index * Format::kBytes);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if constexpr (kIsOneOf<Format, format::F32>) {
      out[i] = __uint_as_float(words.values[i]);
    } else if constexpr (kIsOneOf<Format, format::F16>) {
      out[i] = unpack_pair(words.values[i / 2], i % 2);
    } else {
      out[i] = __uint_as_float(words.values[i / 2] >> 16 * (i % 2) << 16);
    }
  }
}

template <>
__device__ inline void load_eight<format::F8_E4M3>(const DeviceTensor& tensor, size_t index, float (&out)[8]) {
  const auto codes = *reinterpret_cast<const Words<2>*>(tensor.codes + index);
#pragma unroll
  for (int i = 0; i < 8; ++i) out[i] = unpack_e4m3(codes.values[i / 4] >> i % 4 * 8);
}

template <>
__device__ inline void load_eight<format::E4M3>(const DeviceTensor& tensor, size_t index, float (&out)[8]) {
  load_eight<format::F8_E4M3>(tensor, index, out);
  const float scale = reinterpret_cast<const float*>(tensor.headers)[index / format::E4M3::kValues];
#pragma unroll
  for (int i = 0; i < 8; ++i) out[i] *= scale;
}

// A group of any type, asked for ahead of its use.
template <class Format, bool IsQuantised = Format::kQuantised>
struct PendingGroup {
  static constexpr bool kLoadsEarly = FetchedGroup<Format>::kNibbles || FetchedGroup<Format>::kBytes;
  FetchedGroup<Format> fetched;

  __device__ void fetch(const DeviceTensor& tensor, uint32_t row, uint32_t index) { fetched.fetch(tensor, row, index); }
  __device__ void values(const DeviceTensor& tensor, float (&out)[4][8]) const {
    WeightGroup group = unpack_group(fetched);
    group.first *= tensor.scale, group.second *= tensor.scale;
    group.offset *= tensor.scale, group.second_offset *= tensor.scale;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      // Planting code + 128 in the mantissa of 2^23 is several times faster than an integer conversion.
      const uint32_t planted = pick_bytes(group.words[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
      const float value = (i < kGroup / 2 ? group.first : group.second) * (__uint_as_float(planted) - 8388736.f);
      out[i / 8][i % 8] = Format::kShifted ? value + (i < kGroup / 2 ? group.offset : group.second_offset) : value;
    }
  }
};

template <class Format>
struct PendingGroup<Format, false> {
  static constexpr bool kLoadsEarly = false;
  uint32_t group;

  __device__ void fetch(const DeviceTensor& tensor, uint32_t row, uint32_t index) {
    group = row * (tensor.columns / kGroup) + index;
  }
  __device__ void values(const DeviceTensor& tensor, float (&out)[4][8]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) load_eight<Format>(tensor, size_t{group} * kGroup + 8 * i, out[i]);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) out[i / 8][i % 8] *= tensor.scale;
  }
};

template <class Format>
__device__ inline void dequantize_group(const DeviceTensor& tensor, uint32_t row, uint32_t index, float (&out)[4][8]) {
  PendingGroup<Format> group;
  group.fetch(tensor, row, index);
  group.values(tensor, out);
}

}  // namespace pflash::gpu
