// Parts of a matrix's rows.
#pragma once

#include <algorithm>

#include "gpu/kernels.h"

namespace pflash::gpu {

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

}  // namespace pflash::gpu
