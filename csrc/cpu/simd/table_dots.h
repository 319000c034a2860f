// The products for the types with kHasScaleTable, a group at a time.
#pragma once

#include "cpu/simd/gemm.h"
#include "cpu/simd/gemv.h"

// Eight scales and then any offsets; or for Q6_K, the scales of 16 half groups.
template <class Format>
PFLASH_INLINE void store_scale_table(const uint8_t* block, float* table) {
  const auto& header = *reinterpret_cast<const typename Format::Header*>(block + Format::kHeaderAt);
  if constexpr (Format::kSplitScale) {
    uint64_t factors[2];
    std::memcpy(factors, header.factors, sizeof(factors));
    PFLASH_UNROLL for (int i = 0; i < 2; ++i) store_scaled(factors[i], widen_half(header.scale), table + 8 * i);
  } else if constexpr (!Format::kShifted) {
    uint64_t low = header.low_bits, high = header.scale_and_high_bits >> 16;  // each field moves to its own byte
    low = (low | low << 16) & 0x0000ffff0000ffff, high = (high | high << 24) & 0x000000ff000000ff;
    low = (low | low << 8) & 0x00ff00ff00ff00ff, high = (high | high << 12) & 0x000f000f000f000f;
    low = (low | low << 4) & 0x0f0f0f0f0f0f0f0f, high = (high | high << 6) & 0x0303030303030303;
    const uint64_t less_32 = ((low | high << 4) + 0x6060606060606060) ^ 0x8080808080808080;
    store_scaled(less_32, widen_half(header.scale_and_high_bits), table);
  } else {
    store_scaled(header.four_scales(0) | uint64_t{header.four_scales(4)} << 32, widen_half(header.halves), table);
    store_scaled(header.four_minimums(0) | uint64_t{header.four_minimums(4)} << 32, -widen_half(header.halves >> 16),
                 table + 8);
  }
}

// What a block's scales and offsets are multiplied with, for each of its groups or half groups.
struct alignas(32) BlockInputs {
  float scales[16], totals[16];
};

// Scales and offsets are applied eight at a time, so that a group costs little more than its products. Q6_K's codes
// are taken without their shift of 32, which becomes an offset.
template <class Format>
struct TableDots {
  static constexpr bool kInHalves = Format::kSplitScale, kHasOffsets = kInHalves || Format::kShifted;
  BlockInputs* inputs;  // [token][block]

  PFLASH_INLINE explicit TableDots(const MatmulTask& task) {
    const int groups = task.in.count * (task.weights.columns / kGroup);
    inputs = static_cast<BlockInputs*>(thread_scratch(groups / 8 * sizeof(BlockInputs)));
    for (int index = 0; index < groups; ++index) {
      const QuantGroup& in = task.quantised[index];
      float *scales = inputs[index / 8].scales, *totals = inputs[index / 8].totals;
      const int at = index % 8 << kInHalves;
      scales[at] = scales[at + kInHalves] = in.scale;
      totals[at] = kInHalves ? -32 * first_half_total(in) : in.total;
      if (kInHalves) totals[at + 1] = -32 * in.total - totals[at];
    }
  }

  PFLASH_INLINE static Eight eight(const float* values, int at) {
    return load_eight<format::F32>(reinterpret_cast<const uint8_t*>(values), at);
  }

  PFLASH_INLINE static void add_block(const uint8_t* bytes, const QuantGroup* in, const BlockInputs& factors,
                                      Eight (&sums)[2]) {
    alignas(32) float table[16], scales[16];
    store_scale_table<Format>(bytes, table);
    PFLASH_UNROLL for (int at = 0; at <= 8 * kInHalves; at += 8) {
      const Eight scaled = add_products(splat_eight(-0.0f), eight(table, at), eight(factors.scales, at));
      std::memcpy(scales + at, &scaled, sizeof(scaled));
      if (kHasOffsets) sums[0] = add_products(sums[0], eight(table, kInHalves ? at : 8), eight(factors.totals, at));
    }
    asm("" : "+m"(scales));  // loads are cheaper than shuffles
    PFLASH_UNROLL for (int i = 0; i < 8; ++i) {
      const Bytes codes = subtract(unpack_group<Format>(bytes, i).codes, splat_bytes(kInHalves ? -32 : 0));
      const Eight scale = kInHalves ? splat_halves(scales[2 * i], scales[2 * i + 1]) : splat_eight(scales[i]);
      sums[i % 2] = add_products(sums[i % 2], quad_dots<!kHasOffsets>(codes, load_bytes(in[i].codes)), scale);
    }
  }

  PFLASH_INLINE void operator()(const MatmulTask& task, const uint8_t* const* rows, int token, float* out) const {
    const int blocks = task.weights.columns / Format::kValues;
    Eight sums[kStreams][2] = {};
    for (int block = 0; block < blocks; ++block) {
      const size_t index = size_t{1} * token * blocks + block;
      PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) {
        const uint8_t* bytes = rows[s] + block * Format::kBytes;
        prefetch_block<Format>(bytes + kPrefetchBytes);
        add_block(bytes, task.quantised + 8 * index, inputs[index], sums[s]);
      }
    }
    PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) out[s] =
        lane_sum(add_products(sums[s][0], sums[s][1], splat_eight(1)));
  }
};

template <class Format>
void table_gemm(const MatmulTask& task) {
  integer_gemm<Format>(task);
}
