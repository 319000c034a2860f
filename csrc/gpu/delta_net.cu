// The delta net after its convolution: the steps of decode, and the gated norm.
// Queries get their 1 / sqrt(key size) last, to stay clear of F16's small end.
#include "gpu/delta_gates.cuh"
#include "gpu/delta_nets.cuh"

#ifndef PFLASH_HIP
#include "gpu/cuda/cluster.cuh"
#endif

namespace pflash::gpu {
namespace {

constexpr int kWarps = 4, kPerLane = kDeltaHead / kWarp;
constexpr int kStrip = 16;                                                    // tokens that are loaded at once
constexpr int kRowLanes = 8, kRowPieces = kDeltaHead / kRowLanes / kPerLane;  // of a state's row, in a step
constexpr int kStepRows = kWarps * kWarp / kRowLanes;                         // of a block
static_assert(kWarps * kWarp == kDeltaHead && kRowPieces == 4);

__device__ inline float sum_of_row(const float (&pieces)[kRowPieces]) {
  return reduce_lanes<kRowLanes>((pieces[0] + pieces[1]) + (pieces[2] + pieces[3]), Sum{});
}

constexpr int kGateValues = 8, kGateLanes = kDeltaHead / kGateValues, kGateThreads = 256;

// The gated norm, for a lane's values of a head.
struct OutputGate {
  float weights[kGateValues], gates[kGateValues] = {};

  __device__ OutputGate(const DeltaLayer& layer, int column) { load_values(layer.norm + column % kDeltaHead, weights); }
  __device__ void load(const DeltaLayer& layer, Rows projected, int row, int column) {
    load_values(projected.row<half>(row) + layer.shape.gate_at(0) + column, gates);
  }
  __device__ void apply(const DeltaLayer& layer, float (&values)[kGateValues]) const {
    const float mean_square = reduce_lanes<kGateLanes>(sum_of_squares(values), Sum{}) / kDeltaHead;
    const float scale = rsqrtf(mean_square + layer.epsilon * kDeltaHead);  // as if the queries had been scaled
#pragma unroll
    for (int i = 0; i < kGateValues; ++i) values[i] *= scale * weights[i] * silu(gates[i]);
  }
};

// Where the steps put their results. These are gated by the next kernel.
struct Ungated {
  __device__ explicit Ungated(const DeltaLayer&) {}
  __device__ void start(const DeltaLayer&, Rows, int) {}
  __device__ void put(half* head, int value, half result) { head[value] = result; }
  __device__ void finish(const DeltaLayer&, half*) {}
};

#if __CUDA_ARCH__ >= 900
// For one token. The blocks of a head are a cluster, and send their results to its first warp.
struct GatedAtOnce {
  struct Mailbox {
    Barrier arrived;
    alignas(16) float results[kDeltaHead];
  };
  const int column = lane_index() % kGateLanes * kGateValues;
  const bool gates = blockIdx.x == 0 && warp_index() == 0;
  OutputGate gate;

