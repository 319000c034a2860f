// The steps of an encoder. No result depends on the other spans of the batch.
#include "gpu/softmax_tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 256, kNormRows = kThreads / kWarp;
template <int HeadSize>
using Tile = SharedTile<HeadSize <= 64 ? 64 : 128>;  // a head may fill only a part of it

// Grid: sets of rows, a warp to each. A lane only reads back what it wrote itself.
__global__ void __launch_bounds__(kThreads) layer_norm_kernel(LayerNorm norm, Rows residual, Rows normed) {
  constexpr int kRun = 4, kSweep = kRun * kWarp;
  const int row = blockIdx.x * kNormRows + warp_index(), first = lane_index() * kRun, end = residual.width;
  if (row >= residual.count) return;
  float* values = residual.row<float>(row);
  const float* offsets = norm.offsets_of(row, residual.width);
  float run[kRun], other[kRun] = {}, bias[kRun], sum = 0, squares = 0;
  for (int column = first; column < end; column += kSweep) {
    load_values(values + column, run);
    if (offsets) load_values(offsets + column, other);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum += run[i] += other[i];
    if (offsets) store_values(values + column, run);
  }
  const float mean = norm.is_centred * reduce_lanes(sum, Sum{}) / residual.width;
  for (int column = first; column < end; column += kSweep) {
    load_values(values + column, run);
#pragma unroll
    for (int i = 0; i < kRun; ++i) squares = fmaf(run[i] - mean, run[i] - mean, squares);
  }
  const float scale = rsqrtf(reduce_lanes(squares, Sum{}) / residual.width + norm.epsilon);
  for (int column = first; column < end; column += kSweep) {
    load_values(values + column, run);
    load_values(norm.weight + column, other);
    load_values(norm.bias + column, bias);
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = fmaf((run[i] - mean) * scale, other[i], bias[i]);
    store_values(normed.row<half>(row) + column, run);
    if (norm.replaces) store_values(values + column, run);
  }
}

// A thread takes eight values.
__global__ void __launch_bounds__(kThreads) activate_kernel(Activation activation, const float* bias, Rows rows) {
  const int pieces = rows.width / 8, piece = blockIdx.x * kThreads + threadIdx.x;
  if (piece / pieces >= rows.count) return;
  const int column = piece % pieces * 8;
  half* at = rows.row<half>(piece / pieces) + column;
  float values[8], biases[8] = {};
  load_values(at, values);
  if (bias) load_values(bias + column, biases);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = saturate_half(activated(activation, values[i] + biases[i]));
  store_values(at, values);
}

// One head of up to kTileRows rows. The rows past `count` are zero, and so is the rest of the last fragment.
template <int HeadSize>
__device__ void fill_head(Tile<HeadSize> tile, Rows projected, int first_row, int count, int first_column) {
  tile.template for_each_piece<kTileThreads>([&](int row, int column, SharedAddress to) {
    const half* from = projected.row<half>(first_row + min(row, count - 1)) + first_column;
    if (column >= round_up(HeadSize, kFragment)) return;
    copy_async(to, from + min(column, HeadSize - 8), row < count && column < HeadSize);
  });
}

// Grid: spans x heads x tiles of the longest span.
template <int HeadSize>
__global__ void __launch_bounds__(kTileThreads)
    both_ways_kernel(AttentionShape shape, const Span* spans, Rows projected, Rows out) {
  constexpr int kBytes = Tile<HeadSize>::kBytes;
  __shared__ __align__(128) uint8_t shared[3 * kBytes];
  const Span span = spans[blockIdx.x];
  const int head = blockIdx.y, kv_head = head / shape.group(), offset = blockIdx.z * kTileRows;
  if (offset >= span.rows) return;
  const Tile<HeadSize> queries{shared_address(shared)}, keys{queries.base + kBytes}, values{keys.base + kBytes};
  const int first_query = wave_index() * kWaveRows;
  const bool active = offset + first_query < span.rows;

  RunningSoftmax<HeadSize> state;
  fill_head<HeadSize>(queries, projected, span.first_row + offset, span.rows - offset, shape.query_at(head));
  for (int start = 0; start < span.rows; start += kTileRows) {
    const int count = span.rows - start;
    fill_head<HeadSize>(keys, projected, span.first_row + start, count, shape.key_at(kv_head));
    fill_head<HeadSize>(values, projected, span.first_row + start, count, shape.value_at(kv_head));
    await_copies();
    if (active) {
      Accumulator logits[kKeyFragments] = {};
#pragma unroll
      for (int column = 0; column < HeadSize; column += kFragment) {
        const OperandA query = queries.a(first_query, column);
#pragma unroll
        for (int i = 0; i < kKeyFragments; ++i) logits[i].add_product(query, keys.b(i * kFragment, column));
      }
      OperandA weights[kKeyFragments];
      state.mask(logits, [&](int) { return count - 1; });
      state.absorb(logits, weights);
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
#pragma unroll
        for (int column = 0; column < HeadSize; column += kFragment) {
          state.mixed[column / kFragment].add_product(weights[i], values.b_transposed(i * kFragment, column));
        }
      }
    }
    __syncthreads();
  }
  if (active)
    state.write(shape, head, projected, out, span.first_row + offset + first_query, span.first_row + span.rows);
}

// Grid: spans x sets of columns.
__global__ void __launch_bounds__(kThreads) pool_kernel(Pooling pooling, const Span* spans, Rows in, Rows out) {
  const Span span = spans[blockIdx.x];
  const int column = blockIdx.y * kThreads + threadIdx.x, count = pooling == Pooling::Mean ? span.rows : 1;
  if (column >= out.width) return;
  float sum = 0;
  for (int row = 0; row < count; ++row) sum += in.row<float>(span.first_row + row)[column];
  out.row<float>(blockIdx.x)[column] = sum / count;
}

}  // namespace

void layer_norm(const LayerNorm& norm, Rows residual, Rows normed, Stream stream) {
  launch(layer_norm_kernel, ceil_div(residual.count, kNormRows), kThreads, 0, stream, norm, residual, normed);
}

void activate(Activation activation, const float* bias, Rows rows, Stream stream) {
  launch(activate_kernel, ceil_div(rows.count * (rows.width / 8), kThreads), kThreads, 0, stream, activation, bias,
         rows);
}

void attend_both_ways(const AttentionShape& shape, const Batch& batch, Rows projected, Rows out, Stream stream) {
  const dim3 grid(static_cast<unsigned>(batch.spans.size()), shape.heads, ceil_div(batch.longest_span(), kTileRows));
  const auto kernel = shape.head_size == 32   ? both_ways_kernel<32>
                      : shape.head_size == 64 ? both_ways_kernel<64>
                                              : both_ways_kernel<kTowerHead>;
  launch(kernel, grid, kTileThreads, 0, stream, shape, batch.tables.spans, projected, out);
}

void pool_spans(Pooling pooling, const Span* spans, Rows in, Rows out, Stream stream) {
  launch(pool_kernel, dim3(out.count, ceil_div(out.width, kThreads)), kThreads, 0, stream, pooling, spans, in, out);
}

}  // namespace pflash::gpu
