// The GGUF tensor types. A quantised block is a header (scales) and a run of codes, and holds whole groups of 32
// values:
//
//   value[i] = half(scale) * (i < 16 ? first : second) * code[i] + half(base) * shift
//
// Headers are decoded here for every back end; each back end unpacks the codes with its own instructions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/arithmetic.h"
#include "core/error.h"

namespace pflash {

// Numbered as in GGUF.
enum class TensorType {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ4_NL = 20,
  IQ4_XS = 23,
  BF16 = 30,
};

constexpr int kGroup = 32;

struct GroupScales {
  uint16_t scale;
  int first, second;
  uint16_t base;
  int shift;
};

// What a code of the IQ4 types stands for.
alignas(16) constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};

namespace format {

template <class Storage>
struct Float {
  using Value = Storage;
  static constexpr bool kQuantised = false;
  static constexpr int kValues = 1, kBytes = sizeof(Storage), kAlignment = sizeof(Storage);
};
struct F32 : Float<float> {};
struct F16 : Float<uint16_t> {};
struct BF16 : Float<uint16_t> {};

template <class BlockHeader, int Groups, int CodeBytes, bool Shifted, bool HeaderFirst = true>
struct Quantised {
  using Header = BlockHeader;
  static constexpr bool kQuantised = true, kShifted = Shifted;
  static constexpr bool kSplitScale = false;  // whether `first` and `second` can differ
  static constexpr int kGroups = Groups, kValues = Groups * kGroup, kCodeBytes = CodeBytes;
  static constexpr int kBytes = CodeBytes + sizeof(Header), kAlignment = alignof(Header);
  static constexpr int kHeaderAt = HeaderFirst ? 0 : CodeBytes, kCodesAt = HeaderFirst ? sizeof(Header) : 0;
};

template <int Shift>
struct ScaleHeader {
  uint16_t scale;
  PFLASH_SHARED GroupScales group(int) const { return {scale, 1, 1, scale, Shift}; }
};

struct MinimumHeader {
  uint16_t scale, minimum;
  PFLASH_SHARED GroupScales group(int) const { return {scale, 1, 1, minimum, 1}; }
};

template <class Scales>
struct FiveBitHeader {
  Scales scales;
  uint16_t top_bits[2];
  PFLASH_SHARED GroupScales group(int index) const { return scales.group(index); }
  PFLASH_SHARED uint32_t fifth_bits() const { return top_bits[0] | uint32_t{top_bits[1]} << 16; }
};

// Eight 6-bit scales and minimums. Groups 4-7 keep their top two bits above those of groups 0-3.
struct alignas(8) KHeader {
  uint32_t halves, scales, minimums, upper;
  PFLASH_SHARED GroupScales group(int index) const {
    const uint32_t all_scales = index < 4 ? scales & 0x3f3f3f3f : (upper & 0x0f0f0f0f) | (scales >> 2 & 0x30303030);
    const uint32_t all_minimums =
        index < 4 ? minimums & 0x3f3f3f3f : (upper >> 4 & 0x0f0f0f0f) | (minimums >> 2 & 0x30303030);
    const int at = index % 4 * 8, factor = all_scales >> at & 0xff, minimum = all_minimums >> at & 0xff;
    return {static_cast<uint16_t>(halves), factor, factor, static_cast<uint16_t>(halves >> 16), -minimum};
  }
};

struct Q6Header {
  int8_t factors[16];
  uint16_t scale;
  PFLASH_SHARED GroupScales group(int index) const { return {scale, factors[2 * index], factors[2 * index + 1], 0, 0}; }
};

struct alignas(8) Iq4Header {
  uint32_t scale_and_high_bits, low_bits;
  PFLASH_SHARED GroupScales group(int index) const {
    const int factor =
        static_cast<int>((low_bits >> 4 * index & 15) | (scale_and_high_bits >> (16 + 2 * index) & 3) << 4) - 32;
    return {static_cast<uint16_t>(scale_and_high_bits), factor, factor, 0, 0};
  }
};

struct Q8_0 : Quantised<ScaleHeader<0>, 1, 32, false> {};
struct Q4_0 : Quantised<ScaleHeader<-8>, 1, 16, true> {};
struct Q4_1 : Quantised<MinimumHeader, 1, 16, true> {};
struct Q5_0 : Quantised<FiveBitHeader<ScaleHeader<-16>>, 1, 16, true> {};
struct Q5_1 : Quantised<FiveBitHeader<MinimumHeader>, 1, 16, true> {};
struct Q4_K : Quantised<KHeader, 8, 128, true> {};
struct Q5_K : Quantised<KHeader, 8, 160, true> {};
struct Q6_K : Quantised<Q6Header, 8, 192, false, false> {
  static constexpr bool kSplitScale = true;
};
struct IQ4_NL : Quantised<ScaleHeader<0>, 1, 16, false> {};
struct IQ4_XS : Quantised<Iq4Header, 8, 128, false> {};

}  // namespace format

template <class Format, class... Candidates>
constexpr bool kIsOneOf = (std::is_same_v<Format, Candidates> || ...);

// Calls `visit` with an instance of the type's format struct.
template <class Visitor>
auto with_format(TensorType type, Visitor&& visit) {
  switch (type) {
      // clang-format off
    case TensorType::F32: return visit(format::F32{});
    case TensorType::F16: return visit(format::F16{});
    case TensorType::BF16: return visit(format::BF16{});
    case TensorType::Q8_0: return visit(format::Q8_0{});
    case TensorType::Q4_0: return visit(format::Q4_0{});
    case TensorType::Q4_1: return visit(format::Q4_1{});
    case TensorType::Q5_0: return visit(format::Q5_0{});
    case TensorType::Q5_1: return visit(format::Q5_1{});
    case TensorType::Q4_K: return visit(format::Q4_K{});
    case TensorType::Q5_K: return visit(format::Q5_K{});
    case TensorType::Q6_K: return visit(format::Q6_K{});
    case TensorType::IQ4_NL: return visit(format::IQ4_NL{});
    case TensorType::IQ4_XS: return visit(format::IQ4_XS{});
      // clang-format on
  }
  throw Error("unsupported tensor type " + std::to_string(static_cast<int>(type)));
}

inline bool is_quantised(TensorType type) {
  return with_format(type, [](auto format) { return decltype(format)::kQuantised; });
}

inline size_t row_bytes(TensorType type, int values) {
  return with_format(type, [values](auto format) {
    using Format = decltype(format);
    require(values % Format::kValues == 0, "a row must hold whole blocks");
    return static_cast<size_t>(values / Format::kValues) * Format::kBytes;
  });
}

}  // namespace pflash
