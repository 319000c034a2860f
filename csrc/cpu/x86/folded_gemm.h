// Prefill's products for the types with kHasScaleTable. Scaling each group's sums takes three or four multiplications
// for every eight of bytes. So a block's scales and offsets are folded into its weights, which are rounded to 8 bits
// with one scale for the block. That leaves one multiplication, by the activations' scale.
#pragma once

#include "cpu/x86/wide_panels.h"

// One block of every row of a panel.
struct FoldedBlock {
  Ints quads[8][kGroup / 4][kIntegerVectors];
  Floats scales[kIntegerVectors];
};

PFLASH_INLINE __m512i in_both_halves(__m512i words) {
  return _mm512_mask_mov_epi16(words, 0xaaaaaaaa, _mm512_slli_epi32(words, 16));
}

template <class Format>
PFLASH_INLINE void fold_block(const PanelGroup* groups, int v, FoldedBlock& out) {
  using namespace format;
  constexpr float kFarthestCode = kIsOneOf<Format, Q4_K>   ? 15
                                  : kIsOneOf<Format, Q5_K> ? 31
                                  : Format::kSplitScale    ? 32
                                                           : 127;
  constexpr int kParts = Format::kSplitScale ? 2 : 1, kQuads = kGroup / 4 / kParts;
  const auto offsets_of = [&](int group) { return Format::kShifted ? groups[group].offsets[0][v] : Floats{}; };
  Floats peak = {};
  PFLASH_UNROLL for (int at = 0; at < 8 * kParts; ++at) {
    const Floats near = offsets_of(at / kParts),
                 far = near + groups[at / kParts].scales[at % kParts][v] * kFarthestCode;
    peak = larger(larger(peak, _mm512_abs_ps(near)), _mm512_abs_ps(far));  // the last keeps NaN
  }
  out.scales[v] = peak / 127.0f;
  const Floats inverse = peak > 0 ? 256.0f * 127 / peak : Floats{};

  // In 16 bits, of which 8 follow the point. Codes carry 128 before and after.
  PFLASH_ROLLED for (int at = 0; at < 8 * kParts; ++at) {
    const int group = at / kParts, part = at % kParts;
    const Ints step = Ints(_mm512_cvtps_epi32(groups[group].scales[part][v] * inverse));
    const Ints start = Ints(_mm512_cvtps_epi32(offsets_of(group) * inverse + 128.5f * 256));
    const __m512i steps = in_both_halves(__m512i(step));
    const __m512i starts = _mm512_sub_epi16(in_both_halves(__m512i(start)), _mm512_slli_epi16(steps, 7));
    const auto folded = [&](__m512i codes) { return _mm512_add_epi16(_mm512_mullo_epi16(codes, steps), starts); };
    PFLASH_UNROLL for (int i = 0; i < kQuads; ++i) {
      const auto codes = __m512i(groups[group].quads[part * kQuads + i][v]);
      const __m512i even = folded(codes & _mm512_set1_epi16(0xff)), odd = folded(_mm512_srli_epi16(codes, 8));
      out.quads[group][part * kQuads + i][v] = Ints(_mm512_srli_epi16(even, 8) | (odd & _mm512_set1_epi16(-256)));
    }
  }
}

inline void folded_tile(const MatmulTask& task, GroupRange range, const FoldedBlock* panel, int token, int output) {
  const QuantGroup* inputs[kIntegerTokens];
  find_tokens(task, range, token, inputs);
  const NextTokens next(task, range, token, output);
  Floats totals[kIntegerTokens][kIntegerVectors];
  PFLASH_UNROLL for (auto& row : totals) row[0] = row[1] = Floats{};
  for (int first = 0; first < range.count; first += 8, ++panel) {
    Floats sums[kIntegerTokens][kIntegerVectors] = {};
    PFLASH_ROLLED for (int group = 0; group < 8; ++group) {
      Ints dots[kIntegerTokens][kIntegerVectors];
      PFLASH_UNROLL for (int t = 0; t < kIntegerTokens; ++t) {
        dots[t][0] = dots[t][1] = splat(inputs[t][first + group].bias);
      }
      next.fetch(first + group);
      add_quads<kGroup / 4>(panel->quads[group], inputs, first + group, 0, dots);
      PFLASH_UNROLL for (int t = 0; t < kIntegerTokens; ++t) {
        const Floats scale = splat(inputs[t][first + group].scale);
        PFLASH_UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
          sums[t][v] = multiply_add(__builtin_convertvector(dots[t][v], Floats), scale, sums[t][v]);
        }
      }
    }
    PFLASH_UNROLL for (int t = 0; t < kIntegerTokens; ++t) {
      PFLASH_UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
        totals[t][v] = multiply_add(sums[t][v], panel->scales[v], totals[t][v]);
      }
    }
    asm("" : "+m"(totals));  // they stay in memory, for the registers are full
  }
  write_tile(task, token, output, totals);
}

template <class Format>
void table_gemm(const MatmulTask& task) {
  const auto pack = [](const Tensor& weights, int first_row, GroupRange range, FoldedBlock* panel) {
    for_panel_blocks<Format>(weights, first_row, range, [panel](const BlockRows& rows, int block, int v) {
      PanelGroup groups[8];
      pack_block<Format>(rows, v, groups);
      fold_block<Format>(groups, v, panel[block]);
    });
  };
  sweep_panels<FoldedBlock, 8>(task, pack, folded_tile);
}
