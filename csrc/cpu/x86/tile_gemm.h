// Prefill's quantised products on AMX. Scaling the sums of each group would take longer than the products, so both
// sides are scaled beforehand and rounded to BF16, which moves them less than half as far as 8-bit activations do.
#pragma once

#include "cpu/x86/tile_unit.h"

constexpr int kTileTokens = 32;
constexpr int kTileOutputs = 256, kTileGroups = 32;  // a block of weights, which stays in the L2 cache

using TilePair = Tile[2];

template <bool SplitScale, bool Shifted, bool SplitOffset>
void widen_panel(const PanelGroup* panel, int groups, TilePair* out) {
  constexpr Ints kCount{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto in_turns = __m512i(kCount * 0x10001 + 0x100000);
  for (int index = 0; index < groups; ++index) {
    const PanelGroup& in = panel[index];
    PFLASH_UNROLL for (int at = 0; at < 2 * kGroup / 4; ++at) {
      const int quad = at / 2, v = at % 2, part = quad / 4;
      const Floats scales = in.scales[SplitScale ? part : 0][v];
      const Floats offsets = Shifted ? in.offsets[SplitOffset ? part : 0][v] : Floats{};
      const __m512i codes = __m512i(in.quads[quad][v]) ^ _mm512_set1_epi8(-128);
      Floats values[4];
      PFLASH_UNROLL for (int i = 0; i < 4; ++i) {
        const __m512i code = _mm512_srai_epi32(_mm512_slli_epi32(codes, 24 - 8 * i), 24);
        values[i] = multiply_add(_mm512_cvtepi32_ps(code), scales, offsets);
      }
      out[index][v].rows[2 * quad] = Ints(_mm512_permutexvar_epi16(in_turns, to_bf16(values[0], values[1])));
      out[index][v].rows[2 * quad + 1] = Ints(_mm512_permutexvar_epi16(in_turns, to_bf16(values[2], values[3])));
    }
  }
}

inline void widen_tokens(const MatmulTask& task, GroupRange range, int first_token, TilePair* out) {
  for (int t = 0; t < std::min(kTileTokens, task.in.count - first_token); ++t) {
    const QuantGroup* in = groups_of(task, first_token + t) + range.first;
    for (int index = 0; index < range.count; ++index) {
      const auto half = [&](int at) {
        const __m128i codes = _mm_load_si128(reinterpret_cast<const __m128i*>(in[index].codes + at));
        return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes)) * in[index].scale;
      };
      out[index][t / 16].rows[t % 16] = Ints(to_bf16(half(0), half(16)));
    }
  }
}

// Rows past the last token hold whatever was there, and their sums are dropped.
inline void sweep_tiles(const TileUnit& unit, const MatmulTask& task, GroupRange range, const TilePair* weights,
                        TilePair* tokens) {
  const int panels = ceil_div(task.weights.rows, kIntegerPanel), share = ceil_div(kTileTokens, panels);
  for (int token = 0; token < task.in.count; token += kTileTokens) {
    widen_tokens(task, range, token, tokens);
    for (int panel = 0; panel < panels; ++panel) {
      const int next = token + kTileTokens + panel * share, next_end = std::min(next + share, task.in.count);
      unit.clear();
      for (int index = 0; index < range.count; ++index) {
        unit.add_products(tokens[index], weights[panel * range.count + index]);
        // The next tokens and these outputs are fetched while the unit works.
        for (int t = next; t < next_end; ++t) __builtin_prefetch(groups_of(task, t) + range.first + index, 0, 2);
        if (index < kTileTokens && token + index < task.in.count) {
          const float* out = task.out.row<float>(token + index) + panel * kIntegerPanel;
          __builtin_prefetch(out, 0, 2), __builtin_prefetch(out + kLanes, 0, 2);
        }
      }
      Floats sums[2][16][2];
      unit.store(sums);
      for (int half = 0; half < 2; ++half) write_tile(task, token + 16 * half, panel * kIntegerPanel, sums[half]);
    }
  }
}

template <class Format>
void tile_gemm(const MatmulTask& whole) {
  const int groups = std::min(kTileGroups, whole.weights.columns / kGroup);
  const int pairs = (kTileOutputs / kIntegerPanel + 1) * groups;
  auto* tokens = static_cast<TilePair*>(thread_scratch(pairs * sizeof(TilePair) + groups * sizeof(PanelGroup)));
  TilePair* weights = tokens + groups;
  auto* panel = reinterpret_cast<PanelGroup*>(tokens + pairs);
  const TileUnit unit;
  for_each_block(whole, kTileOutputs, kTileGroups, [&](const MatmulTask& task, GroupRange range) {
    for (int output = 0; output < task.weights.rows; output += kIntegerPanel) {
      if constexpr (kHasScaleTable<Format>) {
        for_panel_blocks<Format>(task.weights, output, range, [panel](const BlockRows& rows, int block, int v) {
          pack_block<Format>(rows, v, panel + 8 * block);
        });
      } else {
        pack_panel<Format>(task.weights, output, range, panel);
      }
      widen_panel<Format::kSplitScale, Format::kShifted, Format::kSplitOffset>(
          panel, range.count, weights + output / kIntegerPanel * range.count);
    }
    sweep_tiles(unit, task, range, weights, tokens);
  });
}

class TileKernels final : public SimdKernels {
 public:
  const char* name() const override { return "amx"; }

  void matmul(const MatmulTask& task) const override {
    if (task.phase == Phase::Decode || !is_quantised(task.weights.type)) return SimdKernels::matmul(task);
    with_format(task.weights.type, [&](auto format) {
      if constexpr (decltype(format)::kQuantised) tile_gemm<decltype(format)>(task);
    });
  }
};
