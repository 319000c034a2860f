// Prefill converts a matrix before it multiplies. A tall one, such as the output head, goes in slabs of rows.
#pragma once

#include <algorithm>

#include "gpu/kernels.h"

namespace pflash::gpu {

inline int slab_rows(size_t bytes_per_row) {
  constexpr size_t kSlabBytes = 384 << 20;
  return std::max<int>(256, kSlabBytes / bytes_per_row / 256 * 256);
}

// Calls `visit(run, first row in the run, rows, first row in the slab)` for the runs' shares of rows [begin, end).
template <class Visit>
void for_rows_of(const std::vector<DeviceTensor>& runs, int begin, int end, Visit visit) {
  int run_begin = 0;
  for (const DeviceTensor& run : runs) {
    const int from = std::max(begin, run_begin), to = std::min(end, run_begin + run.rows);
    if (from < to) visit(run, from - run_begin, to - from, from - begin);
    run_begin += run.rows;
  }
}

inline Rows columns_of(Rows rows, int first, int width) {
  return {static_cast<uint8_t*>(rows.data) + row_bytes(rows.type, first), rows.type, rows.count, width, rows.stride};
}

}  // namespace pflash::gpu
