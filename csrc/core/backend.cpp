#include "core/backend.h"

#include <algorithm>

namespace pflash {

Matrix::Matrix(const std::vector<Tensor>& parts) {
  require(!parts.empty(), "a matrix needs at least one tensor");
  columns_ = parts.front().columns;
  for (const Tensor& part : parts) {
    require(part.columns == columns_, "stacked tensors must have the same width");
    rows_ += part.rows;
  }
}

Buffer Backend::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  uint8_t* data = acquire(bytes);
  peak_bytes_ = std::max(peak_bytes_.load(), used_bytes_ += bytes);
  return Buffer(data, [this, bytes](uint8_t* released) {
    release(released);
    used_bytes_ -= bytes;
  });
}

Buffer Backend::allocate_on_host(size_t bytes, bool /*pinned*/) {
  return Buffer(new uint8_t[bytes], std::default_delete<uint8_t[]>());
}

Rows Scratch::activations(Backend& backend, int count, int width) {
  const TensorType type = backend.activation_type();
  const int stride = round_up(width, 64);
  return {reserve<uint8_t>(backend, count * row_bytes(type, stride)), type, count, width, stride};
}

Rows Scratch::floats(Backend& backend, int count, int width) {
  return {reserve<float>(backend, static_cast<size_t>(count) * width), TensorType::F32, count, width, width};
}

}  // namespace pflash
