// A long prefill's integer products on AMX, a matrix unit whose registers are tiles of 16 rows. It gives the same exact
// sum for each group as the vector kernel, and they are scaled alike.
#pragma once

constexpr int kTileTokens = 16;
constexpr int kSumTiles = 4;

// Tiles 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 weights.
class TileUnit {
 public:
  explicit TileUnit(int depth) {
    struct alignas(64) {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.row_bytes[tile] = tile / 2 == 2 ? depth : sizeof(Ints);
      shapes.rows[tile] = tile / 2 == 3 ? depth / 4 : kTileTokens;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  TileUnit(const TileUnit&) = delete;
  ~TileUnit() { asm volatile("tilerelease"); }

  template <int Tile>
  PFLASH_INLINE void multiply(const int8_t* tokens, size_t stride, const Ints* weights) const {
    asm volatile(
        "tileloadd (%0,%1), %%tmm%c5\n tileloadd (%2,%3), %%tmm%c6\n tilezero %%tmm%c4\n tdpbssd %%tmm%c6, %%tmm%c5, "
        "%%tmm%c4" ::"r"(tokens),
        "r"(stride), "r"(weights), "r"(kIntegerVectors * sizeof(Ints)), "i"(Tile), "i"(4 + Tile % 2), "i"(6 + Tile % 2)
        : "memory");
  }
  template <int Tile>
  PFLASH_INLINE void store(Ints* dots) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(dots), "r"(sizeof(Ints)), "i"(Tile) : "memory");
  }
};

template <class Visit>
PFLASH_INLINE void for_sum_tiles(Visit visit) {
  visit(std::integral_constant<int, 0>{}), visit(std::integral_constant<int, 1>{});
  visit(std::integral_constant<int, 2>{}), visit(std::integral_constant<int, 3>{});
}

// For 16 tokens and one vector of a panel's outputs. A tile takes a group, or half of one if its scale is split. Loads
// wait for earlier tiles to be stored, so four are stored together, after the last four have been scaled.
template <bool SplitScale, bool Shifted, bool SplitOffset>
void multiply_tile(const TileUnit& unit, const MatmulTask& task, const PanelGroup* panel, int token, int output,
                   int v) {
  constexpr int kParts = SplitScale ? 2 : 1, kGroupsAtOnce = kSumTiles / kParts;
  const int groups = task.weights.columns / kGroup;
  const QuantGroup* inputs = task.quantised + size_t{1} * token * groups;
  Ints dots[kSumTiles][kTileTokens];
  Floats sums[kTileTokens][1] = {};
  for (int first = 0; first < groups + kGroupsAtOnce; first += kGroupsAtOnce) {
    for_sum_tiles([&](auto tile) __attribute__((always_inline)) {
      const int group = first + tile / kParts, part = tile % kParts;
      if (group >= groups) return;
      unit.multiply<tile>(inputs[group].codes + part * kGroup / 2, groups * sizeof(QuantGroup),
                          &panel[group].quads[part * kGroup / 8][v]);
    });
    for_sum_tiles([&](auto tile) __attribute__((always_inline)) {
      const int group = first - kGroupsAtOnce + tile / kParts, part = tile % kParts;
      if (group < 0 || group >= groups) return;
      const QuantGroup* in = inputs + group;
      const Floats scales = panel[group].scales[part][v], offsets = panel[group].offsets[part][v];
      PFLASH_UNROLL for (int t = 0; t < kTileTokens; ++t, in += groups) {
        asm("" : "+r"(in));  // or the compiler keeps all 16 addresses, on the stack
        add_scaled_dots<Shifted, SplitOffset>(dots[tile][t], scales, offsets, *in, part, sums[t][0]);
      }
    });
    if (first < groups) for_sum_tiles([&](auto tile) __attribute__((always_inline)) { unit.store<tile>(dots[tile]); });
  }
  write_tile(task, token, output + v * kLanes, sums);
}

// Tokens that do not fill a tile go to the vector kernel.
template <bool SplitScale, bool Shifted, bool SplitOffset>
void sweep_with_tiles(const MatmulTask& task, PanelGroup* panel, int output) {
  const int end = task.in.count / kTileTokens * kTileTokens;
  for (int token = end; token < task.in.count; token += kIntegerTokens)
    integer_tile<SplitScale, Shifted, SplitOffset>(task, panel, token, output);
  if (end == 0) return;
  for (int index = 0; index < task.weights.columns / kGroup; ++index) {
    for (auto& quad : panel[index].quads) {
      for (Ints& codes : quad) codes ^= splat(static_cast<int32_t>(0x80808080));  // signed again
    }
  }
  const TileUnit unit(SplitScale ? kGroup / 2 : kGroup);
  for (int token = 0; token < end; token += kTileTokens) {
    for (int v = 0; v < kIntegerVectors; ++v)
      multiply_tile<SplitScale, Shifted, SplitOffset>(unit, task, panel, token, output, v);
  }
}

class TileKernels final : public SimdKernels {
 public:
  const char* name() const override { return "amx"; }

  void matmul(const MatmulTask& task) const override {
    if (task.phase == Phase::Decode || !is_quantised(task.weights.type)) return SimdKernels::matmul(task);
    with_format(task.weights.type, [&](auto format) {
      using Format = decltype(format);
      if constexpr (Format::kQuantised) {
        integer_gemm<Format>(task, sweep_with_tiles<Format::kSplitScale, Format::kShifted, Format::kSplitOffset>);
      }
    });
  }
};
