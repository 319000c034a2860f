// How the copying warps of the quantised product's blocks feed the multiplying ones.
#pragma once

#include "gpu/cuda/barrier.cuh"
#include "gpu/kernels.h"

namespace pflash::gpu {

constexpr int kQuad = 4, kHalfStep = kQuad * kGroup;
constexpr int kCopiers = 2 * kWarp;  // for the weights, and as many for the inputs
constexpr int kMostSlots = 8;
static_assert(kProductStep == 2 * kHalfStep);

struct ProductTask : Pieces {
  DeviceTensor weights;
  Rows in;
  int weight_slots, input_slots;

  __device__ int begin() const { return blockIdx.x * share; }
  __device__ int end() const { return min(begin() + share, units); }
};

// A slot of weights has each row's codes, then each row's headers. Rows that are 4 apart lie half of the banks apart.
template <class Format>
struct WeightSlot {
  static constexpr int kBlocks = kProductStep / Format::kValues, kCodeBytes = kBlocks * Format::kCodeBytes;
  static constexpr int kHeaderBytes = kBlocks * sizeof(typename Format::Header);
  static constexpr int kCodeStride = kCodeBytes % 32 ? kCodeBytes : kCodeBytes + 16;
  static constexpr int kRowBytes = kCodeStride + kHeaderBytes;
};

// Weights are read once, and must not push the activations out of the L2 cache. This is what `createpolicy` gives for
// L2::evict_first; as a constant, it costs the copies no instructions.
constexpr uint64_t kEvictFirst = 0x12f0000000000000;

// A thread's share of one plane of one band's step. `from` is its own first piece.
template <int RowBytes, int Stride>
__device__ inline void copy_band(SharedAddress to, const uint8_t* from) {
  __builtin_assume(threadIdx.x < kCopiers);
#pragma unroll
  for (int first = 0; first < kBandRows * RowBytes; first += 16 * kCopiers) {
    const unsigned at = first + 16 * threadIdx.x;
    if (first + 16 * kCopiers > kBandRows * RowBytes && at >= kBandRows * RowBytes) break;
    const SharedAddress padded = to + at + at / RowBytes * (Stride - RowBytes);
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(padded), "l"(from + first),
                 "l"(kEvictFirst)
                 : "memory");
  }
}

// It starts before the kernels ahead of it have ended. Few copies are in flight at a time: more would be no faster, and
// would make those kernels' loads wait behind them.
template <class Format>
__device__ inline void copy_weights(const ProductTask& task, Ring ring) {
  using Slot = WeightSlot<Format>;
  constexpr int kBandsInFlight = (32 << 10) / (kBandRows * Slot::kCodeBytes);
  int tile = task.begin() / task.steps, first_row = task.first_row(tile), step = task.begin() % task.steps;
#pragma unroll 1
  for (int unit = task.begin(); unit < task.end(); ++unit) {
    const size_t index = static_cast<size_t>(first_row) * task.steps + step * kBandRows;
    const uint8_t* codes = task.weights.codes + index * Slot::kCodeBytes + 16 * threadIdx.x;
    const uint8_t* headers = task.weights.headers + index * Slot::kHeaderBytes + 16 * threadIdx.x;
    const SharedAddress slot = ring.start_filling(), slot_headers = slot + task.tile_rows * Slot::kCodeStride;
    const int rows = min(task.tile_rows, task.weights.rows - first_row);
#pragma unroll 1
    for (int row = 0; row < rows; row += kBandRows) {
      asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kBandsInFlight - 1) : "memory");
      copy_band<Slot::kHeaderBytes, Slot::kHeaderBytes>(slot_headers + row * Slot::kHeaderBytes, headers);
      copy_band<Slot::kCodeBytes, Slot::kCodeStride>(slot + row * Slot::kCodeStride, codes);
      codes += task.steps * kBandRows * Slot::kCodeBytes, headers += task.steps * kBandRows * Slot::kHeaderBytes;
    }
    ring.finish_filling();
    if (++step == task.steps) step = 0, first_row = task.first_row(++tile);
  }
  finish_copies();
}

// Half a step to a slot. `Inputs::place` says where a token's 16-byte piece goes.
template <class Inputs>
__device__ inline void copy_inputs(const ProductTask& task, Ring ring) {
  constexpr int kPieces = kHalfStep / 8, kAtOnce = kCopiers / kPieces;
  const int first = threadIdx.x % kCopiers / kPieces, piece = threadIdx.x % kPieces;
  int side = 2 * task.begin();
  await_inputs();
#pragma unroll 1
  for (int tile = task.begin() / task.steps; side < 2 * task.end(); ++tile) {
    const int tokens = task.tokens(tile), end = 2 * min(task.end(), (tile + 1) * task.steps);
    const half* column =
        task.in.row<half>(task.first_token(tile) + first) + (side - 2 * tile * task.steps) * kHalfStep + 8 * piece;
#pragma unroll 1
    for (; side < end; ++side, column += kHalfStep) {
      const half* from = column;
      const SharedAddress to = ring.start_filling();
#pragma unroll(Inputs::kIsWide ? 4 : 1)
      for (int token = first; token < tokens; token += kAtOnce, from += kAtOnce * task.in.stride)
        copy_async(to + Inputs::place(token, piece), from);
      ring.finish_filling();
    }
  }
  finish_copies();
}

}  // namespace pflash::gpu
