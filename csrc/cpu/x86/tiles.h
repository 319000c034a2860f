// A long prefill's integer products on AMX, a matrix unit whose registers are tiles of 16 rows. It gives the same exact
// sum for each group as the vector kernel, and they are scaled alike.
#pragma once

constexpr int kTileTokens = 16;
constexpr int kTilesAhead = 4;  // sums take long to come back through memory, so that many are under way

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
  PFLASH_INLINE void multiply(const int8_t* tokens, size_t stride, const Ints* weights, Ints* dots) const {
    asm volatile(
        "tileloadd (%0,%1), %%tmm%c7\n tileloadd (%2,%3), %%tmm%c8\n tilezero %%tmm%c6\n"
        "tdpbssd %%tmm%c8, %%tmm%c7, %%tmm%c6\n tilestored %%tmm%c6, (%4,%5)" ::"r"(tokens),
        "r"(stride), "r"(weights), "r"(kIntegerVectors * sizeof(Ints)), "r"(dots), "r"(sizeof(Ints)), "i"(Tile),
        "i"(4 + Tile % 2), "i"(6 + Tile % 2)
        : "memory");
  }
};

// For 16 tokens and one vector of a panel's outputs. A step is a group, or half of one if its scale is split.
template <bool SplitScale, bool Shifted, bool SplitOffset>
void multiply_tile(const TileUnit& unit, const MatmulTask& task, const PanelGroup* panel, int token, int output,
                   int v) {
  constexpr int kParts = SplitScale ? 2 : 1;
  const int groups = task.weights.columns / kGroup, steps = groups * kParts;
  const QuantGroup* inputs = task.quantised + size_t{1} * token * groups;
  Ints dots[kTilesAhead][kTileTokens];
  Floats sums[kTileTokens][1] = {};
  for (int first = 0; first < steps + kTilesAhead; first += kTilesAhead) {
    const auto take_turn = [&](auto tile) __attribute__((always_inline)) {
      constexpr int kPart = tile % kParts;
      const int step = first + tile, next = first / kParts + tile / kParts, done = next - kTilesAhead / kParts;
      if (first > 0 && done < groups) {
        const QuantGroup* in = inputs + done;
        const Floats scales = panel[done].scales[kPart][v], offsets = panel[done].offsets[kPart][v];
        PFLASH_UNROLL for (int t = 0; t < kTileTokens; ++t, in += groups) {
          asm("" : "+r"(in));  // or the compiler keeps all 16 addresses, on the stack
          add_scaled_dots<Shifted, SplitOffset>(dots[tile][t], scales, offsets, *in, kPart, sums[t][0]);
        }
      }
      if (step >= steps) return;
      unit.multiply<tile>(inputs[next].codes + kPart * kGroup / 2, groups * sizeof(QuantGroup),
                          &panel[next].quads[kPart * kGroup / 8][v], dots[tile]);
    };
    take_turn(std::integral_constant<int, 0>{}), take_turn(std::integral_constant<int, 1>{});
    take_turn(std::integral_constant<int, 2>{}), take_turn(std::integral_constant<int, 3>{});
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
