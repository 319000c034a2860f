// Flash attention over KV pages. Key tiles start at absolute multiples of 64, so a row's result does not depend on how
// the prompt was cut into chunks. Three tiles take 96 KB at head size 256; with less, keys and values take turns in
// one.
#include "gpu/kv.cuh"
#include "gpu/softmax_tiles.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = kTileThreads;

struct KeyRange {
  uint8_t* const* pages;
  int kv_head, begin, end;
};

// `heads` neighbouring heads of each of `rows` consecutive rows, row by row.
struct Queries {
  Rows projected;
  int first_row, rows, first_head, heads;
  int position;  // of the first row

  __device__ int count() const { return rows * heads; }
};

template <int HeadSize, bool Halves>
__device__ void fill_from_page(SharedTile<HeadSize> tile, const KvPlane& plane, KeyRange range, int start) {
  const uint8_t* from = plane.at(range.pages, range.kv_head, start);
  const int count = range.end - start;
  if (Halves || plane.type == TensorType::F16) {
    return tile.template fill<kThreads>(reinterpret_cast<const half*>(from), HeadSize, 0, count);
  }
  // Rows past the end repeat the last one, and are masked. A batch's loads are all issued before its first store.
  constexpr int kBatch =
      HeadSize / 8 * kTileRows / kThreads < kLoadsInFlight ? HeadSize / 8 * kTileRows / kThreads : kLoadsInFlight;
  with_narrow_type(plane.type, [&](auto type) {
    uint4 pieces[kBatch];
    SharedAddress places[kBatch];
    int filled = 0;
    tile.template for_each_piece<kThreads>([&](int row, int column, SharedAddress to) {
      const uint8_t* token = from + min(row, count - 1) * static_cast<int>(plane.token_bytes);
      places[filled % kBatch] = to;
      pieces[filled++ % kBatch] = widen_piece<decltype(type)::value>(token, HeadSize, column);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (filled % kBatch == 0) store_shared(places[i], pieces[i]);
      }
    });
  });
}

template <int HeadSize, bool Halves>
__device__ inline void attend_tiles(const AttentionLayer& layer, Queries queries, KeyRange range, bool roomy,
                                    RunningSoftmax<HeadSize>& state) {
  extern __shared__ uint4 shared[];
  using Tile = SharedTile<HeadSize>;
  const Tile query_tile{shared_address(shared)}, keys{query_tile.base + Tile::kBytes};
  const Tile values{keys.base + (roomy ? Tile::kBytes : 0)};
  const auto fill_keys = [&](int start) {
    if (start < range.end) fill_from_page<HeadSize, Halves>(keys, layer.keys, range, start);
  };
  const int first_query = wave_index() * kWaveRows;
  const bool active = first_query < queries.count();

  query_tile.template for_each_piece<kThreads>([&](int query, int column, SharedAddress to) {
    const int inside = min(query, queries.count() - 1);
    const half* row = queries.projected.row<half>(queries.first_row + inside / queries.heads);
    copy_async(to, row + layer.shape.query_at(queries.first_head + inside % queries.heads) + column, query == inside);
  });
  fill_keys(range.begin);
  for (int start = range.begin; start < range.end; start += kTileRows) {
    await_copies();
    if (roomy) fill_from_page<HeadSize, Halves>(values, layer.values, range, start);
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
    if (roomy) fill_keys(start + kTileRows);
    if (!roomy) fill_from_page<HeadSize, Halves>(values, layer.values, range, start);
    OperandA weights[kKeyFragments];
    if (active) {
      if (start + kTileRows - 1 > queries.position) {
        state.mask(logits, [&](int row) { return queries.position + (first_query + row) / queries.heads - start; });
      }
      state.absorb(logits, weights);
    }
    if (!roomy) await_copies();
    if (active) {
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
#pragma unroll
        for (int column = 0; column < HeadSize; column += kFragment) {
          state.mixed[column / kFragment].add_product(weights[i], values.b_transposed(i * kFragment, column));
        }
      }
    }
    if (!roomy) {
      __syncthreads();
      fill_keys(start + kTileRows);
    }
  }
}

// Grid: heads x query tiles, longest first. Heads run together because they read the same keys.
template <int HeadSize>
__global__ void __launch_bounds__(kThreads)
    prefill_kernel(AttentionLayer layer, Span span, uint8_t* const* pages, Rows projected, Rows out, bool roomy) {
  const int head = blockIdx.x, offset = (gridDim.y - 1 - blockIdx.y) * kTileRows;
  const int first_row = span.first_row + offset, count = min(kTileRows, span.rows - offset);
  const int position = span.position + offset;
  RunningSoftmax<HeadSize> state;
  attend_tiles<HeadSize, true>(layer, {projected, first_row, count, head, 1, position},
                               {pages + span.first_page, head / layer.shape.group(), 0, position + count}, roomy,
                               state);
  state.write(layer.shape, head, projected, out, first_row + wave_index() * kWaveRows, first_row + count);
}

