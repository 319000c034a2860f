#include "gpu/cuda/fp8_product.h"

#include "gpu/slabs.h"

namespace pflash::gpu {
namespace {

constexpr int kRowMultiple = 16;  // of the weights, for cuBLASLt

size_t code_bytes(int count, int width) { return round_up<size_t>(size_t{1} * count * width, 256); }
size_t total_bytes(int count, int width) { return code_bytes(count, width) + round_up(count, 256) * sizeof(float); }

Fp8Rows lay_out(uint8_t* memory, int count, int width) {
  return {memory, reinterpret_cast<float*>(memory + code_bytes(count, width)), count, width};
}

}  // namespace

void Fp8Product::operator()(const std::vector<DeviceTensor>& runs, ScaleRule rule, const Operand& in, Rows out,
                            Write write, Stream stream) {
  const int width = runs.front().columns, count = out.count;
  const Fp8Rows tokens = lay_out(inputs_.reserve<uint8_t>(backend_, total_bytes(count, width)), count, width);
  round_operand(in, tokens, stream);

  // A row of a slab has its codes, its scale and its unscaled sums.
  const int slab = slab_rows(width + sizeof(float) * (1 + count));
  for (int begin = 0; begin < out.width; begin += slab) {
    const int rows = std::min(slab, out.width - begin), padded = round_up(rows, kRowMultiple);
    const size_t weight_bytes = total_bytes(padded, width);
    uint8_t* memory = workspace_.reserve<uint8_t>(backend_, weight_bytes + sizeof(float) * count * padded);
    const Fp8Rows weights = lay_out(memory, padded, width);
    for_rows_of(runs, begin, begin + rows, [&](const DeviceTensor& run, int first_row, int taken, size_t at) {
      round_weights(run, first_row, rule, {weights.codes + at * width, weights.scales + at, taken, width}, stream);
    });

    const Rows part = columns_of(out, begin, rows);
    if (fuses_scales_ && rows == padded && blas_->scaled_gemm(weights, tokens, part, write, stream)) continue;
    if (rows < padded) backend_.zero(weights.codes + size_t{1} * rows * width, size_t{1} * (padded - rows) * width);
    const Rows sums{memory + weight_bytes, TensorType::F32, count, padded, padded};
    blas_->unscaled_gemm(weights, tokens, sums, stream);
    apply_scales(sums, weights.scales, tokens.scales, part, write, stream);
  }
}

}  // namespace pflash::gpu
