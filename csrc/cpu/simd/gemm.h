// Blocked matrix products for prefill. A few weight rows are unpacked and transposed into a panel, so that each lane
// owns one output, and the panel is then swept over all tokens.
#pragma once

#include "cpu/simd/unpack.h"

// Tiles at an edge repeat the last row or token, and the surplus is dropped on the way out.
template <int Count>
PFLASH_INLINE void find_rows(const Tensor& weights, int first, const uint8_t* (&rows)[Count]) {
  const size_t bytes = row_bytes(weights.type, weights.columns);
  for (int i = 0; i < Count; ++i) rows[i] = weights.data + std::min(first + i, weights.rows - 1) * bytes;
}

template <int Tokens, int Vectors>
PFLASH_INLINE void write_tile(const MatmulTask& task, int token, int output, const Floats (&sums)[Tokens][Vectors]) {
  PFLASH_UNROLL for (int t = 0; t < Tokens; ++t) {
    if (token + t >= task.out.count) continue;
    PFLASH_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* out = task.out.row<float>(token + t) + output + v * kLanes;
      const int left = task.out.width - output - v * kLanes;
      const Floats sum = sums[t][v] * task.weights.scale;
      if (left >= kLanes) {
        store(out, task.write == Write::Add ? load(out) + sum : sum);
      } else {
        for (int lane = 0; lane < left; ++lane)
          out[lane] = task.write == Write::Add ? out[lane] + sum[lane] : sum[lane];
      }
    }
  }
}

template <class Format>
void float_gemm(const MatmulTask& task) {
  constexpr int kTokens = 6;
  const int depth = task.weights.columns;
  auto* panel = static_cast<float*>(thread_scratch(sizeof(float) * kPanel * depth));
  for (int output = 0; output < task.weights.rows; output += kPanel) {
    for (int lane = 0; lane < kPanel; lane += 8) {
      const uint8_t* rows[8];
      find_rows(task.weights, output + lane, rows);
      for (int column = 0; column < depth; column += 8) {
        Eight values[8];
        PFLASH_UNROLL for (int i = 0; i < 8; ++i) values[i] = load_eight<Format>(rows[i], column);
        store_transposed(values, panel + column * kPanel + lane, kPanel);
      }
    }
    for (int token = 0; token < task.in.count; token += kTokens) {
      const float* inputs[kTokens];
      for (int t = 0; t < kTokens; ++t) inputs[t] = task.in.row<float>(std::min(token + t, task.in.count - 1));
      Floats sums[kTokens][2] = {};
      add_outer_products(reinterpret_cast<const Floats*>(panel), depth, inputs, 1, sums);
      write_tile(task, token, output, sums);
    }
  }
}

constexpr int kIntegerPanel = kIntegerVectors * kLanes;

// One group of every row of a panel.
struct PanelGroup {
  Ints quads[kGroup / 4][kIntegerVectors];  // four consecutive codes per lane
  Floats scales[2][kIntegerVectors], offsets[2][kIntegerVectors];
};

template <class Format>
void pack_panel(const Tensor& weights, int first_row, PanelGroup* panel) {
  for (int lane = 0; lane < kIntegerPanel; lane += 8) {
    const uint8_t* rows[8];
    find_rows(weights, first_row + lane, rows);
    for (int index = 0; index < weights.columns / kGroup; ++index) {
      PanelGroup& packed = panel[index];
      Eight codes[8];
      PFLASH_ROLLED for (int i = 0; i < 8; ++i) {
        const WeightGroup group =
            unpack_group<Format>(rows[i] + index / Format::kGroups * Format::kBytes, index % Format::kGroups);
        codes[i] = as_words(kUnsignedWeights ? group.codes ^ splat_bytes(-128) : group.codes);
        reinterpret_cast<float*>(packed.scales[0])[lane + i] = group.first;
        if (Format::kSplitScale) reinterpret_cast<float*>(packed.scales[1])[lane + i] = group.second;
        if (Format::kShifted) reinterpret_cast<float*>(packed.offsets[0])[lane + i] = group.offset;
        if (Format::kSplitOffset) reinterpret_cast<float*>(packed.offsets[1])[lane + i] = group.second_offset;
      }
      store_transposed(codes, reinterpret_cast<float*>(packed.quads) + lane, kIntegerPanel);
    }
  }
}

template <bool SplitScale, bool Shifted, bool SplitOffset>
void integer_tile(const MatmulTask& task, const PanelGroup* panel, int token, int output) {
  constexpr int kParts = SplitScale ? 2 : 1, kQuads = kGroup / 4 / kParts;
  const int groups = task.weights.columns / kGroup;
  const QuantGroup* inputs[kIntegerTokens];
  for (int t = 0; t < kIntegerTokens; ++t) {
    inputs[t] = task.quantised + size_t{1} * std::min(token + t, task.in.count - 1) * groups;
  }

  Floats sums[kIntegerTokens][kIntegerVectors] = {};
  for (int index = 0; index < groups; ++index) {
    const PanelGroup& weights = panel[index];
    PFLASH_UNROLL for (int part = 0; part < kParts; ++part) {
      Ints dots[kIntegerTokens][kIntegerVectors];
      PFLASH_UNROLL for (int t = 0; t < kIntegerTokens; ++t) {
        const QuantGroup& in = inputs[t][index];
        const int32_t bias = !SplitScale ? in.bias : part == 0 ? in.first_half_bias : in.bias - in.first_half_bias;
        PFLASH_UNROLL for (int v = 0; v < kIntegerVectors; ++v) dots[t][v] = splat(kUnsignedWeights ? bias : 0);
      }
      PFLASH_UNROLL for (int step = 0; step < kQuads; ++step) {
        const int quad = part * kQuads + step;
        PFLASH_UNROLL for (int t = 0; t < kIntegerTokens; ++t) {
          int32_t four;
          std::memcpy(&four, inputs[t][index].codes + 4 * quad, sizeof(four));
          PFLASH_UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
            dots[t][v] = add_byte_products(dots[t][v], weights.quads[quad][v], splat(four));
          }
        }
      }
      PFLASH_UNROLL for (int t = 0; t < kIntegerTokens; ++t) {
        const QuantGroup& in = inputs[t][index];
        const float total = !SplitOffset ? in.total
                            : part == 0  ? first_half_total(in)
                                         : in.total - first_half_total(in);
        PFLASH_UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
          const Floats dot = __builtin_convertvector(dots[t][v], Floats);
          sums[t][v] = multiply_add(dot, weights.scales[part][v] * in.scale, sums[t][v]);
          if (Shifted && (part == 0 || SplitOffset)) {
            sums[t][v] = multiply_add(weights.offsets[part][v], splat(total), sums[t][v]);
          }
        }
      }
    }
  }
  write_tile(task, token, output, sums);
}

template <class Format>
void integer_gemm(const MatmulTask& task) {
  auto* panel = static_cast<PanelGroup*>(thread_scratch(task.weights.columns / kGroup * sizeof(PanelGroup)));
  for (int output = 0; output < task.weights.rows; output += kIntegerPanel) {
    pack_panel<Format>(task.weights, output, panel);
    for (int token = 0; token < task.in.count; token += kIntegerTokens) {
      integer_tile<Format::kSplitScale, Format::kShifted, Format::kSplitOffset>(task, panel, token, output);
    }
  }
}
