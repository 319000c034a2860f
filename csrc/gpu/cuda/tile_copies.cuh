// Hopper's copy engine moves panels of a SharedTile at one thread's request. It needs a map of the device memory.
#pragma once

#include <cuda.h>

#include "core/row_steps.h"
#include "gpu/cuda/barrier.cuh"

namespace pflash::gpu {

constexpr int kPanelRowBytes = 128, kPanelColumns = kPanelRowBytes / sizeof(half);

// Of F16 or F32 values.
inline CUtensorMap make_map(void* start, TensorType type, int dimensions, const cuuint64_t* sizes,
                            const cuuint64_t* strides, cuuint32_t panel_rows) {
  static const auto encode = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault), "be queried");
    require(found != nullptr, "the GPU's driver cannot describe tiles");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  const auto values = type == TensorType::F32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  const cuuint32_t panel[] = {cuuint32_t(kPanelRowBytes / row_bytes(type, 1)), panel_rows, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, values, dimensions, start, sizes, strides, panel, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "the GPU's driver refused the description of a tile");
  return map;
}

// What lies outside the rows is read as zeros, and is not written.
inline CUtensorMap map_of(Rows rows, int panel_rows) {
  const cuuint64_t sizes[] = {cuuint64_t(rows.width), cuuint64_t(rows.count)},
                   stride = row_bytes(rows.type, rows.stride);
  return make_map(rows.data, rows.type, 2, sizes, &stride, panel_rows);
}

constexpr uint64_t kWindowBytes = uint64_t{1} << 31;  // the map starts one window up, since it cannot start at null

// Pages lie anywhere, so this map covers all addresses, as [window][row of a tile][place of the tile's start in the
// window]. The rows lie `stride` halves apart.
inline CUtensorMap map_of_pages(uint64_t stride) {
  const cuuint64_t sizes[] = {kWindowBytes / sizeof(half) + stride, kTileRows, 1 << 26};
  const cuuint64_t strides[] = {stride * sizeof(half), kWindowBytes};
  return make_map(reinterpret_cast<void*>(kWindowBytes), TensorType::F16, 3, sizes, strides, kTileRows);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The bytes of these fetches count towards those that `filled` expects.
__device__ inline void fetch_bytes(SharedAddress to, const void* from, int bytes, Barrier& filled) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(shared_address(&filled))
               : "memory");
}

__device__ inline void fetch_panel(SharedAddress to, const CUtensorMap& map, int row, int column, Barrier& filled) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(to), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&filled))
               : "memory");
}

// For both blocks of a cluster.
__device__ inline void fetch_panel_for_pair(SharedAddress to, const CUtensorMap& map, int row, int column,
                                            Barrier& filled) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(to), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&filled)), "h"(uint16_t{0b11})
      : "memory");
}

// Each value is added at most once, so the order of the sums stays fixed.
__device__ inline void send_panel(SharedAddress from, const CUtensorMap& map, int row, int column, Write write) {
  if (write == Write::Add) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group [%0, {%1, %2}], [%3];"
                 :
                 : "l"(&map), "r"(column), "r"(row), "r"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 :
                 : "l"(&map), "r"(column), "r"(row), "r"(from)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Those that this thread has sent, but for the latest so many.
template <int Left>
__device__ inline void await_panels_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Left) : "memory");
}

// Copies up to a tile of a page's rows, and zeros after them. It counts as the one arrival that `filled` waits for.
template <int Width>
__device__ void start_filling(SharedTile<Width> tile, const CUtensorMap& map, const half* from, int stride, int rows,
                              Barrier& filled) {
  const int skipped = max(0, kTileRows - rows);  // the engine writes zeros for rows past the map's last
  const uint64_t at = reinterpret_cast<uint64_t>(from - skipped * stride) - kWindowBytes;
  const int place = at % kWindowBytes / sizeof(half), window = at / kWindowBytes;
  const SharedAddress barrier = shared_address(&filled);
  filled.arrive_and_expect(tile.kBytes);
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
