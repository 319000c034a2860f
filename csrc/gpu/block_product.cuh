// The core of prefill's own matrix products. A block takes 128 tokens by 128 outputs, and holds the next 64 columns of
// both in registers while it multiplies the present ones from shared memory.
#pragma once

#include "gpu/kernels.h"
#include "gpu/tiles.cuh"

namespace pflash::gpu::block_product {

constexpr int kThreads = 2 * kTileThreads, kSide = 2 * kTileRows, kDepth = 64;
constexpr int kDown = 2, kAcross = kTileRows / kFragment;  // accumulators per wave
using Tile = SharedTile<kDepth>;

// An operand is two tiles, end to end.
__device__ inline Tile tile_with(SharedAddress operand, int row) {
  return Tile(operand + row / kTileRows * Tile::kBytes);
}

// One thread's share of an F16 operand on its way to shared memory.
class CarriedHalves {
 public:
  // `source(r)` is the row of `data` that becomes the operand's row r.
  template <class Source>
  __device__ CarriedHalves(const half* data, int stride, Source source) : data_(data + column()), stride_(stride) {
#pragma unroll
    for (int i = 0; i < kSweeps; ++i) rows_[i] = source(row(i));
  }

  __device__ void load(int start, int depth) {
#pragma unroll
    for (int i = 0; i < kSweeps; ++i) {
      const half* from = data_ + size_t{rows_[i]} * stride_ + start;
      pieces_[i] = {};
      if (start + column() < depth) pieces_[i] = *reinterpret_cast<const Packed<uint32_t, 4>*>(from);
    }
  }
  __device__ void store(SharedAddress operand) const {
#pragma unroll
    for (int i = 0; i < kSweeps; ++i) {
      const uint32_t* words = pieces_[i].values;
      store_shared(tile_with(operand, i * kSweepRows).address(i * kSweepRows % kTileRows, column(), row(0), 0),
                   make_uint4(words[0], words[1], words[2], words[3]));
    }
  }

 private:
  static constexpr int kPieces = kDepth / 8, kSweepRows = kThreads / kPieces, kSweeps = kSide / kSweepRows;
  __device__ static int row(int sweep) { return sweep * kSweepRows + threadIdx.x / kPieces; }
  __device__ static int column() { return threadIdx.x % kPieces * 8; }

  const half* data_;
  uint32_t stride_, rows_[kSweeps];
  Packed<uint32_t, 4> pieces_[kSweeps];
};

__device__ inline int wave_token(int down) { return wave_index() / 2 * down * kWaveRows; }
__device__ inline int wave_output() { return wave_index() % 2 * kTileRows; }

// Calls `put(token, output, first sum, second sum)` for pairs of outputs, counted from the block's corner, and for the
// first `count` tokens.
template <int Down, class Put>
__device__ inline void put_pairs(Accumulator (&sums)[Down][kAcross], int count, Put put) {
#pragma unroll
  for (int index = 0; index < Down * kAcross * 8; index += 2) {
    const int i = index / (kAcross * 8), j = index / 8 % kAcross, e = index % 8;
    const int token = wave_token(Down) + i * kWaveRows + Accumulator::row(e);
    if (token < count)
      put(token, wave_output() + j * kFragment + Accumulator::column(e), sums[i][j][e], sums[i][j][e + 1]);
  }
}

template <class Weights, class Put>
__device__ inline void multiply(CarriedHalves tokens, int count, Weights weights, int depth, Put put) {
  __shared__ __align__(128) uint8_t shared[4 * Tile::kBytes];
  const SharedAddress token_tiles = shared_address(shared), weight_tiles = token_tiles + 2 * Tile::kBytes;
  const int token = wave_token(kDown), output = wave_output();

  Accumulator sums[kDown][kAcross] = {};
  tokens.load(0, depth);
  weights.load(0, depth);
#pragma unroll 1
  for (int start = 0; start < depth; start += kDepth) {
    tokens.store(token_tiles);
    weights.store(weight_tiles);
    __syncthreads();
    tokens.load(start + kDepth, depth);
    weights.load(start + kDepth, depth);
    if (token < count) {
#pragma unroll
      for (int column = 0; column < kDepth; column += kFragment) {
        OperandA left[kDown];
#pragma unroll
        for (int i = 0; i < kDown; ++i)
          left[i] = tile_with(token_tiles, token).a(token % kTileRows + i * kWaveRows, column);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          const OperandB right = tile_with(weight_tiles, output).b(j * kFragment, column);
#pragma unroll
          for (int i = 0; i < kDown; ++i) sums[i][j].add_product(left[i], right);
        }
      }
    }
    __syncthreads();
  }

  put_pairs(sums, count, put);
}

// A whole product's grid: token tiles of a band x output tiles x bands. Bands keep the work in the L2 cache.
inline dim3 grid_for(Rows out) {
  constexpr int kBand = 16;
  const int tiles = ceil_div(out.count, kSide), band = tiles < kBand ? tiles : kBand;
  return dim3(band, ceil_div(out.width, kSide), ceil_div(tiles, band));
}
__device__ inline int first_token() { return (blockIdx.z * gridDim.x + blockIdx.x) * kSide; }
__device__ inline int first_output() { return blockIdx.y * kSide; }

// The `put` of a block in that grid.
struct PairWriter {
  Rows out;
  Write write;

  __device__ void operator()(int token, int output, float first, float second) const {
    token += first_token(), output += first_output();
    if (output >= out.width) return;
    const bool has_both = output + 1 < out.width;
    if (out.type == TensorType::F16) return store(out.row<half>(token) + output, has_both, {first, second});
    float* to = out.row<float>(token) + output;
    if (write == Write::Add) first += to[0], second += to[has_both];
    store(to, has_both, {first, second});
  }

 private:
  template <class T>
  __device__ static void store(T* to, bool has_both, const float (&pair)[2]) {
    if (has_both && reinterpret_cast<uintptr_t>(to) % (2 * sizeof(T)) == 0) return store_values(to, pair);
    to[has_both] = pair[1], to[0] = pair[0];
  }
};

}  // namespace pflash::gpu::block_product
