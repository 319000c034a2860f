// Matrix products on AMD cards, with the interface of cuda/fragments.cuh. The unit is given b as its x and a as its y,
// so that a lane holds a run of one row, and sums can become the next product's operand where they are.
// A wave of 64 does two warps' work: 32 rows, as two sides.
#pragma once

#ifdef PFLASH_EMULATED_FAMILY
#include "emulated_matrix_unit.cuh"
#else
#include "gpu/hip/matrix_unit.cuh"
#endif

namespace pflash::gpu {

constexpr int kWave = Unit::kWave, kTileRows = 64;

__device__ inline int wave_line() { return threadIdx.x % 16; }
__device__ inline int wave_part() { return threadIdx.x % kWave / 16; }

// The row of b that this lane must give, so that its sums come out as neighbours.
__device__ inline int b_line() {
  if (kFamily == Family::Rdna2) return wave_part() * 8 + wave_line() % 8;
  if (kFamily == Family::Rdna3) return wave_line() % 2 * 8 + wave_line() / 2;
  return wave_line();
}

struct OperandA {
  uint32_t pairs[kWave / kWarp][Unit::kPairs];
};

struct OperandB {
  uint32_t pairs[Unit::kPairs];
};

struct Accumulator {
  static constexpr int kElements = 8, kSides = kWave / kWarp;
  float values[kElements];

  __device__ float& operator[](int element) { return values[element]; }
  __device__ static constexpr int side(int element) { return element / Unit::kRun; }
  __device__ static int side_row(int side) { return side * 16 + wave_line(); }
  __device__ static int row(int element) { return side_row(side(element)); }
  __device__ static constexpr int column_step(int element) { return element % Unit::kRun; }
  __device__ static int column(int element) { return wave_part() * Unit::kRun + column_step(element); }

  template <class Combine>
  __device__ static float reduce_row(float value, Combine combine) {
#pragma unroll
    for (int mask = 16; mask < kWave; mask *= 2) value = combine(value, from_wave_xor(value, mask));
    return value;
  }

  __device__ OperandA operand() const {
    OperandA out;
#pragma unroll
    for (int i = 0; i < kElements / 2; ++i) {
      const uint32_t own = pack_pair(values[2 * i], values[2 * i + 1]);
      if constexpr (Unit::kWholeRows) {
        const uint32_t other = from_wave_xor(own, 16);
        out.pairs[0][i] = wave_part() ? other : own;
        out.pairs[0][Unit::kPairs / 2 + i] = wave_part() ? own : other;
      } else {
        out.pairs[i / Unit::kPairs][i % Unit::kPairs] = own;
      }
    }
    return out;
  }

  __device__ void add_product(const OperandA& a, const OperandB& b) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) multiply_blocks(b.pairs, a.pairs[side], values + side * Unit::kRun);
  }

  __device__ void store_transposed(half* out, ptrdiff_t stride, int first_column, int end_column) const {
    const int lane = thread_index_afresh() % kWave;
#pragma unroll
    for (int e = 0; e < kElements; ++e) {
      const int line = lane / 16 * Unit::kRun + e % Unit::kRun;
      if (line >= first_column && line < end_column)
        out[line * stride + side(e) * 16 + lane % 16] = __float2half(values[e]);
    }
  }
};

constexpr int kIntegerDown = 2;

__device__ inline void add_byte_product(const OperandA& a, const OperandB& b, int (&sums)[Accumulator::kElements]) {
#pragma unroll
  for (int side = 0; side < Accumulator::kSides; ++side)
    multiply_blocks(b.pairs, a.pairs[side], sums + side * Unit::kRun);
}

using SharedAddress = uint8_t*;
constexpr int kLoadsInFlight = 4;

__device__ inline SharedAddress shared_address(void* pointer) { return static_cast<uint8_t*>(pointer); }
__device__ inline void store_shared(SharedAddress to, uint4 piece) { *reinterpret_cast<uint4*>(to) = piece; }

// These cards copy in the foreground.
__device__ inline void copy_async(SharedAddress to, const void* from, bool valid = true) {
  const uint4 piece = *static_cast<const uint4*>(from);
  store_shared(to, make_uint4(valid ? piece.x : 0, valid ? piece.y : 0, valid ? piece.z : 0, valid ? piece.w : 0));
}

__device__ inline void finish_copies() {}

// So a piece that is to arrive during other work waits in registers.
struct Transfer {
  uint4 piece;

  __device__ void start(SharedAddress, const void* from) { piece = *static_cast<const uint4*>(from); }
  __device__ void land(SharedAddress to) const { store_shared(to, piece); }
};

// Halves, as columns of 16-byte pieces. Every read is then at a constant distance from one address per lane, which
// keeps addresses out of the registers.
struct TileReader {
  SharedAddress base;

  // `column` is a multiple of 8.
  __device__ SharedAddress address(int row, int column, int lane_row, int piece) const {
    return base + (piece * kTileRows + lane_row) * 16 + (column / 8 * kTileRows + row) * 16;
  }

  __device__ OperandA a(int row, int column) const {
    OperandA out;
#pragma unroll
    for (int side = 0; side < Accumulator::kSides; ++side)
      read_row(row + 16 * side, wave_line(), column, out.pairs[side]);
    return out;
  }

  __device__ OperandB b(int row, int column) const {
    OperandB out;
    read_row(row, b_line(), column, out.pairs);
    return out;
  }

  __device__ OperandB b_transposed(int row, int column) const {
    OperandB out;
#pragma unroll
    for (int i = 0; i < Unit::kPairs; ++i) {
      const int depth = first_depth() + 2 * i;
      out.pairs[i] = bits(row, depth, column, b_line()) | bits(row, depth + 1, column, b_line()) << 16;
    }
    return out;
  }

  __device__ Accumulator transposed(int row, int column) const {
    Accumulator out;
#pragma unroll
    for (int e = 0; e < Accumulator::kElements; ++e) {
      out[e] = half_bits_to_float(bits(row, Accumulator::column(e), column + 16 * Accumulator::side(e), wave_line()));
    }
    return out;
  }

 private:
  __device__ static int first_depth() { return Unit::kWholeRows ? 0 : wave_part() * Unit::kRun; }

  // `down` and `across` count from a block's corner.
  __device__ SharedAddress at(int row, int down, int column, int across) const {
    return address(row, column, down, across >> 3) + (across & 7) * sizeof(half);
  }

  __device__ uint32_t bits(int row, int down, int column, int across) const {
    return *reinterpret_cast<const uint16_t*>(at(row, down, column, across));
  }

  __device__ void read_row(int row, int down, int column, uint32_t (&pairs)[Unit::kPairs]) const {
    constexpr int kAtOnce = Unit::kPairs < 4 ? Unit::kPairs : 4;
#pragma unroll
    for (int i = 0; i < Unit::kPairs; i += kAtOnce) {
      const auto run =
          *reinterpret_cast<const Packed<uint32_t, kAtOnce>*>(at(row, down, column + 2 * i, first_depth()));
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) pairs[i + j] = run.values[j];
    }
  }
};

}  // namespace pflash::gpu
