#include "gpu/cuda/fp8_product.h"

#include "gpu/slabs.h"

namespace pflash::gpu {

constexpr int kRowMultiple = 16;  // of the weights, for cuBLASLt

void Fp8Product::operator()(const Matrix& matrix, const Operand& in, const Memory::Product& memory, Rows out,
                            Write write, Stream stream) {
  const int width = matrix.columns(), count = out.count;
  const Fp8Rows tokens = memory.rounded;
  round_operand(in, tokens, stream);

  for (int begin = 0; begin < out.width; begin += memory.slab_rows) {
    const int rows = std::min(memory.slab_rows, out.width - begin), padded = round_up(rows, kRowMultiple);
    const Fp8Rows weights = Fp8Rows::in(memory.slab, padded, width);
    for_rows_of(runs_of(matrix), begin, begin + rows, [&](const DeviceTensor& run, int first, int taken, size_t at) {
      const Fp8Rows share{weights.codes + at * width, weights.scales + at, taken, width};
      round_weights(run, first, matrix.fp8().rule, share, stream);
    });

    const Rows part = columns_of(out, begin, rows);
    if (fuses_scales_ && rows == padded && blas_->scaled_gemm(weights, tokens, part, write, stream)) continue;
    if (rows < padded) backend_.zero(weights.codes + size_t{1} * rows * width, size_t{1} * (padded - rows) * width);
    const Rows sums{memory.slab + Fp8Rows::bytes(padded, width), TensorType::F32, count, padded, padded};
    blas_->unscaled_gemm(weights, tokens, sums, stream);
    apply_scales(sums, weights.scales, tokens.scales, part, write, stream);
  }
}

}  // namespace pflash::gpu
