// The matrix product for prefill where there is no vendor's library. A block takes 128 tokens by 128 outputs, and
// holds the next 64 columns of both in registers while it multiplies the present ones from shared memory.
#include "gpu/kernels.h"
#include "gpu/tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 2 * kTileThreads, kSide = 2 * kTileRows, kDepth = 64;
constexpr int kPieces = kDepth / 8, kSweepRows = kThreads / kPieces, kSweeps = kSide / kSweepRows;
constexpr int kDown = 2, kAcross = kTileRows / kFragment;  // accumulators per wave
constexpr int kBand = 16;  // blocks walk this many token tiles before the next outputs, to stay in the L2 cache
using Tile = SharedTile<kDepth>;

// An operand is two tiles, end to end.
__device__ inline Tile tile_with(SharedAddress operand, int row) {
  return Tile(operand + row / kTileRows * Tile::kBytes);
}

// One thread's share of an operand on its way to shared memory. Rows past the end repeat the last one.
struct Carried {
  const half* rows[kSweeps];
  Packed<uint32_t, 4> pieces[kSweeps];

  __device__ Carried(const half* data, size_t stride, int first, int count) {
#pragma unroll
    for (int i = 0; i < kSweeps; ++i) rows[i] = data + min(first + row(i), count - 1) * stride + column();
  }
  __device__ static int row(int sweep) { return sweep * kSweepRows + threadIdx.x / kPieces; }
  __device__ static int column() { return threadIdx.x % kPieces * 8; }

  __device__ void load(int start, int depth) {
#pragma unroll
    for (int i = 0; i < kSweeps; ++i) {
      pieces[i] = {};
      if (start + column() < depth) pieces[i] = *reinterpret_cast<const Packed<uint32_t, 4>*>(rows[i] + start);
    }
  }
  __device__ void store(SharedAddress operand) const {
#pragma unroll
    for (int i = 0; i < kSweeps; ++i) {
      const uint32_t* words = pieces[i].values;
      store_shared(tile_with(operand, i * kSweepRows).address(i * kSweepRows % kTileRows, column(), row(0), 0),
                   make_uint4(words[0], words[1], words[2], words[3]));
    }
  }
};

// Grid: token tiles of a band x output tiles x bands.
__global__ void __launch_bounds__(kThreads, 2) gemm_kernel(const half* weights, Rows in, Rows out, Write write) {
  __shared__ __align__(128) uint8_t shared[4 * Tile::kBytes];
  const int first_token = (blockIdx.z * gridDim.x + blockIdx.x) * kSide, first_output = blockIdx.y * kSide;
  if (first_token >= in.count) return;
  const SharedAddress token_tiles = shared_address(shared), weight_tiles = token_tiles + 2 * Tile::kBytes;
  const int wave_token = wave_index() / 2 * kDown * kWaveRows, wave_output = wave_index() % 2 * kTileRows;
  Carried tokens(in.row<half>(0), in.stride, first_token, in.count),
      outputs(weights, in.width, first_output, out.width);

  Accumulator sums[kDown][kAcross] = {};
  tokens.load(0, in.width);
  outputs.load(0, in.width);
  for (int start = 0; start < in.width; start += kDepth) {
    tokens.store(token_tiles);
    outputs.store(weight_tiles);
    __syncthreads();
    tokens.load(start + kDepth, in.width);
    outputs.load(start + kDepth, in.width);
#pragma unroll
    for (int column = 0; column < kDepth; column += kFragment) {
      OperandA left[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i)
        left[i] = tile_with(token_tiles, wave_token).a(wave_token % kTileRows + i * kWaveRows, column);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const OperandB right = tile_with(weight_tiles, wave_output).b(j * kFragment, column);
#pragma unroll
        for (int i = 0; i < kDown; ++i) sums[i][j].add_product(left[i], right);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int index = 0; index < kDown * kAcross * 8; ++index) {
    const int i = index / (kAcross * 8), j = index / 8 % kAcross, e = index % 8;
    const int token = first_token + wave_token + i * kWaveRows + Accumulator::row(e);
    const int output = first_output + wave_output + j * kFragment + Accumulator::column(e);
    if (token >= out.count || output >= out.width) continue;
    if (out.type == TensorType::F16) {
      out.row<half>(token)[output] = __float2half(sums[i][j][e]);
    } else {
      float& value = out.row<float>(token)[output];
      value = write == Write::Add ? value + sums[i][j][e] : sums[i][j][e];
    }
  }
}

}  // namespace

void gemm(const uint16_t* weights, Rows in, Rows out, Write write, Stream stream) {
  const int tiles = ceil_div(in.count, kSide), band = tiles < kBand ? tiles : kBand;
  launch(gemm_kernel, dim3(band, ceil_div(out.width, kSide), ceil_div(tiles, band)), kThreads, 0, stream,
         reinterpret_cast<const half*>(weights), in, out, write);
}

}  // namespace pflash::gpu