  __device__ static Mailbox& mailbox() {
    __shared__ Mailbox shared;
    return shared;
  }
  __device__ explicit GatedAtOnce(const DeltaLayer& layer) : gate(layer, column) {
    if (gates && lane_index() == 0) mailbox().arrived.init(1);
    publish_barriers();
    if (gates && lane_index() == 0) mailbox().arrived.arrive_and_expect(sizeof(Mailbox::results));
  }
  __device__ void start(const DeltaLayer& layer, Rows projected, int row) {
    if (gates) gate.load(layer, projected, row, blockIdx.y * kDeltaHead + column);
  }
  __device__ void put(half*, int value, half result) {
    send_to_block(0, mailbox().results[value], __half2float(result), mailbox().arrived);
  }
  __device__ void finish(const DeltaLayer& layer, half* head) {
    if (!gates) return;
    float values[kGateValues];
    mailbox().arrived.await(0);
    load_values(mailbox().results + column, values);
    gate.apply(layer, values);
    if (lane_index() < kGateLanes) store_values(head + column, values);
  }
};
#else
struct GatedAtOnce : Ungated {  // never launched
  using Ungated::Ungated;
};
#endif

// Grid: sets of state rows x value heads x spans. Tokens follow one another, so all that does not depend on the state
// is fetched for a strip of them first.
template <class Nets, int Strip = kStrip, class Results = Ungated>
__global__ void __launch_bounds__(kWarps* kWarp)
    steps_kernel(Nets nets, Rows all_projected, Rows all_convolved, Rows out) {
  constexpr int kPieceStep = kRowLanes * kPerLane;
  __shared__ __align__(16) float keys[Strip][kDeltaHead];
  __shared__ __align__(16) float queries[Strip][kDeltaHead];
  __shared__ float values[Strip][kStepRows], decays[Strip], strengths[Strip];
  let_next_start();
  const DeltaLayer layer = nets.layer();
  const DeltaShape shape = layer.shape;
  const Span span = nets.span();
  const Rows projected = nets.share(all_projected), convolved = nets.share(all_convolved);
  const int thread = threadIdx.x, head = blockIdx.y, first_value = blockIdx.x * kStepRows;
  const int own = thread / kRowLanes, column = thread % kRowLanes * kPerLane, end = span.first_row + span.rows;
  float* home = span.recurrent + layer.state_offset + shape.matrix_at(head) + (first_value + own) * kDeltaHead + column;
  for (int p = 0; p < kRowPieces; ++p) prefetch(home + p * kPieceStep);
  prefetch(layer.decay_rate + head), prefetch(layer.decay_bias + head);
  Results results(layer);
  await_inputs();
  results.start(layer, projected, span.first_row);
  float state[kRowPieces][kPerLane];
#pragma unroll
  for (int p = 0; p < kRowPieces; ++p) load_values(home + p * kPieceStep, state[p]);

  for (int start = span.first_row; start < end; start += Strip) {
    const int count = min(Strip, end - start);
    half fetched[Strip][3];
#pragma unroll
    for (int t = 0; t < Strip; ++t) {
      const half* row = convolved.row<half>(start + min(t, count - 1));
      fetched[t][0] = row[shape.key_at(head) + thread], fetched[t][1] = row[shape.query_at(head) + thread];
      fetched[t][2] = row[shape.value_at(head) + first_value + thread % kStepRows];
    }
    DeltaGates gates{};
    if (thread < count) gates = delta_gates(layer, projected.row<half>(start + thread), head);
    if (start > span.first_row) __syncthreads();
    if (thread < count) decays[thread] = expf(gates.log_decay), strengths[thread] = gates.strength;
#pragma unroll
    for (int t = 0; t < Strip; ++t) {
      keys[t][thread] = __half2float(fetched[t][0]), queries[t][thread] = __half2float(fetched[t][1]);
      if (thread < kStepRows) values[t][thread] = __half2float(fetched[t][2]);
    }
    __syncthreads();

    for (int t = 0; t < count; ++t) {
      float key[kRowPieces][kPerLane], query[kPerLane], recalled[kRowPieces] = {}, read[kRowPieces] = {};
      const float decay = decays[t];
#pragma unroll
      for (int p = 0; p < kRowPieces; ++p) {
        load_values(&keys[t][column + p * kPieceStep], key[p]);
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) recalled[p] = fmaf(state[p][i] *= decay, key[p][i], recalled[p]);
      }
      const float correction = strengths[t] * (values[t][own] - sum_of_row(recalled));
#pragma unroll
      for (int p = 0; p < kRowPieces; ++p) {
        load_values(&queries[t][column + p * kPieceStep], query);
#pragma unroll
        for (int i = 0; i < kPerLane; ++i)
          read[p] = fmaf(state[p][i] = fmaf(correction, key[p][i], state[p][i]), query[i], read[p]);
      }
      if constexpr (Nets::kHasOutput) {
        const float result = sum_of_row(read);
        if (column == 0)
          results.put(out.row<half>(start + t) + head * kDeltaHead, first_value + own, __float2half(result));
      }
    }
  }
#pragma unroll
  for (int p = 0; p < kRowPieces; ++p) {
    if (!span.is_tentative) store_values(home + p * kPieceStep, state[p]);
  }
  results.finish(layer, out.row<half>(span.first_row) + head * kDeltaHead);
}

// Grid: rows x sets of heads.
__global__ void __launch_bounds__(kGateThreads) gate_kernel(DeltaLayer layer, Rows projected, Rows out) {
  let_next_start();
  const int column = (blockIdx.y * kGateThreads + threadIdx.x) * kGateValues;
  const bool inside = column < out.width;
  OutputGate gate(layer, column);
  float values[kGateValues] = {};
  await_inputs();
  if (inside) load_values(out.row<half>(blockIdx.x) + column, values), gate.load(layer, projected, blockIdx.x, column);
  gate.apply(layer, values);
  if (inside) store_values(out.row<half>(blockIdx.x) + column, values);
}

dim3 steps_grid(const DeltaShape& shape, const Batch& batch, size_t nets) {
  return dim3(kDeltaHead / kStepRows, shape.value_heads, nets * batch.spans.size());
}

}  // namespace

void delta_steps(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows convolved, Rows out, Stream stream) {
  const auto kernel = batch.longest_span() == 1 ? steps_kernel<OneNet, 1> : steps_kernel<OneNet>;
  launch<Start::Early>(kernel, steps_grid(layer.shape, batch, 1), kWarps * kWarp, 0, stream,
                       OneNet{layer, batch.tables.spans}, projected, convolved, out);
}

#ifndef PFLASH_HIP
void gated_delta_step(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows convolved, Rows out,
                      Stream stream) {
  launch<Start::Early, kDeltaHead / kStepRows>(steps_kernel<OneNet, 1, GatedAtOnce>, steps_grid(layer.shape, batch, 1),
                                               kWarps * kWarp, 0, stream, OneNet{layer, batch.tables.spans}, projected,
                                               convolved, out);
}
#endif

void advance_states(const DeltaStack& stack, const Batch& batch, Rows projected, Rows convolved, Stream stream) {
  launch(steps_kernel<EachNet>, steps_grid(stack.layers[0].shape, batch, stack.layers.size()), kWarps * kWarp, 0,
         stream, EachNet(stack, batch), projected, convolved, Rows{});
}

void gate_delta_output(const DeltaLayer& layer, Rows projected, Rows out, Stream stream) {
  const dim3 grid(out.count, ceil_div(out.width, kGateThreads * kGateValues));
  launch<Start::Early>(gate_kernel, grid, kGateThreads, 0, stream, layer, projected, out);
}

}  // namespace pflash::gpu
