// The gated delta rule on tensor cores, 64 tokens at a time. Chunks start at absolute multiples of 64.
// With S the state before a chunk, b the write strengths, d_i the decay from the chunk's start through token i, and
// D_ij = d_i / d_j:
//
//   solve = (I + strictly_lower(b_i D_ij k_i.k_j))^-1 diag(b)      mix = lower(D_ij q_i.k_j)
//   U = solve (V - diag(d) K S)      out = diag(d) Q S + mix U      S' = d_last S + K^T diag(d_last / d) U
//
// `solve` and `mix` do not involve S, so one kernel finds them for all chunks at once. The second walks the chunks in
// order and works on the transposes, which keeps some rows of S^T in the registers of each wave from start to end.
#include "gpu/delta_chunks.cuh"
#include "gpu/delta_gates.cuh"

namespace pflash::gpu {
namespace {

constexpr int kThreads = kTileThreads;

struct FactorMemory {
  uint8_t keys[HeadTile::kBytes], queries[HeadTile::kBytes];
  float system[kChunk][kChunk + 4];
  float log_decays[kChunk], running_log_decays[kChunk], strengths[kChunk];
};

// Forward substitution; thread c finds column c.
__device__ __forceinline__ void invert_system(const FactorMemory& memory, ChunkFactors& out) {
  float column[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float sums[4] = {i == threadIdx.x ? 1.0f : 0.0f};
#pragma unroll
    for (int j = 0; j < i; j += 4) {
      float factors[4];
      load_values(&memory.system[i][j], factors);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (j + k < i) sums[k] = fmaf(-factors[k], column[j + k], sums[k]);
      }
    }
    column[i] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    out.solve[i][threadIdx.x] = __float2half(column[i] * memory.strengths[threadIdx.x]);
  }
}

// Grid: value heads x chunks.
__global__ void __launch_bounds__(kThreads)
    factor_kernel(DeltaLayer layer, Span span, Rows projected, Rows convolved, ChunkFactors* all_factors) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<FactorMemory*>(shared);
  const int head = blockIdx.x, token = threadIdx.x;
  ChunkFactors& out = all_factors[blockIdx.y * gridDim.x + head];
  const ChunkRows chunk(span, blockIdx.y);
  const HeadTile keys{shared_address(memory.keys)}, queries{shared_address(memory.queries)};
  chunk.fill(keys, convolved, layer.shape.key_at(head));
  chunk.fill(queries, convolved, layer.shape.query_at(head));

  if (token < kChunk) {
    const bool inside = token >= chunk.first && token < chunk.end;
    const DeltaGates gates =
        inside ? delta_gates(layer, projected.row<half>(chunk.origin + token), head) : DeltaGates{};
    memory.log_decays[token] = gates.log_decay;
    memory.strengths[token] = gates.strength;
  }
  __syncthreads();
  if (token < kChunk) {
    float before = 0, after = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      before += i <= token ? memory.log_decays[i] : 0;
      after += i > token ? memory.log_decays[i] : 0;
    }
    memory.running_log_decays[token] = before;
    out.decays.from_start[token] = expf(before);
    out.decays.to_end[token] = expf(after);
  }
  await_copies();

  const int first_token = wave_index() * kWaveRows;
  for (int block = 0; block < kChunk; block += kFragment) {
    Accumulator key_dots = {}, query_dots = {};
    if (block < first_token + kWaveRows) {
#pragma unroll
      for (int column = 0; column < kDeltaHead; column += kFragment) {
        const OperandB earlier = keys.b(block, column);
        key_dots.add_product(keys.a(first_token, column), earlier);
        query_dots.add_product(queries.a(first_token, column), earlier);
      }
    }
#pragma unroll
    for (int e = 0; e < Accumulator::kElements; ++e) {
      const int i = first_token + Accumulator::row(e), j = block + Accumulator::column(e);
      const float decay = j <= i ? __expf(memory.running_log_decays[i] - memory.running_log_decays[j]) : 0;
      memory.system[i][j] = memory.strengths[i] * decay * key_dots[e];
      query_dots[e] *= decay;
      if (e % 2 == 1) store_values(&out.mix[i][j - 1], {query_dots[e - 1], query_dots[e]});
    }
  }
  __syncthreads();
  if (token < kChunk) invert_system(memory, out);
}

// What is needed to the end of a chunk.
struct ScanStage {
  uint8_t keys[HeadTile::kBytes], queries[HeadTile::kBytes], mix[SquareTile::kBytes];
  Decays decays;
};

// With the second stage, the next chunk can arrive meanwhile.
struct ScanMemory {
  uint8_t values[SquareTile::kBytes], solve[SquareTile::kBytes];
  ScanStage stages[2];
};
static_assert(sizeof(ScanMemory) - sizeof(ScanStage) <= kLeastSharedBytes && sizeof(FactorMemory) <= kLeastSharedBytes);

