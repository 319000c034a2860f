// What a back end is told about the steps of an encoder. Pointers are device pointers.
#pragma once

#include "core/layers.h"

namespace pflash {

// Adds an offset to each F32 row of the residual, and writes the row's layer norm as activations.
struct LayerNorm {
  const float *weight, *bias;
  float epsilon;
  const float* offsets;      // [width], or with `positions`, [position][width]; or null
  const RowInfo* positions;  // or null
  bool replaces;             // the residual too becomes its norm
  bool is_centred = true;    // or it is an RMS norm

  PFLASH_SHARED const float* offsets_of(int row, int width) const {
    return offsets + (positions ? static_cast<size_t>(positions[row].position) * width : 0);
  }
};

enum class Activation { None, Gelu, TanhGelu };

PFLASH_SHARED float activated(Activation activation, float x) {
  if (activation == Activation::None) return x;
  const bool exact = activation == Activation::Gelu;
  return 0.5f * x * (1 + (exact ? erff(x * 0.70710678f) : tanhf(0.79788456f * (x + 0.044715f * x * x * x))));
}

// How a span's rows become one.
enum class Pooling { Mean, First };

}  // namespace pflash
