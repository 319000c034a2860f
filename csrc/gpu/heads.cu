// Per-head work on projected rows, one warp to a head: bias, norm, RoPE, and storing keys and values.
#include "gpu/kv.cuh"

namespace pflash::gpu {
namespace {

constexpr int kWarps = 8;

// Leaves the biased and normed head in `out`, which is shared by the warp. A norm may have no weights.
__device__ void load_head(const half* row, int column, int size, const float* bias, bool is_normed, const float* norm,
                          float epsilon, float* out) {
  constexpr int kAtOnce = 4, kSweep = 2 * kWarp;  // pairs in flight
  float squares = 0;
  for (int first = 2 * lane_index(); first < size; first += kAtOnce * kSweep) {
    uint32_t pairs[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k)
      pairs[k] = *reinterpret_cast<const uint32_t*>(row + column + min(first + k * kSweep, size - 2));
#pragma unroll
    for (int k = 0; k < 2 * kAtOnce; ++k) {
      const int i = first + k / 2 * kSweep + k % 2;
      if (i >= size) continue;
      out[i] = unpack_pair(pairs[k / 2], k % 2) + (bias ? bias[column + i] : 0);
      squares = fmaf(out[i], out[i], squares);
    }
  }
  if (is_normed) {
    const float scale = rsqrtf(reduce_lanes(squares, Sum{}) / size + epsilon);
    sync_warp();
#pragma unroll 8
    for (int i = lane_index(); i < size; i += kWarp) out[i] *= scale * (norm ? norm[i] : 1);
  }
  sync_warp();
}

__device__ void turn_pair(float* head, int pair, int pairs, bool adjacent, float gain, float sine, float cosine) {
  const int first = adjacent ? 2 * pair : pair, second = first + (adjacent ? 1 : pairs);
  const float x = gain * head[first], y = gain * head[second];
  head[first] = x * cosine - y * sine;
  head[second] = x * sine + y * cosine;
}

PFLASH_SHARED int stored_heads(const AttentionShape& shape) { return shape.stores() ? 2 * shape.kv_heads : 0; }

// Grid: rows x sets of heads, counting query heads, then key heads, then value heads. Queries are rewritten in place.
__global__ void __launch_bounds__(kWarps* kWarp)
    prepare_attention_kernel(AttentionLayer layer, BatchTables tables, Rows projected) {
  extern __shared__ float heads[];  // one for each warp, then the sines and the cosines
  let_next_start();
  const AttentionShape shape = layer.shape;
  const RowInfo info = tables.rows[blockIdx.x];
  const int pairs = shape.rotary_size / 2;
  float *sines = heads + kWarps * shape.head_size, *cosines = sines + pairs;
  if (threadIdx.x < pairs)
    sincosf(info.rotary_position(threadIdx.x) * layer.frequencies[threadIdx.x], &sines[threadIdx.x],
            &cosines[threadIdx.x]);
  __syncthreads();

  const int index = blockIdx.y * kWarps + warp_index(), kv_index = index - shape.heads;
  if (kv_index >= stored_heads(shape)) return await_inputs();
  const bool is_query = kv_index < 0, is_value = kv_index >= shape.kv_heads;
  half* row = projected.row<half>(blockIdx.x);
  const int column = is_query   ? shape.query_at(index)
                     : is_value ? shape.value_at(kv_index - shape.kv_heads)
                                : shape.key_at(kv_index);
  const float* norm = is_query ? layer.query_norm : is_value ? nullptr : layer.key_norm;
  float* head = heads + warp_index() * shape.head_size;
  const KvPlane plane = is_query ? KvPlane{TensorType::F16, 0, 0} : is_value ? layer.values : layer.keys;
  uint8_t* const* pages = tables.pages + tables.spans[info.span].first_page;
  uint8_t* to =
      is_query ? reinterpret_cast<uint8_t*>(row + column) : plane.at(pages, kv_index % shape.kv_heads, info.position);
  if (norm && 8 * lane_index() < shape.head_size) prefetch(norm + 8 * lane_index());
  await_inputs();
  load_head(row, column, shape.head_size, layer.bias, is_value ? shape.norms_values : norm != nullptr, norm,
            layer.epsilon, head);

  for (int pair = lane_index(); !is_value && pair < pairs; pair += kWarp) {
    turn_pair(head, pair, pairs, shape.adjacent_pairs, shape.rotary_gain, sines[pair], cosines[pair]);
  }
  sync_warp();

  store_token(plane.type, head, shape.head_size, to);
  if (is_query && shape.gated && layer.bias) {
    for (int i = column + shape.head_size + lane_index(); i < column + 2 * shape.head_size; i += kWarp) {
      row[i] = __float2half(__half2float(row[i]) + layer.bias[i]);
    }
  }
}

__global__ void __launch_bounds__(kWarps* kWarp) store_heads_kernel(HeadStore store, Rows projected) {
  const int slot = store.slots[blockIdx.x], size = store.head_size;
  if (slot < 0) return;
  for (int head = warp_index(); head < store.heads; head += kWarps) {
    float* out = store.vectors + (size_t{1} * head * store.capacity + slot) * size;
    load_head(projected.row<half>(blockIdx.x), store.first_column + head * size, size, store.bias,
              store.norm != nullptr, store.norm, store.epsilon, out);
    const Rotary rotary = store.rotary;
    for (int pair = lane_index(); pair < rotary.size / 2; pair += kWarp) {
      float sine, cosine;
      sincosf(rotary.rows[blockIdx.x].position * rotary.frequencies[pair], &sine, &cosine);
      turn_pair(out, pair, rotary.size / 2, rotary.adjacent_pairs, rotary.gain, sine, cosine);
    }
  }
}

// Grid: pages x KV heads x (keys, then values).
__global__ void widen_kernel(AttentionLayer from, uint8_t* const* pages, int first_head, int length, AttentionLayer to,
                             uint8_t** wide_pages, uint8_t* memory, size_t page_bytes) {
  const KvPlane source = blockIdx.z ? from.values : from.keys, target = blockIdx.z ? to.values : to.keys;
  uint8_t* const page = memory + blockIdx.x * page_bytes;
  if (threadIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0) wide_pages[blockIdx.x] = page;
  const int size = from.shape.head_size, start = blockIdx.x * kPageTokens, count = min(kPageTokens, length - start);
  const uint8_t* in = source.at(pages, first_head + blockIdx.y, start);
  auto* out = reinterpret_cast<uint4*>(target.at(&page, blockIdx.y, 0));
  for (int piece = threadIdx.x; piece < count * size / 8; piece += blockDim.x) {
    if (source.type == TensorType::F16) {
      out[piece] = reinterpret_cast<const uint4*>(in)[piece];
    } else {
      with_narrow_type(source.type, [&](auto type) {
        out[piece] =
            widen_piece<decltype(type)::value>(in + piece * 8 / size * source.token_bytes, size, piece * 8 % size);
      });
    }
  }
}

}  // namespace

AttentionLayer widen_pages(const AttentionLayer& layer, uint8_t* const* pages, int length, int first_head,
                           const AttentionShape& part, uint8_t* memory, Stream stream) {
  const size_t token_bytes = part.head_size * sizeof(half), plane_bytes = token_bytes * part.kv_heads * kPageTokens;
  AttentionLayer wide = layer;
  wide.shape = part;
  wide.keys = {TensorType::F16, 0, token_bytes};
  wide.values = {TensorType::F16, plane_bytes, token_bytes};
  const int count = ceil_div(length, kPageTokens);
  launch(widen_kernel, dim3(count, part.kv_heads, 2), kWarps * kWarp, 0, stream, layer, pages, first_head, length, wide,
         reinterpret_cast<uint8_t**>(memory), memory + round_up<size_t>(count * sizeof(uint8_t*), 256),
         2 * plane_bytes);
  return wide;
}

void prepare_attention(const AttentionLayer& layer, BatchTables tables, Rows projected, Stream stream) {
  const dim3 grid(projected.count, ceil_div(layer.shape.heads + stored_heads(layer.shape), kWarps));
  const size_t bytes = sizeof(float) * (kWarps + 1) * layer.shape.head_size;
  launch<Start::Early>(prepare_attention_kernel, grid, kWarps * kWarp, bytes, stream, layer, tables, projected);
}

void store_heads(const HeadStore& store, Rows projected, Stream stream) {
  launch(store_heads_kernel, projected.count, kWarps * kWarp, 0, stream, store, projected);
}

}  // namespace pflash::gpu
