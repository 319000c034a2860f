// Turns a group of quantised weights into F16, in registers. The quantised product spends most of its instructions
// here.
#pragma once

#include "gpu/tiles.cuh"
#include "gpu/unpack.cuh"

namespace pflash::gpu {

struct HalfGroup {
  uint32_t pairs[kGroup / 2];
};

// Where a byte is two neighbouring codes, one load from a table replaces their unpacking. Each lane has a copy of the
// table in its own bank: [byte][lane].
constexpr int kPairBytes = kWarp * sizeof(uint32_t);
template <class Format>
constexpr int kPairTableBytes = kHasPairedNibbles<Format> ? 256 * kPairBytes : 0;

template <class Format>
__device__ inline void fill_pair_table(SharedAddress table, int thread, int threads) {
  if constexpr (kHasPairedNibbles<Format>) {
#pragma unroll 1
    for (unsigned byte = thread; byte < 256; byte += threads) {
      const uint32_t codes = unpack_pairs<Format>(byte, 0);
      const uint32_t pair = pack_pair(static_cast<int8_t>(codes), static_cast<int8_t>(codes >> 8));
#pragma unroll
      for (int i = 0; i < kPairBytes / 16; ++i)
        store_shared(table + byte * kPairBytes + (byte + i) * 16 % kPairBytes, {pair, pair, pair, pair});
    }
  }
}

template <class Format>
__device__ inline HalfGroup widen_group(const FetchedGroup<Format>& fetched, SharedAddress table) {
  const WeightGroup group = unpack_group(fetched);
  HalfGroup out;
#pragma unroll
  for (int i = 0; i < kGroup / 2; ++i) {
    uint32_t bits;
    half2 codes;
    if constexpr (kHasPairedNibbles<Format>) {
      const uint32_t byte_times = kPairBytes << i % 4 * 8, own = table + lane_index() * 4;
      asm("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(__dp4a(fetched.codes.values[i / 4], byte_times, own)));
      codes = reinterpret_cast<const half2&>(bits);
    } else {
      // The last place of 1024 is 1, so a byte planted in its mantissa needs no conversion.
      const uint32_t exponent = 0x64 + threadIdx.y;  // in a register, so that the selector can be a constant
      bits = pick_bytes(group.words[i / 2] ^ 0x80808080, exponent, i % 2 ? 0x4342 : 0x4140);
      codes = __hsub2(reinterpret_cast<const half2&>(bits), __float2half2_rn(1024 + 128));
    }
    const bool is_second = i >= kGroup / 4;
    const half2 scale = __float2half2_rn(Format::kSplitScale && is_second ? group.second : group.first);
    const half2 offset = __float2half2_rn(Format::kSplitOffset && is_second ? group.second_offset : group.offset);
    const half2 pair = Format::kShifted ? __hfma2(codes, scale, offset) : __hmul2(codes, scale);
    out.pairs[i] = reinterpret_cast<const uint32_t&>(pair);
  }
  return out;
}

}  // namespace pflash::gpu
