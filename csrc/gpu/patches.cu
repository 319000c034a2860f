// The steps of a vision tower.
#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = 256;

__device__ float value_at(Rows rows, int row, int column) {
  return rows.type == TensorType::F32 ? rows.row<float>(row)[column] : __half2float(rows.row<half>(row)[column]);
}

// The block fills its row.
template <class Value>
__device__ void fill_row(Rows out, Value value) {
  for (int column = threadIdx.x; column < out.width; column += kThreads) {
    const float result = value(column);
    if (out.type == TensorType::F32) {
      out.row<float>(blockIdx.x)[column] = result;
    } else {
      out.row<half>(blockIdx.x)[column] = __float2half(saturate_half(result));
    }
  }
}

__global__ void __launch_bounds__(kThreads) cut_kernel(Pixels pixels, Rows out) {
  const PatchOrder::Place place = pixels.order.place(blockIdx.x);
  fill_row(out, [&](int column) { return pixels.value(place, column); });
}

__global__ void __launch_bounds__(kThreads) blend_kernel(RowBlend blend, Rows out) {
  const int row = blockIdx.x;
  fill_row(out, [&](int column) { return out.row<float>(row)[column] + blend.value(row, column, out.width); });
}

__global__ void __launch_bounds__(kThreads) adjust_kernel(Adjustment how, Rows in, Rows out) {
  const int row = blockIdx.x;
  fill_row(out, [&](int column) {
    const float factor = how.factors.data ? value_at(how.factors, row, column) : 1;
    return how.bounds.of(value_at(in, row, column) * factor + (how.offsets ? how.offsets[column] : 0));
  });
}

// Grid: rows. A warp takes a head at a time, and a lane four of its values.
__global__ void __launch_bounds__(kThreads) norm_heads_kernel(GridHeads heads, AttentionShape shape, Rows projected) {
  const int size = shape.head_size, column = 4 * lane_index();
  for (int head = warp_index(); head < 3 * shape.heads; head += kThreads / kWarp) {
    half* at = projected.row<half>(blockIdx.x) + head * size + column;
    float values[4] = {}, weights[4];
    if (column < size) load_values(at, values);
    const float scale = rsqrtf(reduce_lanes(sum_of_squares(values), Sum{}) / size + heads.epsilon);
    if (column >= size) continue;
    load_values(heads.norms + head / shape.heads * size + column, weights);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] *= scale * weights[i];
    store_values(at, values);
  }
}

// Grid: sets of threads x (queries, then keys). A thread turns two neighbouring pairs in every head of a row.
__global__ void __launch_bounds__(kThreads) turn_kernel(GridHeads heads, AttentionShape shape, Rows projected) {
  const int size = shape.head_size, thread = blockIdx.x * kThreads + threadIdx.x;
  const int row = thread / (size / 4), index = thread % (size / 4) * 2;
  if (row >= projected.count) return;
  const PatchOrder::Place place = heads.order.place(row);
  const GridHeads::Pair pair = heads.pair(place, index, size);
  float sines[2], cosines[2];
  sincosf(pair.angle, &sines[0], &cosines[0]);
  sincosf(heads.pair(place, index + 1, size).angle, &sines[1], &cosines[1]);
  half* head = projected.row<half>(row) + blockIdx.y * shape.key_at(0);
  for (int done = 0; done < shape.heads; ++done, head += size) {
    float x[2], y[2];
    load_values(head + pair.first, x);
    load_values(head + pair.second, y);
    store_values(head + pair.first, {x[0] * cosines[0] - y[0] * sines[0], x[1] * cosines[1] - y[1] * sines[1]});
    store_values(head + pair.second, {x[0] * sines[0] + y[0] * cosines[0], x[1] * sines[1] + y[1] * cosines[1]});
  }
}

}  // namespace

void cut_patches(const Pixels& pixels, Rows out, Stream stream) {
  launch(cut_kernel, out.count, kThreads, 0, stream, pixels, out);
}

void add_blend(const RowBlend& blend, Rows out, Stream stream) {
  launch(blend_kernel, out.count, kThreads, 0, stream, blend, out);
}

void adjust(const Adjustment& how, Rows in, Rows out, Stream stream) {
  launch(adjust_kernel, out.count, kThreads, 0, stream, how, in, out);
}

void turn_heads(const GridHeads& heads, const AttentionShape& shape, Rows projected, Stream stream) {
  if (heads.norms) launch(norm_heads_kernel, projected.count, kThreads, 0, stream, heads, shape, projected);
  const dim3 grid(ceil_div(projected.count * (shape.head_size / 4), kThreads), 2);
  launch(turn_kernel, grid, kThreads, 0, stream, heads, shape, projected);
}

}  // namespace pflash::gpu
