// Flash attention over KV pages. Key tiles start at absolute multiples of 64, so a row's result does not depend on how
// the prompt was cut into chunks. A tile has one slice of a head. Three take up to 96 KB; with less, keys and values
// take turns in one.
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
  Sight sight;

  __device__ int count() const { return rows * heads; }
};

template <int HeadSize>
using SliceTile = SharedTile<kSliceWidth<HeadSize>>;

template <int HeadSize, bool Halves>
__device__ void fill_from_page(SliceTile<HeadSize> tile, const KvPlane& plane, KeyRange range, int start, int slice) {
  constexpr int kWidth = kSliceWidth<HeadSize>;
  const uint8_t* from = plane.at(range.pages, range.kv_head, start);
  const int count = range.end - start;
  if (Halves || plane.type == TensorType::F16) {
    return tile.template fill<kThreads>(reinterpret_cast<const half*>(from) + slice * kWidth, HeadSize, 0, count);
  }
  // Rows past the end repeat the last one, and are masked. A batch's loads are all issued before its first store.
  constexpr int kPieces = kWidth / 8 * kTileRows / kThreads,
                kBatch = kPieces < kLoadsInFlight ? kPieces : kLoadsInFlight;
  with_narrow_type(plane.type, [&](auto type) {
    uint4 pieces[kBatch];
    SharedAddress places[kBatch];
    int filled = 0;
    tile.template for_each_piece<kThreads>([&](int row, int column, SharedAddress to) {
      const uint8_t* token = from + min(row, count - 1) * static_cast<int>(plane.token_bytes);
      places[filled % kBatch] = to;
      pieces[filled++ % kBatch] = widen_piece<decltype(type)::value>(token, HeadSize, slice * kWidth + column);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (filled % kBatch == 0) store_shared(places[i], pieces[i]);
      }
    });
  });
}