// The cut depends on the row's own length alone.
__device__ int split_length(int length) { return round_up(ceil_div(length, kSplits), kTileRows); }

template <int HeadSize>
struct Partial {
  float mixed[HeadSize], peak, total;
};

// Grid: splits x KV heads x rows. The queries of a block are the heads that share its KV head. Neighbouring rows of a
// sequence that are cut alike share one reading of the keys, in the block of the first of them.
template <int HeadSize, bool Halves>
__global__ void __launch_bounds__(kThreads)
    decode_kernel(AttentionLayer layer, BatchTables tables, Rows projected, Partial<HeadSize>* partials, bool roomy) {
  let_next_start();
  await_inputs();
  const AttentionShape shape = layer.shape;
  const int row = blockIdx.z, position = tables.rows[row].position, split = split_length(position + 1);
  const Span span = tables.spans[tables.rows[row].span];
  const int first_alike = max(span.position, (split - kTileRows) * kSplits), at_once = kTileRows / shape.group();
  const int length = min(position + at_once, min(span.position + span.rows, split * kSplits));
  const int begin = blockIdx.x * split, kv_head = blockIdx.y;
  if ((position - first_alike) % at_once != 0 || begin >= length) return;
  const Queries queries{projected, row, length - position, kv_head * shape.group(), shape.group(), position};
  RunningSoftmax<HeadSize> state;
  attend_tiles<HeadSize, Halves>(
      layer, queries, {tables.pages + span.first_page, kv_head, begin, min(begin + split, length)}, roomy, state);

#pragma unroll
  for (int side = 0; side < Accumulator::kSides; ++side) {
    const float total = state.total(side);
    const int query = wave_index() * kWaveRows + Accumulator::side_row(side);
    if (query >= queries.count()) continue;
    const int head = (row + query / queries.heads) * shape.heads + queries.first_head + query % queries.heads;
    Partial<HeadSize>& partial = partials[head * kSplits + blockIdx.x];
#pragma unroll
    for (int i = 0; i < HeadSize / kFragment * 8; ++i) {
      if (Accumulator::side(i % 8) != side) continue;
      partial.mixed[i / 8 * kFragment + Accumulator::column(i % 8)] = state.mixed[i / 8][i % 8];
    }
    if (Accumulator::column(0) == 0) {
      partial.peak = state.peaks[side];
      partial.total = total;
    }
  }
}

// Grid: heads x rows, with one thread per column.
template <int HeadSize>
__global__ void merge_splits_kernel(AttentionShape shape, BatchTables tables, Rows projected,
                                    const Partial<HeadSize>* partials, Rows out) {
  static_assert(HeadSize >= kSplits);
  __shared__ float weights[kSplits];
  let_next_start();
  await_inputs();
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

template <int HeadSize>
struct TileMemory {
  static_assert(2 * SharedTile<HeadSize>::kBytes <= kLeastSharedBytes);
  bool roomy;
  size_t bytes;
  explicit TileMemory(size_t limit)
      : roomy(3 * SharedTile<HeadSize>::kBytes <= limit), bytes((2 + roomy) * SharedTile<HeadSize>::kBytes) {}
};

}  // namespace

void attend_prefill(const AttentionLayer& layer, const Span& span, BatchTables tables, Rows projected, Rows out,
                    size_t shared_bytes, Stream stream) {
  with_head_size(layer.shape.head_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    const TileMemory<kSize> memory(shared_bytes);
    launch(prefill_kernel<kSize>, dim3(layer.shape.heads, ceil_div(span.rows, kTileRows)), kThreads, memory.bytes,
           stream, layer, span, tables.pages, projected, out, memory.roomy);
  });
}

void attend_decode(const AttentionLayer& layer, BatchTables tables, Rows projected, float* workspace, Rows out,
                   size_t shared_bytes, Stream stream) {
  const AttentionShape& shape = layer.shape;
  with_head_size(shape.head_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    const TileMemory<kSize> memory(shared_bytes);
    auto* partials = reinterpret_cast<Partial<kSize>*>(workspace);
    launch<Start::Early>(layer.has_halves() ? decode_kernel<kSize, true> : decode_kernel<kSize, false>,
                         dim3(kSplits, shape.kv_heads, out.count), kThreads, memory.bytes, stream, layer, tables,
                         projected, partials, memory.roomy);
    launch<Start::Early>(merge_splits_kernel<kSize>, dim3(shape.heads, out.count), kSize, 0, stream, shape, tables,
                         projected, partials, out);
  });
}

}  // namespace pflash::gpu
