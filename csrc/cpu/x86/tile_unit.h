// AMX, a matrix unit with eight registers of 16 rows of 64 bytes. Only one of these may live on a thread at a time.
#pragma once

struct Tile {
  Ints rows[16];
};

// Sums 2 x 2 tiles of products of BF16 numbers. Registers 0 to 3 hold the sums, 4 and 5 tokens, and 6 and 7 weights.
class TileUnit {
 public:
  TileUnit() {
    struct alignas(64) {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  TileUnit(const TileUnit&) = delete;
  ~TileUnit() { asm volatile("tilerelease"); }

  PFLASH_INLINE void clear() const {
    asm volatile("tilezero %tmm0\n tilezero %tmm1\n tilezero %tmm2\n tilezero %tmm3");
  }

  // A row of `tokens` is 32 columns of a token. A row of `weights` is two columns of 16 outputs.
  PFLASH_INLINE void add_products(const Tile (&tokens)[2], const Tile (&weights)[2]) const {
    asm volatile(
        "tileloadd (%0,%2), %%tmm4\n"
        "tileloaddt1 (%1,%2), %%tmm6\n"
        "tdpbf16ps %%tmm6, %%tmm4, %%tmm0\n"
        "tileloaddt1 1024(%1,%2), %%tmm7\n"
        "tdpbf16ps %%tmm7, %%tmm4, %%tmm1\n"
        "tileloadd 1024(%0,%2), %%tmm5\n"
        "tdpbf16ps %%tmm6, %%tmm5, %%tmm2\n"
        "tdpbf16ps %%tmm7, %%tmm5, %%tmm3" ::"r"(tokens),
        "r"(weights), "r"(sizeof(Ints))
        : "memory");
  }

  PFLASH_INLINE void store(Floats (&sums)[2][16][2]) const {
    asm volatile(
        "tilestored %%tmm0, (%0,%1)\n"
        "tilestored %%tmm1, 64(%0,%1)\n"
        "tilestored %%tmm2, 2048(%0,%1)\n"
        "tilestored %%tmm3, 2112(%0,%1)" ::"r"(sums),
        "r"(sizeof(sums[0][0]))
        : "memory");
  }
};

// The 16 numbers of `low`, then those of `high`. Every CPU with AMX has this instruction.
PFLASH_INLINE __m512i to_bf16(Floats low, Floats high) {
  __m512i both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(low), "v"(high));
  return both;
}
