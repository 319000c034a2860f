// The matrix product for prefill where there is no vendor's library.
#include "gpu/block_product.cuh"

namespace pflash::gpu {
namespace {

using namespace block_product;

// Rows past an operand's end repeat its last one.
__global__ void __launch_bounds__(kThreads, 2) gemm_kernel(const half* weights, Rows in, Rows out, Write write) {
  if (first_token() >= in.count) return;
  const CarriedHalves tokens(in.row<half>(0), in.stride,
                             [&](int row) { return min(first_token() + row, in.count - 1); });
  const CarriedHalves outputs(weights, in.width, [&](int row) { return min(first_output() + row, out.width - 1); });
  multiply(tokens, in.count - first_token(), outputs, in.width, PairWriter{out, write});
}

}  // namespace

void gemm(const uint16_t* weights, Rows in, Rows out, Write write, Stream stream) {
  launch(gemm_kernel, grid_for(out), kThreads, 0, stream, reinterpret_cast<const half*>(weights), in, out, write);
}

}  // namespace pflash::gpu
