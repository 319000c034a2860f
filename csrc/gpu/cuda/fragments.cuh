// Tensor-core primitives for sm_80 and later: 16 x 16 x 16 products per warp, fed from tiles in shared memory.
#pragma once

#include "gpu/lanes.cuh"

namespace pflash::gpu {

constexpr int kWave = kWarp, kTileRows = 64;

__device__ inline bool any_in_wave(bool condition) { return __any_sync(~0u, condition); }

struct OperandA {
  uint32_t pairs[4];
};

struct OperandB {
  uint32_t pairs[4];
};

// A lane holds 8 elements, in one row per side. Elements 2i and 2i + 1 are neighbours in a row.
struct Accumulator {
  static constexpr int kElements = 8, kSides = 2;
  float values[kElements];

  __device__ float& operator[](int element) { return values[element]; }
  __device__ static constexpr int side(int element) { return element / 2 % 2; }
  __device__ static int side_row(int side) { return lane_index() / 4 + side * 8; }
  __device__ static int row(int element) { return side_row(side(element)); }
  __device__ static constexpr int column_step(int element) { return element / 4 * 8 + element % 2; }
  __device__ static int column(int element) { return lane_index() % 4 * 2 + column_step(element); }

  // Over the lanes that share a row.
  template <class Combine>
  __device__ static float reduce_row(float value, Combine combine) {
    return reduce_lanes<4>(value, combine);
  }

  __device__ OperandA operand() const {
    return {{pack_pair(values[0], values[1]), pack_pair(values[2], values[3]), pack_pair(values[4], values[5]),
             pack_pair(values[6], values[7])}};
  }

  // For the first or the second eight columns.
  __device__ void add_half_product(int part, const OperandA& a, uint32_t b_low, uint32_t b_high) {
    float* sums = values + 4 * part;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b_low), "r"(b_high));
  }

  __device__ void add_product(const OperandA& a, const OperandB& b) {
#pragma unroll
    for (int part = 0; part < 2; ++part) add_half_product(part, a, b.pairs[2 * part], b.pairs[2 * part + 1]);
  }

  // Element (r, c) goes to out[c * stride + r], for c in [first_column, end_column).
  __device__ void store_transposed(half* out, ptrdiff_t stride, int first_column, int end_column) const {
    const OperandA rounded = operand();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t pair;
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(rounded.pairs[i]));
      const int line = i / 2 * 8 + lane_index() / 4;
      if (line < first_column || line >= end_column) continue;
      *reinterpret_cast<uint32_t*>(out + line * stride + i % 2 * 8 + lane_index() % 4 * 2) = pair;
    }
  }
};

constexpr int kIntegerDown = 4;  // a wave has registers for this many accumulators by four in the integer product

// The operands' rows are read as 32 signed bytes. The sums lie as an Accumulator's do.
__device__ inline void add_byte_product(const OperandA& a, const OperandB& b, int (&sums)[Accumulator::kElements]) {
#pragma unroll
  for (int i = 0; i < Accumulator::kElements; i += 4) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b.pairs[i / 2]),
          "r"(b.pairs[i / 2 + 1]));
  }
}

using SharedAddress = uint32_t;
constexpr int kLoadsInFlight = 16;  // of 16 bytes each, that a thread has registers for

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline void store_shared(SharedAddress to, uint4 piece) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w)
               : "memory");
}

// Copies 16 bytes to shared memory in the background, or writes zeros.
__device__ inline void copy_async(SharedAddress to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A copy of 16 bytes with work between its start and its landing.
struct Transfer {
  __device__ void start(SharedAddress to, const void* from) { copy_async(to, from); }
  __device__ void land(SharedAddress) const {}
};

// kTileRows rows of halves, as panels of 64 columns. The 16-byte pieces of a row are permuted by the row number, so
// that a column of pieces covers all banks.
struct TileReader {
  static constexpr int kPanelBytes = kTileRows * 128;
  SharedAddress base;

  // `row` and `column` are multiples of 16 (`column` of 8 will do when `piece` is 0); the rest differs by lane.
  __device__ SharedAddress address(int row, int column, int lane_row, int piece) const {
    return base + column / 64 * kPanelBytes + (row + lane_row) * 128 + ((column / 8 % 8 + piece) ^ lane_row % 8) * 16;
  }

  // The block at (row, column), as [m][k].
  __device__ OperandA a(int row, int column) const { return load<OperandA, false>(down(row, column)); }
  // The same as [n][k] or, transposed, as [k][n].
  __device__ OperandB b(int row, int column) const { return load<OperandB, false>(across(row, column)); }
  __device__ OperandB b_transposed(int row, int column) const { return load<OperandB, true>(down(row, column)); }

  // Element (r, c) is the tile's (row + c, column + r).
  __device__ Accumulator transposed(int row, int column) const {
    const OperandA halves = load<OperandA, true>(across(row, column));
    Accumulator out;
#pragma unroll
    for (int e = 0; e < Accumulator::kElements; ++e) out[e] = unpack_pair(halves.pairs[e / 2], e % 2);
    return out;
  }

  // The reverse of `a`. From sm_90.
  __device__ void store(int row, int column, const OperandA& block) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(down(row, column)),
                 "r"(block.pairs[0]), "r"(block.pairs[1]), "r"(block.pairs[2]), "r"(block.pairs[3])
                 : "memory");
  }

 private:
  // The order in which a block's four 8 x 8 quarters are read.
  __device__ uint32_t down(int row, int column) const {
    return address(row, column, lane_index() % 16, lane_index() / 16);
  }
  __device__ uint32_t across(int row, int column) const {
    return address(row, column, lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2);
  }

  template <class Fragment, bool Transposed>
  __device__ static Fragment load(uint32_t address) {
    Fragment out;
    if (Transposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(out.pairs[0]), "=r"(out.pairs[1]), "=r"(out.pairs[2]), "=r"(out.pairs[3])
                   : "r"(address));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(out.pairs[0]), "=r"(out.pairs[1]), "=r"(out.pairs[2]), "=r"(out.pairs[3])
                   : "r"(address));
    }
    return out;
  }
};

}  // namespace pflash::gpu
