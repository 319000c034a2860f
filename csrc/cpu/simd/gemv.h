// Matrix products for decode, which wait on memory. One core fetches faster from several distant streams than from one,
// so a task's rows are walked as kStreams runs side by side.
#pragma once

#include "cpu/simd/unpack.h"

constexpr int kStreams = 4;
constexpr int kPrefetchBytes = 1024;

template <class Format>
PFLASH_INLINE void prefetch_block(const uint8_t* block) {
  PFLASH_UNROLL for (int at = 0; at < Format::kBytes; at += 64) __builtin_prefetch(block + at);
}

// `dot(rows, token, sums)` multiplies one row of each stream with a token.
template <class Dot>
PFLASH_INLINE void for_row_streams(const MatmulTask& task, Dot dot) {
  const int count = task.weights.rows, run = ceil_div(count, kStreams);
  const size_t bytes = row_bytes(task.weights.type, task.weights.columns);
  for (int row = 0; row < run; ++row) {
    const uint8_t* rows[kStreams];
    for (int s = 0; s < kStreams; ++s) rows[s] = task.weights.data + std::min(row + s * run, count - 1) * bytes;
    for (int token = 0; token < task.in.count; ++token) {
      float sums[kStreams];
      dot(task, rows, token, sums);
      for (int s = 0; s < kStreams && row + s * run < count; ++s) {
        float& out = task.out.row<float>(token)[row + s * run];
        const float sum = sums[s] * task.weights.scale;
        out = task.write == Write::Add ? out + sum : sum;
      }
    }
  }
}

template <class Format>
void float_dots(const MatmulTask& task, const uint8_t* const* rows, int token, float* out) {
  const float* in = task.in.row<float>(token);
  Eight sums[kStreams] = {};
  for (int column = 0; column < task.weights.columns; column += 8) {
    const Eight values = load_eight<format::F32>(reinterpret_cast<const uint8_t*>(in), column);
    PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) {
      __builtin_prefetch(rows[s] + column * Format::kBytes / Format::kValues + kPrefetchBytes);
      sums[s] = add_products(sums[s], load_eight<Format>(rows[s], column), values);
    }
  }
  PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) out[s] = lane_sum(sums[s]);
}

template <class Format>
PFLASH_INLINE void add_group_dot(const WeightGroup& group, const QuantGroup& in, Eight& sums, float& offsets) {
  const Eight dots = quad_dots<!Format::kShifted>(group.codes, load_bytes(in.codes));  // shifted codes start at zero
  const Eight scales = Format::kSplitScale ? splat_halves(group.first, group.second) : splat_eight(group.first);
  sums = add_products(sums, dots, scales * in.scale);
  if (Format::kSplitOffset) offsets += (group.offset - group.second_offset) * first_half_total(in);
  if (Format::kShifted) offsets += (Format::kSplitOffset ? group.second_offset : group.offset) * in.total;
}

template <class Format>
void integer_dots(const MatmulTask& task, const uint8_t* const* rows, int token, float* out) {
  const int blocks = task.weights.columns / Format::kValues;
  const QuantGroup* in = task.quantised + size_t{1} * token * blocks * Format::kGroups;
  Eight sums[kStreams] = {};
  float offsets[kStreams] = {};
  for (int block = 0; block < blocks; ++block, in += Format::kGroups) {
    PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) {
      const uint8_t* bytes = rows[s] + block * Format::kBytes;
      prefetch_block<Format>(bytes + kPrefetchBytes);
      if constexpr (Format::kCodebook) {  // unrolling these gains little, and takes long to compile
        PFLASH_ROLLED for (int i = 0; i < Format::kGroups; ++i)
            add_group_dot<Format>(unpack_group<Format>(bytes, i), in[i], sums[s], offsets[s]);
      } else {
        PFLASH_UNROLL for (int i = 0; i < Format::kGroups; ++i)
            add_group_dot<Format>(unpack_group<Format>(bytes, i), in[i], sums[s], offsets[s]);
      }
    }
  }
  PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) out[s] = lane_sum(sums[s]) + offsets[s];
}
