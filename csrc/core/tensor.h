// Non-owning views of weights and activations.
#pragma once

#include "core/formats.h"

namespace pflash {

// Row-major weights in host memory, in their file layout.
struct Tensor {
  const uint8_t* data;
  TensorType type;
  int rows, columns;
  float scale = 1;  // multiplies every value

  const uint8_t* row(int index) const { return data + index * row_bytes(type, columns); }
};

// The plain reference for every tensor type.
void dequantize_row(const Tensor& tensor, int row, float* out);

// Activations in device memory, F32 or F16; E4M3 only on their way into cuBLASLt.
struct Rows {
  void* data;
  TensorType type;
  int count, width;
  int stride;  // in values

  template <class T>
  PFLASH_SHARED T* row(int index) const {
    return static_cast<T*>(data) + static_cast<size_t>(index) * stride;
  }
};

inline Rows columns_of(Rows rows, int first, int width) {
  return {static_cast<uint8_t*>(rows.data) + row_bytes(rows.type, first), rows.type, rows.count, width, rows.stride};
}

}  // namespace pflash
