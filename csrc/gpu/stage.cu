// Prepares the input of a matrix product: norm or SwiGLU, then F16 or 8 bits.
#include <algorithm>

#include "gpu/operand.cuh"

namespace pflash::gpu {
namespace {

constexpr int kGroupLanes = kGroup / kPerThread;

// Every lane of the warp must call this; lanes past the row pass `inside` = false.
__device__ void quantize(const float (&values)[kPerThread], QuantRows out, size_t index, bool inside) {
  float peak = 0;
#pragma unroll
  for (const float value : values) peak = fmaxf(peak, fabsf(value));
  peak = reduce_lanes<kGroupLanes>(peak, Largest{});
  const float inverse = peak > 1e-30f ? 127 / peak : 0;

  Packed<int8_t, kPerThread> codes;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const float code = rintf(values[i] * inverse);
    codes.values[i] = static_cast<int8_t>(code);
    sum += code;
  }
  sum = reduce_lanes<kGroupLanes>(sum, Sum{});
  if (!inside) return;
  *reinterpret_cast<Packed<int8_t, kPerThread>*>(out.codes + index) = codes;
  const float scale = isnan(sum) ? sum : peak / 127;  // rounding must not hide a NaN
  if (index % kGroup == 0) out.groups[index / kGroup] = {scale, scale * sum};
}

__device__ void store_interleaved(half* row, int column, const float (&values)[kPerThread]) {
  half* first = row + column / (4 * kGroup) * (4 * kGroup) + column % kGroup * 4 + column / kGroup % 4 * 2;
#pragma unroll
  for (int i = 0; i < kPerThread; i += 2) store_values(first + 4 * i, {values[i], values[i + 1]});
}

// Grid: rows x column slices.
template <Operand::Step Step>
__global__ void __launch_bounds__(kRowThreads)
    stage_kernel(Operand in, Rows halves, Rows interleaved, QuantRows quantised) {
  let_next_start();
  const int own = blockIdx.y * kRowSweep + threadIdx.x * kPerThread;
  const int row = blockIdx.x, width = halves.width;
  // Beside a product's copies every trip to memory is slow, so the first piece is asked for before the norm is known.
  OperandPiece<Step> piece;
  if (own < width) piece.load_weights(in, own);
  await_inputs();
  if (own < width) piece.load(in, row, own, width);
  const float norm = norm_factor<Step>(in, row, width);
  for (int start = blockIdx.y * kRowSweep; start < width; start += gridDim.y * kRowSweep) {
    const int column = start + threadIdx.x * kPerThread;
    const bool inside = column < width;
    float values[kPerThread] = {};
    if (inside) {
      if (column != own) piece.load_weights(in, column), piece.load(in, row, column, width);
      piece.apply_step(norm, values);
      if (halves.data) store_values(halves.row<half>(row) + column, values);
      if (interleaved.data) store_interleaved(interleaved.row<half>(row), column, values);
    }
    if (quantised.codes) quantize(values, quantised, size_t{1} * row * width + column, inside);
  }
}

// Grid: rows. The last row of a span also serves the first, so that nobody else touches what is carried.
__global__ void __launch_bounds__(kRowThreads) shift_kernel(RowShift shift, BatchTables tables, Rows in, Rows out) {
  const int row = blockIdx.x;
  const Span span = tables.spans[tables.rows[row].span];
  const float* values = in.row<float>(row);
  float squares = 0;
  for (int i = threadIdx.x; i < in.width; i += kRowThreads) squares = fmaf(values[i], values[i], squares);
  const float scale = rsqrtf(reduce_block(squares, Sum{}) / in.width + shift.epsilon);
  const bool is_last = row == span.first_row + span.rows - 1;
  float* next = is_last ? span.recurrent : out.row<float>(row + 1);
  for (int i = threadIdx.x; i < in.width; i += kRowThreads) {
    if (is_last) out.row<float>(span.first_row)[i] = next[i];
    if (!(is_last && span.is_tentative)) next[i] = values[i] * scale * shift.norm[i];
  }
}

}  // namespace

void shift_rows(const RowShift& shift, BatchTables tables, Rows in, Rows out, Stream stream) {
  launch(shift_kernel, in.count, kRowThreads, 0, stream, shift, tables, in, out);
}

void stage(const Operand& in, Rows halves, Rows interleaved, QuantRows quantised, Phase phase, Stream stream) {
  using Step = Operand::Step;
  // Each slice of a normed row reads the whole row, which only pays when there are too few rows to fill the card.
  const bool sliced = phase == Phase::Decode || in.step != Step::RmsNorm;
  const dim3 grid(in.rows.count, sliced ? ceil_div(halves.width, kRowSweep) : 1);
  const auto kernel = in.step == Step::RmsNorm  ? stage_kernel<Step::RmsNorm>
                      : in.step == Step::SwiGlu ? stage_kernel<Step::SwiGlu>
                                                : stage_kernel<Step::None>;
  const int threads =
      std::min(kRowThreads, round_up(ceil_div(halves.width, kPerThread), 64));  // whole waves on any card
  launch<Start::Early>(kernel, grid, threads, 0, stream, in, halves, interleaved, quantised);
}

}  // namespace pflash::gpu
