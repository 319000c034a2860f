// Packs panels of the types with kHasScaleTable a whole block at a time, where `pack_panel` takes a group.
#pragma once

#include "cpu/simd/gemm.h"
#include "cpu/x86/wide_table_dots.h"

PFLASH_INLINE void transpose(__m512i (&rows)[16]) {
  __m512i mixed[16];
  PFLASH_UNROLL for (int i = 0; i < 16; i += 2) {
    mixed[i] = _mm512_unpacklo_epi32(rows[i], rows[i + 1]), mixed[i + 1] = _mm512_unpackhi_epi32(rows[i], rows[i + 1]);
  }
  PFLASH_UNROLL for (int i = 0; i < 16; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    rows[i] = _mm512_unpacklo_epi64(mixed[from], mixed[from + 2]);
    rows[i + 1] = _mm512_unpackhi_epi64(mixed[from], mixed[from + 2]);
  }
  PFLASH_UNROLL for (int i = 0; i < 8; ++i) {
    const int at = i / 4 * 8 + i % 4;
    mixed[at] = _mm512_shuffle_i32x4(rows[at], rows[at + 4], 0x88);
    mixed[at + 4] = _mm512_shuffle_i32x4(rows[at], rows[at + 4], 0xdd);
  }
  PFLASH_UNROLL for (int i = 0; i < 8; ++i) {
    rows[i] = _mm512_shuffle_i32x4(mixed[i], mixed[i + 8], 0x88);
    rows[i + 8] = _mm512_shuffle_i32x4(mixed[i], mixed[i + 8], 0xdd);
  }
}

using BlockRows = const uint8_t* [kLanes];

// One block of each row goes to vector `v` of eight groups.
template <class Format>
__attribute__((noinline)) void pack_block(const BlockRows& rows, int v, PanelGroup* groups) {
  constexpr int kMissing = Format::kShifted ? 128 : Format::kSplitScale ? 96 : 0;  // of the 128 that a panel's carry
  __m512i words[16];
  PFLASH_UNROLL for (int vector = 0; vector < 4; ++vector) {
    PFLASH_UNROLL for (int row = 0; row < 16; ++row) words[row] = block_codes<Format>(rows[row], vector);
    transpose(words);
    PFLASH_UNROLL for (int i = 0; i < 16; ++i) {
      const int half = half_group_in<Format>(vector, i / 4);
      groups[half / 2].quads[half % 2 * 4 + i % 4][v] =
          Ints(_mm512_add_epi8(words[i], _mm512_set1_epi8(static_cast<char>(kMissing))));
    }
  }
  PFLASH_UNROLL for (int row = 0; row < 16; ++row) words[row] = __m512i(block_table<Format>(rows[row]));
  transpose(words);
  PFLASH_UNROLL for (int i = 0; i < 8; ++i) {
    if constexpr (Format::kSplitScale) {
      groups[i].scales[0][v] = Floats(words[2 * i]), groups[i].scales[1][v] = Floats(words[2 * i + 1]);
    } else if constexpr (Format::kShifted) {
      groups[i].scales[0][v] = Floats(words[i]) / 16, groups[i].offsets[0][v] = Floats(words[8 + i]) / -16;
    } else {
      groups[i].scales[0][v] = Floats(words[i]);
    }
  }
}

// Calls visit(rows, block, v) for each block of the range, and each vector of the panel.
template <class Format, class Visit>
PFLASH_INLINE void for_panel_blocks(const Tensor& weights, int first_row, GroupRange range, Visit visit) {
  const size_t next = kLanes * row_bytes(weights.type, weights.columns);
  PFLASH_ROLLED for (int v = 0; v < kIntegerVectors; ++v) {
    BlockRows starts, rows;
    find_rows(weights, first_row + v * kLanes, starts);
    for (int block = 0; block < range.count / 8; ++block) {
      PFLASH_ROLLED for (int row = 0; row < kLanes; ++row) {
        rows[row] = starts[row] + (range.first / 8 + block) * Format::kBytes;
        prefetch_block<Format>(rows[row] + next);
      }
      visit(rows, block, v);
    }
  }
}