// out^T = state^T rows^T
__device__ void read_state(const OperandA (&state)[kKeyFragments], HeadTile rows, Accumulator (&out)[kTokenFragments]) {
#pragma unroll
  for (int k = 0; k < kKeyFragments; ++k) {
#pragma unroll
    for (int t = 0; t < kTokenFragments; ++t) out[t].add_product(state[k], rows.b(t * kFragment, k * kFragment));
  }
}

// out^T += in^T lower^T
__device__ void apply_lower(Accumulator (&in)[kTokenFragments], SquareTile lower, Accumulator (&out)[kTokenFragments]) {
#pragma unroll
  for (int j = 0; j < kTokenFragments; ++j) {
    const OperandA rounded = in[j].operand();
#pragma unroll
    for (int i = j; i < kTokenFragments; ++i) out[i].add_product(rounded, lower.b(i * kFragment, j * kFragment));
  }
}

// Grid: value heads x sets of values.
__global__ void __launch_bounds__(kThreads) scan_kernel(DeltaLayer layer, Span span, int chunks, bool roomy,
                                                        Rows convolved, const ChunkFactors* all_factors, Rows out) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<ScanMemory*>(shared);
  const DeltaShape shape = layer.shape;
  const int head = blockIdx.x;
  const SquareTile values{shared_address(memory.values)}, solve{shared_address(memory.solve)};
  const auto fetch = [&](int index) {
    const ChunkRows chunk(span, index);
    ScanStage& stage = memory.stages[index & roomy];
    const ChunkFactors& factors = all_factors[index * gridDim.x + head];
    chunk.fill(HeadTile{shared_address(stage.keys)}, convolved, shape.key_at(head));
    chunk.fill(HeadTile{shared_address(stage.queries)}, convolved, shape.query_at(head));
    chunk.fill(values, convolved, shape.value_at(head) + blockIdx.y * kBlockValues);
    solve.fill<kThreads>(factors.solve[0], kChunk, 0, kChunk);
    SquareTile{shared_address(stage.mix)}.fill<kThreads>(factors.mix[0], kChunk, 0, kChunk);
    if (threadIdx.x < sizeof(Decays) / 16) {
      copy_async(shared_address(&stage.decays) + 16 * threadIdx.x,
                 reinterpret_cast<const uint4*>(&factors.decays) + threadIdx.x);
    }
  };
  fetch(0);

  ScanState state(layer, span);
  for (int index = 0; index < chunks; ++index) {
    ScanStage& stage = memory.stages[index & roomy];
    const HeadTile keys{shared_address(stage.keys)}, queries{shared_address(stage.queries)};
    const Decays& decays = stage.decays;
    OperandA rounded_state[kKeyFragments];
#pragma unroll
    for (int k = 0; k < kKeyFragments; ++k) rounded_state[k] = state.sums[k].operand();
    await_copies();

    Accumulator errors[kTokenFragments] = {}, updates[kTokenFragments] = {}, outs[kTokenFragments] = {};
    read_state(rounded_state, keys, errors);
    find_errors(errors, values, decays);
    apply_lower(errors, solve, updates);
    __syncthreads();
    if (roomy && index + 1 < chunks) fetch(index + 1);

    read_state(rounded_state, queries, outs);
    scale_tokens(outs, decays.from_start);
    apply_lower(updates, SquareTile{shared_address(stage.mix)}, outs);
    store_outputs(outs, ChunkRows(span, index), out);

    scale_tokens(updates, decays.to_end);
    state.decay(decays);
#pragma unroll
    for (int t = 0; t < kTokenFragments; ++t) {
      const OperandA rounded = updates[t].operand();
#pragma unroll
      for (int k = 0; k < kKeyFragments; ++k)
        state.sums[k].add_product(rounded, keys.b_transposed(t * kFragment, k * kFragment));
    }
    if (!roomy && index + 1 < chunks) {
      __syncthreads();
      fetch(index + 1);
    }
  }
  state.store();
}

}  // namespace

void factor_chunks(const DeltaLayer& layer, const Span& span, Rows projected, Rows convolved, void* factors,
                   Stream stream) {
  launch(factor_kernel, dim3(layer.shape.value_heads, chunk_count(span)), kThreads, sizeof(FactorMemory), stream, layer,
         span, projected, convolved, static_cast<ChunkFactors*>(factors));
}

void walk_chunks(const DeltaLayer& layer, const Span& span, Rows convolved, void* factors, Rows out,
                 size_t shared_bytes, Stream stream) {
  const bool roomy = sizeof(ScanMemory) <= shared_bytes;
  launch(scan_kernel, dim3(layer.shape.value_heads, kDeltaHead / kBlockValues), kThreads,
         sizeof(ScanMemory) - (roomy ? 0 : sizeof(ScanStage)), stream, layer, span, chunk_count(span), roomy, convolved,
         static_cast<const ChunkFactors*>(factors), out);
}

}  // namespace pflash::gpu
