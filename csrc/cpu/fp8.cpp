#include "cpu/fp8.h"

#include <algorithm>

#include "core/half.h"

namespace pflash::cpu {
namespace {

struct Block {
  const float* values;
  int rows, columns, stride;

  template <class Visit>
  void for_each(Visit visit) const {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) visit(values[row * stride + column]);
    }
  }
};

float scale_of(const Block& block, ScaleRule rule) {
  int32_t largest = 0;  // as bits, among which NaN is the largest of all
  block.for_each([&](float value) { largest = std::max(largest, bit_cast<int32_t>(value) & 0x7fffffff); });
  return choose_scale(rule, bit_cast<float>(largest), [&](float scale) {
    const float inverse = 1 / scale;
    double total = 0;
    block.for_each([&](float value) {
      const float error = round_to_e4m3(value * inverse) * scale - value;
      total += error * error;
    });
    return total;
  });
}

// `out` is the stored block that has its first value.
void encode_block(const Block& block, ScaleRule rule, uint8_t* out, size_t out_row_bytes) {
  using format::E4M3;
  const float scale = scale_of(block, rule), inverse = 1 / scale;
  for (int row = 0; row < block.rows; ++row) {
    uint8_t* stored = out + row * out_row_bytes;
    for (int column = 0; column < block.columns; column += E4M3::kValues, stored += E4M3::kBytes) {
      const float* values = block.values + row * block.stride + column;
      std::memcpy(stored + E4M3::kHeaderAt, &scale, sizeof(scale));
      for (int i = 0; i < E4M3::kValues; ++i) stored[E4M3::kCodesAt + i] = float_to_e4m3(values[i] * inverse);
    }
  }
}

}  // namespace

void round_row(float* values, int count, ScaleRule rule) {
  const float scale = scale_of({values, 1, count, count}, rule), inverse = 1 / scale;
  for (int i = 0; i < count; ++i) values[i] = round_to_e4m3(values[i] * inverse) * scale;
}

Tensor encode_e4m3(const Tensor& tensor, const Fp8Use& use, ThreadPool& pool, uint8_t* out) {
  const int columns = tensor.columns, height = use.per_row ? 1 : kScaleBlock;
  const int width = use.per_row ? columns : kScaleBlock;
  const size_t bytes = row_bytes(TensorType::E4M3, columns);
  pool.run(ceil_div(tensor.rows, height), [&](int band) {
    const int first = band * height, rows = std::min(height, tensor.rows - first);
    std::vector<float> values(size_t{1} * rows * columns);
    for (int row = 0; row < rows; ++row) dequantize_row(tensor, first + row, &values[row * columns]);
    for (int column = 0; column < columns; column += width) {
      encode_block({&values[column], rows, std::min(width, columns - column), columns}, use.rule,
                   out + first * bytes + row_bytes(TensorType::E4M3, column), bytes);
    }
  });
  return {out, TensorType::E4M3, tensor.rows, columns};
}

}  // namespace pflash::cpu
