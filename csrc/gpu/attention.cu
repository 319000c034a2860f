// Flash attention over F16 pages. Key tiles start at absolute multiples of 64, so a row's result does not depend on how
// the prompt was cut into chunks. Three tiles take 96 KB at head size 256, which fits every card from sm_80 on.
#include "gpu/softmax_tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = kTileRows / kFragment * kWarp;
constexpr int kSplits = 64;  // decode cuts a sequence into this many runs at most, which blocks read side by side

struct KeyRange {
  uint8_t* const* pages;
  int kv_head, begin, end;
};

// Query r of the block is `queries + r * stride`, and sees the keys up to `position + r * position_step`.
template <int HeadSize>
__device__ void attend_tiles(const AttentionLayer& layer, const half* queries, int stride, int count, int position,
                             int position_step, KeyRange range, RunningSoftmax<HeadSize>& state) {
  extern __shared__ uint4 shared[];
  using Tile = SharedTile<HeadSize>;
  const Tile query_tile{shared_address(shared)}, keys{query_tile.base + Tile::kBytes}, values{keys.base + Tile::kBytes};
  const auto fill = [&](const Tile& tile, const KvPlane& plane, int start) {
    tile.template fill<kThreads>(reinterpret_cast<const half*>(plane.at(range.pages, range.kv_head, start)), HeadSize,
                                 0, range.end - start);
  };
  const int first_query = warp_index() * kFragment;
  const bool active = first_query < count;

  query_tile.template fill<kThreads>(queries, stride, 0, count);
  fill(keys, layer.keys, range.begin);
  for (int start = range.begin; start < range.end; start += kTileRows) {
    await_copies();
    fill(values, layer.values, start);
    Accumulator logits[kKeyFragments] = {};
    if (active) {
#pragma unroll
      for (int column = 0; column < HeadSize; column += kFragment) {
        const OperandA query = query_tile.a(first_query, column);
#pragma unroll
        for (int i = 0; i < kKeyFragments; ++i) logits[i].add_product(query, keys.b(i * kFragment, column));
      }
    }

    await_copies();
    if (start + kTileRows < range.end) fill(keys, layer.keys, start + kTileRows);
    if (!active) continue;
    if (start + kTileRows - 1 > position) {
      const int last_visible[2] = {position + (first_query + Accumulator::row(0)) * position_step - start,
                                   position + (first_query + Accumulator::row(2)) * position_step - start};
      state.mask(logits, last_visible);
    }
    OperandA weights[kKeyFragments];
    state.absorb(logits, weights);
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
#pragma unroll
      for (int column = 0; column < HeadSize; column += kFragment) {
        state.mixed[column / kFragment].add_product(weights[i], values.b_transposed(i * kFragment, column));
      }
    }
  }
}

// Grid: heads x query tiles, longest first. Heads run together because they read the same keys.
template <int HeadSize>
__global__ void __launch_bounds__(kThreads)
    prefill_kernel(AttentionLayer layer, Span span, uint8_t* const* pages, Rows projected, Rows out) {
  const int head = blockIdx.x, offset = (gridDim.y - 1 - blockIdx.y) * kTileRows;
  const int first_row = span.first_row + offset, count = min(kTileRows, span.rows - offset);
  const int position = span.position + offset;
  RunningSoftmax<HeadSize> state;
  attend_tiles(layer, projected.row<half>(first_row) + layer.shape.query_at(head), projected.stride, count, position, 1,
               {pages + span.first_page, head / layer.shape.group(), 0, position + count}, state);
  state.write(layer.shape, head, projected, out, first_row + warp_index() * kFragment, first_row + count);
}

// The cut depends on the row's own length alone.
__device__ int split_length(int length) { return round_up(ceil_div(length, kSplits), kTileRows); }

template <int HeadSize>
struct Partial {
  float mixed[HeadSize], peak, total;
};

