// What a back end is told about the steps of a block draft. Pointers are device pointers.
#pragma once

#include "core/tensor.h"

namespace pflash {

// A causal convolution within each block of F32 rows, whose weights each row changes for itself.
struct RowMix {
  int block_rows, taps;
  const float* weights;  // [taps][width]; tap t reads the row that lies t before
  Rows changes;          // F32 [row][taps][group of columns], or no data
  const float* norm;     // of the input, or null
  float epsilon;

  PFLASH_SHARED int taps_of(int row) const { return taps < row % block_rows + 1 ? taps : row % block_rows + 1; }
  PFLASH_SHARED float weight(int row, int tap, int column, int width) const {
    if (!changes.data) return weights[tap * width + column];
    const int groups = changes.width / taps;
    return weights[tap * width + column] + changes.row<float>(row)[tap * groups + column / (width / groups)];
  }
};

struct RatedToken {
  int token;
  float logit;
};

// The `count` largest of each row of logits, in order. Of equal ones the lowest token is first, and a NaN is last.
struct ShortlistTask {
  Rows logits;  // overwritten
  int count;
  RatedToken* best;  // [row][count]
};

}  // namespace pflash
