// The steps of core/row_steps.h. Where a step needs a whole row, a block keeps that in registers and reads it once.
#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 256, kMostThreads = 1024, kPiece = 8;
constexpr int kGatedPieces = kWidestGatedRow / kMostThreads / kPiece;
static_assert(kWidestNormedRow == kMostThreads * kPiece);

int threads_for(int width, int pieces) { return round_up(ceil_div(width, pieces * kPiece), kWarp); }

// Grid: rows.
__global__ void __launch_bounds__(kMostThreads) add_normed_kernel(NormedSum sum, Rows in, Rows out) {
  let_next_start();
  const int column = threadIdx.x * kPiece;
  const bool inside = column < in.width;
  float weights[kPiece] = {}, values[kPiece] = {}, sums[kPiece] = {};
  if (inside) load_values(sum.weight + column, weights);
  const float gain = sum.gain ? *sum.gain : 1;
  await_inputs();
  if (inside) load_values(in.row<float>(blockIdx.x) + column, values);
  if (inside && sum.write == Write::Add) load_values(out.row<float>(blockIdx.x) + column, sums);
  const float scale = rsqrtf(reduce_block(sum_of_squares(values), Sum{}) / in.width + sum.epsilon);
#pragma unroll
  for (int i = 0; i < kPiece; ++i) sums[i] = fmaf(values[i] * scale, weights[i], sums[i]) * gain;
  if (inside) store_values(out.row<float>(blockIdx.x) + column, sums);
}

// Grid: rows. Past the end, a repeated piece leaves the largest value alone.
template <class T>
__global__ void __launch_bounds__(kMostThreads) gate_kernel(Rows gates, Rows factors, Rows out, float* row_weights) {
  let_next_start();
  await_inputs();
  const auto column_of = [](int piece) -> int { return (piece * blockDim.x + threadIdx.x) * kPiece; };
  float values[kGatedPieces][kPiece], largest = 0;
#pragma unroll
  for (int piece = 0; piece < kGatedPieces; ++piece) {
    const int column = min(column_of(piece), out.width - kPiece);
    float others[kPiece];
    load_values(gates.row<T>(blockIdx.x) + column, values[piece]);
    load_values(factors.row<T>(blockIdx.x) + column, others);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      float& x = values[piece][i];
      x *= sigmoid(x * fmaf(0.07135482f * x, x, 1.59576912f)) * others[i];
      largest = fmaxf(largest, fabsf(x));
    }
  }
  const float scale = fminf(1, kLargestGated / reduce_block(largest, Largest{}));
  if (row_weights && threadIdx.x == 0) row_weights[blockIdx.x] /= scale;
#pragma unroll
  for (int piece = 0; piece < kGatedPieces; ++piece) {
#pragma unroll
    for (float& value : values[piece]) value *= scale;
    if (column_of(piece) < out.width) store_values(out.row<half>(blockIdx.x) + column_of(piece), values[piece]);
  }
}

// Grid: rows.
__global__ void __launch_bounds__(kThreads) undo_norm_kernel(Rows source, float epsilon, Rows product) {
  let_next_start();
  await_inputs();
  const float* values = source.row<float>(blockIdx.x);
  float squares = 0;
  for (int i = threadIdx.x; i < source.width; i += kThreads) squares = fmaf(values[i], values[i], squares);
  const float size = sqrtf(reduce_block(squares, Sum{}) / source.width + epsilon);
  for (int i = threadIdx.x; i < product.width; i += kThreads) product.row<float>(blockIdx.x)[i] *= size;
}

// Grid: rows x column slices.
__global__ void __launch_bounds__(kThreads) cap_kernel(float cap, Rows rows) {
  await_inputs();
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= rows.width) return;
  float& value = rows.row<float>(blockIdx.x)[column];
  value = cap * tanhf(value / cap);
}

}  // namespace

void add_normed(const NormedSum& sum, Rows in, Rows out, Stream stream) {
  launch<Start::Early>(add_normed_kernel, in.count, threads_for(in.width, 1), 0, stream, sum, in, out);
}

void gate_by_gelu(Rows gates, Rows factors, Rows out, float* row_weights, Stream stream) {
  launch<Start::Early>(gates.type == TensorType::F32 ? gate_kernel<float> : gate_kernel<half>, out.count,
                       threads_for(out.width, kGatedPieces), 0, stream, gates, factors, out, row_weights);
}

void undo_norm(Rows source, float epsilon, Rows product, Stream stream) {
  launch<Start::Early>(undo_norm_kernel, product.count, kThreads, 0, stream, source, epsilon, product);
}

void cap_softly(float cap, Rows rows, Stream stream) {
  launch<Start::Early>(cap_kernel, dim3(rows.count, ceil_div(rows.width, kThreads)), kThreads, 0, stream, cap, rows);
}

}  // namespace pflash::gpu