template <int HeadSize, bool Halves>
__device__ inline void attend_tiles(const AttentionLayer& layer, Queries queries, KeyRange range, int slice, bool roomy,
                                    RunningSoftmax<HeadSize>& state) {
  extern __shared__ uint4 shared[];
  using Tile = SliceTile<HeadSize>;
  constexpr int kWidth = kSliceWidth<HeadSize>;
  const Tile query_tile{shared_address(shared)}, keys{query_tile.base + Tile::kBytes};
  const Tile values{keys.base + (roomy ? Tile::kBytes : 0)};
  const auto fill_queries = [&](int part) {
    query_tile.template for_each_piece<kThreads>([&](int query, int column, SharedAddress to) {
      const int inside = min(query, queries.count() - 1);
      const half* row = queries.projected.row<half>(queries.first_row + inside / queries.heads) + part * kWidth;
      copy_async(to, row + layer.shape.query_at(queries.first_head + inside % queries.heads) + column, query == inside);
    });
  };
  // The queries stay in their tile if they fit.
  const auto fill_keys = [&](int start, int part = 0) {
    if (start >= range.end) return;
    if constexpr (kSlices<HeadSize> > 1) fill_queries(part);
    fill_from_page<HeadSize, Halves>(keys, layer.keys, range, start, part);
  };
  const int first_query = wave_index() * kWaveRows;
  const bool active = first_query < queries.count();

  if constexpr (kSlices<HeadSize> == 1) fill_queries(0);
  fill_keys(range.begin);
  for (int start = range.begin; start < range.end; start += kTileRows) {
    await_copies();
    if (roomy) fill_from_page<HeadSize, Halves>(values, layer.values, range, start, slice);
    Accumulator logits[kKeyFragments] = {};
#pragma unroll 1
    for (int part = 0; part < kSlices<HeadSize>; ++part) {
      if (part > 0) {
        __syncthreads();
        fill_keys(start, part);
        await_copies();
      }
      if (!active) continue;
#pragma unroll
      for (int column = 0; column < kWidth; column += kFragment) {
        const OperandA query = query_tile.a(first_query, column);
#pragma unroll
        for (int i = 0; i < kKeyFragments; ++i) logits[i].add_product(query, keys.b(i * kFragment, column));
      }
    }

    await_copies();
    if (roomy) fill_keys(start + kTileRows);
    if (!roomy) fill_from_page<HeadSize, Halves>(values, layer.values, range, start, slice);
    OperandA weights[kKeyFragments];
    if (active) {
      state.mask_unseen(logits, queries.sight, queries.rows - 1, start,
                        [&](int query) { return min((first_query + query) / queries.heads, queries.rows - 1); });
      state.absorb(logits, weights);
    }
    if (!roomy) await_copies();
    if (active) {
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
#pragma unroll
        for (int column = 0; column < kWidth; column += kFragment) {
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

// Grid: slices of heads x query tiles, longest first, x spans. Heads run together because they read the same keys.
template <int HeadSize>
__global__ void __launch_bounds__(kThreads)
    prefill_kernel(AttentionLayer layer, SpanSet set, uint8_t* const* pages, Rows projected, Rows out, bool roomy) {
  const int head = blockIdx.x / kSlices<HeadSize>, slice = blockIdx.x % kSlices<HeadSize>;
  const int offset = (gridDim.y - 1 - blockIdx.y) * kTileRows;
  const Span span = set.spans[blockIdx.z];
  if (offset >= span.rows) return;
  const int first_row = span.first_row + offset, count = min(kTileRows, span.rows - offset);
  const Sight sight = Sight(set.sights[blockIdx.z]).from(offset);
  const KeyRange range{pages + span.first_page, head / layer.shape.group(), sight.first_key(0) / kTileRows * kTileRows,
                       sight.last_key(count - 1) + 1};
  RunningSoftmax<HeadSize> state;
  attend_tiles<HeadSize, true>(layer, {projected, first_row, count, head, 1, sight}, range, slice, roomy, state);
  state.write(layer.shape, head, projected, out, first_row + wave_index() * kWaveRows, first_row + count, slice);
}

// Splits start at multiples of their length, which depends on the row's own length alone, or on the window. The rows of
// a block meet at most kSplits of them, so split s can have place s % kSplits.
PFLASH_SHARED int split_length(int length, int window) {
  return round_up(window ? ceil_div(window + kTileRows, kSplits - 2) : ceil_div(length, kSplits), kTileRows);
}

// As many as a block's rows can meet.
int most_splits(const AttentionShape& shape, int rows) {
  if (!shape.window) return kSplits;
  const int keys = shape.window + std::min(rows, kTileRows / (shape.sees_ahead ? 1 : shape.group())) - 1;
  return ceil_div(keys - 1, split_length(0, shape.window)) + 1;
}

template <int HeadSize>
struct Partial {
  float mixed[HeadSize], peak, total;
};

// Grid: slices of splits x KV heads x rows. The queries of a block are the heads that share its KV head. Neighbouring
// rows of a sequence that are cut alike share one reading of the keys, in the block of the first of them.
// If a span sees ahead, it has at most a tile of rows, and each sees to its end.
template <int HeadSize, bool Halves>
__global__ void __launch_bounds__(kThreads)
    decode_kernel(AttentionLayer layer, BatchTables tables, Rows projected, Partial<HeadSize>* partials, bool roomy) {
  let_next_start();
  const AttentionShape shape = layer.shape;
  const int row = blockIdx.z, position = tables.rows[row].position;
  const Span span = tables.spans[tables.rows[row].span];
  const int end = span.position + span.rows, at_once = kTileRows / shape.group();
  const bool sees_all = shape.sees_ahead && span.sees_ahead, are_alike = shape.window || sees_all;
  const int split = split_length(sees_all ? end : position + 1, shape.window);
  const int first_alike = are_alike ? span.position : max(span.position, (split - kTileRows) * kSplits);
  const int length = min(position + at_once, are_alike ? end : min(end, split * kSplits));
  const int end_key = sees_all ? end : length;
  const Sight sight{position, shape.window, sees_all ? tables.rows + row : nullptr};
  const int first_tile = sight.first_key(0) / kTileRows * kTileRows, kv_head = blockIdx.y;
  const int own_split = first_tile / split + blockIdx.x / kSlices<HeadSize>, slice = blockIdx.x % kSlices<HeadSize>;
  const int begin = max(own_split * split, first_tile);
  if ((position - first_alike) % at_once != 0 || begin >= end_key) return await_inputs();
  prefetch(layer.keys.at(tables.pages + span.first_page, kv_head, begin));  // for its page's address
  await_inputs();
  const Queries queries{projected, row, length - position, kv_head * shape.group(), shape.group(), sight};
  RunningSoftmax<HeadSize> state;
  attend_tiles<HeadSize, Halves>(
      layer, queries, {tables.pages + span.first_page, kv_head, begin, min((own_split + 1) * split, end_key)}, slice,
      roomy, state);

#pragma unroll
  for (int side = 0; side < Accumulator::kSides; ++side) {
    const float total = state.total(side);
    const int query = wave_index() * kWaveRows + Accumulator::side_row(side);
    if (query >= queries.count()) continue;
    const int head = (row + query / queries.heads) * shape.heads + queries.first_head + query % queries.heads;
    Partial<HeadSize>& partial = partials[head * kSplits + own_split % kSplits];
    float* mixed = partial.mixed + slice * kSliceWidth<HeadSize>;
#pragma unroll
    for (int i = 0; i < state.kFragments * 8; ++i) {
      if (Accumulator::side(i % 8) != side) continue;
      mixed[i / 8 * kFragment + Accumulator::column(i % 8)] = state.mixed[i / 8][i % 8];
    }
    if (Accumulator::column(0) == 0 && slice == 0) {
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
  const int head = blockIdx.x, row = blockIdx.y, position = tables.rows[row].position;
  const int last_key = position + (shape.sees_ahead ? tables.rows[row].ahead : 0);
  const int length = split_length(last_key + 1, shape.window);
  const int first = Sight{position, shape.window}.first_key(0) / length, splits = last_key / length + 1 - first;
  partials += (row * shape.heads + head) * kSplits;
  const auto partial = [&](unsigned split) { return partials + (first + split) % kSplits; };

  const bool has_split = threadIdx.x < splits;
  await_inputs();
  const float gate =
      shape.gated ? __half2float(projected.row<half>(row)[shape.query_at(head) + HeadSize + threadIdx.x]) : 0;
  const float own_total = has_split ? partial(threadIdx.x)->total : 0;
  const float peak = has_split ? partial(threadIdx.x)->peak : -INFINITY;
  const float weight = fast_exp2(peak - reduce_block(peak, Largest{}));
  if (has_split) weights[threadIdx.x] = weight;
  const float total = reduce_block(has_split ? weight * own_total : 0, Sum{});

  float value = 0;
#pragma unroll 16
  for (int split = 0; split < splits; ++split) value = fmaf(weights[split], partial(split)->mixed[threadIdx.x], value);
  value /= total;
  if (shape.gated) value *= sigmoid(gate);
  out.row<half>(row)[head * HeadSize + threadIdx.x] = __float2half(value);
}

template <int HeadSize>
struct TileMemory {
  static_assert(2 * SliceTile<HeadSize>::kBytes <= kLeastSharedBytes);
  bool roomy;
  size_t bytes;
  explicit TileMemory(size_t limit)
      : roomy(3 * SliceTile<HeadSize>::kBytes <= limit), bytes((2 + roomy) * SliceTile<HeadSize>::kBytes) {}
};

}  // namespace

void attend_prefill(const AttentionLayer& layer, const SpanSet& set, uint8_t* const* pages, Rows projected, Rows out,
                    size_t shared_bytes, Stream stream) {
  with_head_size(layer.shape.head_size, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    const TileMemory<kSize> memory(shared_bytes);
    launch(prefill_kernel<kSize>, dim3(layer.shape.heads * kSlices<kSize>, ceil_div(set.longest, kTileRows), set.count),
           kThreads, memory.bytes, stream, layer, set, pages, projected, out, memory.roomy);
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
                         dim3(most_splits(shape, out.count) * kSlices<kSize>, shape.kv_heads, out.count), kThreads,
                         memory.bytes, stream, layer, tables, projected, partials, memory.roomy);
    launch<Start::Early>(merge_splits_kernel<kSize>, dim3(shape.heads, out.count), kSize, 0, stream, shape, tables,
                         projected, partials, out);
  });
}

}  // namespace pflash::gpu
