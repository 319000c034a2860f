// What csrc/gpu/hip/matrix_unit.cuh does, written out from the table in families.h, so that an NVIDIA card can run the
// AMD layouts. Lanes meet in global memory, which leaves the kernels all their shared memory.
#pragma once

#include "gpu/hip/families.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

constexpr Family kFamily = Family::PFLASH_EMULATED_FAMILY;
using Unit = UnitShape<kFamily>;

struct Offer {
  uint32_t x[8], y[8];
};
using Offers = const volatile Offer*;  // by lane

constexpr int kMostBlocks = 12288, kMostThreads = 256;  // of a launch in the tests
static __device__ Offer all_offers[kMostBlocks][kMostThreads];

__device__ inline void sync_wave() {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / Unit::kWave), "n"(Unit::kWave) : "memory");
}

template <class Read>
__device__ inline void meet(const Offer& offer, Read read) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (block >= kMostBlocks) __trap();
  all_offers[block][threadIdx.x] = offer;
  sync_wave();
  read(&all_offers[block][threadIdx.x / Unit::kWave * Unit::kWave], threadIdx.x % Unit::kWave);
  sync_wave();
}

template <class T>
__device__ __noinline__ T from_wave_xor(T value, int mask) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  meet({{bits}, {}}, [&](Offers offers, int lane) { bits = offers[lane ^ mask].x[0]; });
  memcpy(&value, &bits, sizeof(bits));
  return value;
}

__device__ inline bool any_in_wave(bool condition) {
  int any = condition;
  for (int mask = 1; mask < Unit::kWave; mask *= 2) any |= from_wave_xor(any, mask);
  return any;
}

template <class T>
struct Sums {
  T values[Unit::kRun];
};

// For one of a word's two halves, or for the two bytes in its place.
__device__ inline void add_half_word(uint32_t x, uint32_t y, int which, float& sum) {
  sum += unpack_pair(x, which) * unpack_pair(y, which);
}
__device__ inline void add_half_word(uint32_t x, uint32_t y, int which, int& sum) {
  sum = dot_bytes(x & 0xffffu << 16 * which, y, sum);
}

template <class T>
static __device__ __noinline__ Sums<T> products_of(Offer offer) {
  Sums<T> sums = {};
  meet(offer, [&](Offers offers, int lane) {
    const int line = lane % 16, part = lane / 16;
    for (int i = 0; i < Unit::kRun; ++i) {
      for (int k = 0; k < 16; ++k) {
        const int giver = Unit::kWholeRows ? part : k / Unit::kRun, at = Unit::kWholeRows ? k : k % Unit::kRun;
        const int row = kFamily == Family::Rdna2 ? i : kFamily == Family::Rdna3 ? 2 * i + part : Unit::kRun * part + i;
        const uint32_t x = offers[16 * giver + row].x[at / 2], y = offers[16 * giver + line].y[at / 2];
        // Rdna3 needs both halves of the wave to give the same.
        if (kFamily == Family::Rdna3 && (x != offers[row].x[at / 2] || y != offers[line].y[at / 2])) __trap();
        add_half_word(x, y, at % 2, sums.values[i]);
      }
    }
  });
  return sums;
}

template <class T>
__device__ inline void multiply_blocks(const uint32_t* x, const uint32_t* y, T* sums) {
  Offer offer = {};
#pragma unroll
  for (int i = 0; i < Unit::kPairs; ++i) offer.x[i] = x[i], offer.y[i] = y[i];
  const Sums<T> products = products_of<T>(offer);
#pragma unroll
  for (int i = 0; i < Unit::kRun; ++i) sums[i] += products.values[i];
}

}  // namespace pflash::gpu
