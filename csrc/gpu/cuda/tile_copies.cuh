// Hopper's copy engine fills a SharedTile at one thread's request. It needs a map of the memory that it reads. Pages
// lie anywhere, so one map covers all addresses, as [window][row of a tile][place of the tile's start in the window].
#pragma once

#include <cuda.h>

#include "gpu/cuda/barrier.cuh"

namespace pflash::gpu {

constexpr uint64_t kWindowBytes = uint64_t{1} << 31;  // the map starts one window up, since it cannot start at null

// Of rows that lie `stride` halves apart.
inline CUtensorMap map_of_rows(uint64_t stride) {
  void* encode = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault), "be queried");
  require(encode != nullptr, "the GPU's driver cannot describe tiles");
  const cuuint64_t sizes[] = {kWindowBytes / sizeof(half) + stride, kTileRows, 1 << 26};
  const cuuint64_t strides[] = {stride * sizeof(half), kWindowBytes};
  const cuuint32_t panel[] = {64, kTileRows, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 3, reinterpret_cast<void*>(kWindowBytes), sizes, strides, panel, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "the GPU's driver refused the description of a tile");
  return map;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Copies up to a tile of rows, and zeros after them. It counts as the one arrival that `filled` waits for.
template <int Width>
__device__ void start_filling(SharedTile<Width> tile, const CUtensorMap& map, const half* from, int stride, int rows,
                              Barrier& filled) {
  const int skipped = max(0, kTileRows - rows);  // the engine writes zeros for rows past the map's last
  const uint64_t at = reinterpret_cast<uint64_t>(from - skipped * stride) - kWindowBytes;
  const int place = at % kWindowBytes / sizeof(half), window = at / kWindowBytes;
  const SharedAddress barrier = shared_address(&filled);
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(SharedTile<Width>::kBytes)
               : "memory");
#pragma unroll
  for (int panel = 0; panel < Width / 64; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
        :
        : "r"(tile.base + panel * tile.kPanelBytes), "l"(&map), "r"(place + 64 * panel), "r"(skipped), "r"(window),
          "r"(barrier)
        : "memory");
  }
}

#endif

}  // namespace pflash::gpu
