#include "model/weights.h"

namespace pflash {
namespace {

const std::vector<Tensor>& find(const TensorMap& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw Error("missing weights: " + name);
  return found->second;
}

}  // namespace

const Matrix* Weights::matrix(const TensorMap& tensors, const std::string& name, int rows, int columns,
                              const Fp8Use& fp8) {
  auto matrix = backend_->load(find(tensors, name), fp8);
  if (matrix->rows() != rows || matrix->columns() != columns) throw Error("wrong shape: " + name);
  return matrices_.emplace_back(std::move(matrix)).get();
}

const float* Weights::vector(const TensorMap& tensors, const std::string& name, int size) {
  std::vector<float> values;
  for (const Tensor& part : find(tensors, name)) {
    for (int row = 0; row < part.rows; ++row) {
      values.resize(values.size() + part.columns);
      dequantize_row(part, row, values.data() + values.size() - part.columns);
    }
  }
  if (values.size() != static_cast<size_t>(size)) throw Error("wrong size: " + name);
  uint8_t* data = vectors_.emplace_back(backend_->allocate(size * sizeof(float))).get();
  backend_->upload(data, values.data(), size * sizeof(float));
  return reinterpret_cast<const float*>(data);
}

}  // namespace pflash
