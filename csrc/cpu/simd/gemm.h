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

// The first `depth` columns of kPanel rows, as [column][row].
template <class Format>
PFLASH_INLINE void pack_floats(const Tensor& weights, int first_row, int depth, float* panel) {
  for (int lane = 0; lane < kPanel; lane += 8) {
    const uint8_t* rows[8];
    find_rows(weights, first_row + lane, rows);
    for (int column = 0; column < depth; column += 8) {
      Eight values[8];
      PFLASH_UNROLL for (int i = 0; i < 8; ++i) values[i] = load_eight<Format>(rows[i], column);
      store_transposed(values, panel + column * kPanel + lane, kPanel);
    }
  }
}

template <class Format>
void float_gemm(const MatmulTask& task) {
  constexpr int kTokens = 6;
  const int depth = task.weights.columns;
  auto* panel = static_cast<float*>(thread_scratch(sizeof(float) * kPanel * depth));
  for (int output = 0; output < task.weights.rows; output += kPanel) {
    pack_floats<Format>(task.weights, output, depth, panel);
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

struct GroupRange {
  int first, count;
};

PFLASH_INLINE const QuantGroup* groups_of(const MatmulTask& task, int token) {
  return task.quantised + size_t{1} * token * (task.weights.columns / kGroup);
}

template <int Count>
PFLASH_INLINE void find_tokens(const MatmulTask& task, GroupRange range, int first,
                               const QuantGroup* (&inputs)[Count]) {
  PFLASH_UNROLL for (int t = 0; t < Count; ++t) {
    inputs[t] = groups_of(task, std::min(first + t, task.in.count - 1)) + range.first;
  }
}

// Each panel of a block fetches two of the next tile's tokens into the L2 cache.
struct NextTokens {
  const QuantGroup* rows[2];

  PFLASH_INLINE NextTokens(const MatmulTask& task, GroupRange range, int token, int output) {
    find_tokens(task, range, token + kIntegerTokens + 2 * output / kIntegerPanel % kIntegerTokens, rows);
  }
  PFLASH_INLINE void fetch(int group) const {
    PFLASH_UNROLL for (const QuantGroup* row : rows) __builtin_prefetch(row + group, 0, 2);
  }
};

template <class Format>
__attribute__((noinline)) void pack_panel(const Tensor& weights, int first_row, GroupRange range, PanelGroup* panel) {
  for (int lane = 0; lane < kIntegerPanel; lane += 8) {
    const uint8_t* rows[8];
    find_rows(weights, first_row + lane, rows);
    for (int index = range.first; index < range.first + range.count; ++index) {
      PanelGroup& packed = panel[index - range.first];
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

// Adds the products of so many quads of one group.
template <int Quads>
PFLASH_INLINE void add_quads(const Ints (&weights)[kGroup / 4][kIntegerVectors], const QuantGroup* const* inputs,
                             int group, int first_quad, Ints (&dots)[kIntegerTokens][kIntegerVectors]) {
  PFLASH_UNROLL for (int quad = first_quad; quad < first_quad + Quads; ++quad) {
    PFLASH_UNROLL for (int t = 0; t < kIntegerTokens; ++t) {
      int32_t four;
      std::memcpy(&four, inputs[t][group].codes + 4 * quad, sizeof(four));
      PFLASH_UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
        dots[t][v] = add_byte_products(dots[t][v], weights[quad][v], splat(four));
      }
    }
  }
}

template <bool SplitScale, bool Shifted, bool SplitOffset>
void integer_tile(const MatmulTask& task, GroupRange range, const PanelGroup* panel, int token, int output) {
  constexpr int kParts = SplitScale ? 2 : 1, kQuads = kGroup / 4 / kParts;
  const QuantGroup* inputs[kIntegerTokens];
  find_tokens(task, range, token, inputs);
  const NextTokens next(task, range, token, output);
  Floats sums[kIntegerTokens][kIntegerVectors] = {};
  for (int index = 0; index < range.count; ++index) {
    const PanelGroup& weights = panel[index];
    next.fetch(index);
    PFLASH_UNROLL for (int part = 0; part < kParts; ++part) {
      Ints dots[kIntegerTokens][kIntegerVectors];
      PFLASH_UNROLL for (int t = 0; t < kIntegerTokens; ++t) {
        const QuantGroup& in = inputs[t][index];
        const int32_t bias = !SplitScale ? in.bias : part == 0 ? in.first_half_bias : in.bias - in.first_half_bias;
        PFLASH_UNROLL for (int v = 0; v < kIntegerVectors; ++v) dots[t][v] = splat(kUnsignedWeights ? bias : 0);
      }
      add_quads<kQuads>(weights.quads, inputs, index, part * kQuads, dots);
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

// Calls visit(task, range) for each block of the weights: the task has only the block's rows, and adds to what the
// ranges before it have written.
template <class Visit>
PFLASH_INLINE void for_each_block(const MatmulTask& whole, int outputs, int groups, Visit visit) {
  for (int output = 0; output < whole.weights.rows; output += outputs) {
    MatmulTask task = rows_of(whole, output, std::min(outputs, whole.weights.rows - output));
    for (int first = 0, all = whole.weights.columns / kGroup; first < all; first += groups, task.write = Write::Add) {
      visit(task, GroupRange{first, std::min(groups, all - first)});
    }
  }
}

// A block of panels stays in the L2 cache for all tokens, and a tile's tokens in the L1 cache for all panels. A panel
// is a run of `Piece`s of so many groups.
template <class Piece, int PieceGroups>
__attribute__((noinline)) void sweep_panels(const MatmulTask& whole,
                                            void (*pack)(const Tensor&, int, GroupRange, Piece*),
                                            void (*tile)(const MatmulTask&, GroupRange, const Piece*, int, int)) {
  constexpr int kPanels = 4, kGroups = 64;
  const int pieces = std::min(kGroups, whole.weights.columns / kGroup) / PieceGroups;
  auto* panels = static_cast<Piece*>(thread_scratch(kPanels * pieces * sizeof(Piece)));
  const auto panel_of = [&](int output) { return panels + output / kIntegerPanel * pieces; };
  for_each_block(whole, kPanels * kIntegerPanel, kGroups, [&](const MatmulTask& task, GroupRange range) {
    for (int output = 0; output < task.weights.rows; output += kIntegerPanel) {
      pack(task.weights, output, range, panel_of(output));
    }
    for (int token = 0; token < task.in.count; token += kIntegerTokens) {
      for (int output = 0; output < task.weights.rows; output += kIntegerPanel) {
        tile(task, range, panel_of(output), token, output);
      }
    }
  });
}

template <class Format>
void integer_gemm(const MatmulTask& task) {
  sweep_panels<PanelGroup, 1>(task, pack_panel<Format>,
                              integer_tile<Format::kSplitScale, Format::kShifted, Format::kSplitOffset>);
}