// Grid: splits x KV heads x rows. The queries of a block are the heads that share its KV head.
template <int HeadSize>
__global__ void __launch_bounds__(kThreads)
    decode_kernel(AttentionLayer layer, BatchTables tables, Rows projected, Partial<HeadSize>* partials) {
  const AttentionShape shape = layer.shape;
  const RowInfo info = tables.rows[blockIdx.z];
  const int length = info.position + 1, begin = blockIdx.x * split_length(length);
  if (begin >= length) return;
  const int kv_head = blockIdx.y, first_head = kv_head * shape.group();
  const KeyRange range{tables.pages + tables.spans[info.span].first_page, kv_head, begin,
                       min(begin + split_length(length), length)};
  RunningSoftmax<HeadSize> state;
  attend_tiles(layer, projected.row<half>(blockIdx.z) + shape.query_at(first_head), shape.query_at(1), shape.group(),
               info.position, 0, range, state);

  const float totals[2] = {state.total(0), state.total(1)};
#pragma unroll
  for (int i = 0; i < HeadSize / kFragment * 8; ++i) {
    const int member = warp_index() * kFragment + Accumulator::row(i % 8), side = Accumulator::side(i % 8);
    const int column = i / 8 * kFragment + Accumulator::column(i % 8);
    if (member >= shape.group()) continue;
    Partial<HeadSize>& partial = partials[(blockIdx.z * shape.heads + first_head + member) * kSplits + blockIdx.x];
    partial.mixed[column] = state.mixed[i / 8][i % 8];
    if (i < 4 && column == 0) {
      partial.peak = state.peaks[side];
      partial.total = totals[side];
    }
  }
}

// Grid: heads x rows, with one thread per column.
template <int HeadSize>
__global__ void merge_splits_kernel(AttentionShape shape, BatchTables tables, Rows projected,
                                    const Partial<HeadSize>* partials, Rows out) {
  static_assert(HeadSize >= kSplits);
  __shared__ float weights[kSplits];
  const int head = blockIdx.x, row = blockIdx.y, length = tables.rows[row].position + 1;
  const int splits = ceil_div(length, split_length(length));
  partials += (row * shape.heads + head) * kSplits;

  const bool has_split = threadIdx.x < splits;
  const float peak = has_split ? partials[threadIdx.x].peak : -INFINITY;
  const float weight = fast_exp2(peak - reduce_block(peak, Largest{}));
  if (has_split) weights[threadIdx.x] = weight;
  const float total = reduce_block(has_split ? weight * partials[threadIdx.x].total : 0, Sum{});

  float value = 0;
#pragma unroll 16
  for (int split = 0; split < splits; ++split) value = fmaf(weights[split], partials[split].mixed[threadIdx.x], value);
  value /= total;
  if (shape.gated)
    value *= sigmoid(__half2float(projected.row<half>(row)[shape.query_at(head) + HeadSize + threadIdx.x]));
  out.row<half>(row)[head * HeadSize + threadIdx.x] = __float2half(value);
}

}  // namespace

void attend_prefill(const AttentionLayer& layer, const Span& span, BatchTables tables, Rows projected, Rows out,
                    Stream stream) {
  with_head_size(layer.shape.head_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    launch(prefill_kernel<kSize>, dim3(layer.shape.heads, ceil_div(span.rows, kTileRows)), kThreads,
           3 * SharedTile<kSize>::kBytes, stream, layer, span, tables.pages, projected, out);
  });
}

size_t decode_attention_floats(const AttentionShape& shape, int rows) {
  return size_t{1} * rows * shape.heads * kSplits * (shape.head_size + 2);
}

void attend_decode(const AttentionLayer& layer, BatchTables tables, Rows projected, float* workspace, Rows out,
                   Stream stream) {
  const AttentionShape& shape = layer.shape;
  with_head_size(shape.head_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    auto* partials = reinterpret_cast<Partial<kSize>*>(workspace);
    launch(decode_kernel<kSize>, dim3(kSplits, shape.kv_heads, out.count), kThreads, 3 * SharedTile<kSize>::kBytes,
           stream, layer, tables, projected, partials);
    launch(merge_splits_kernel<kSize>, dim3(shape.heads, out.count), kSize, 0, stream, shape, tables, projected,
           partials, out);
  });
}

}  // namespace pflash::gpu
