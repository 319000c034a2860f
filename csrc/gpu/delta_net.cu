// The delta net around its prefill scan: the convolution, the step for decode, and the gated norm.
// A warp always covers one head. Queries get their 1 / sqrt(key size) last, to stay clear of F16's small end.
#include "gpu/delta_gates.cuh"

namespace pflash::gpu {
namespace {

constexpr int kWarps = 4, kPerLane = kDeltaHead / kWarp;
constexpr int kStrip = 16;  // tokens per warp of the convolution; only the first strip touches the state
constexpr int kStepRows = 4;

// The grid's last dimension has the spans of one net, or those of each net of a stack in turn.
struct OneNet {
  static constexpr bool kHasOutput = true;
  DeltaLayer net;
  const Span* spans;

  __device__ DeltaLayer layer() const { return net; }
  __device__ Span span() const { return spans[blockIdx.z]; }
  __device__ Rows share(Rows rows) const { return rows; }
};

struct EachNet {
  static constexpr bool kHasOutput = false;
  const DeltaLayer* nets;
  const Span* spans;
  unsigned span_count;

  __device__ DeltaLayer layer() const { return nets[blockIdx.z / span_count]; }
  __device__ Span span() const { return spans[blockIdx.z % span_count]; }
  __device__ Rows share(Rows rows) const {
    rows.data = rows.row<half>(0) + blockIdx.z / span_count * rows.width;
    return rows;
  }
};

// Grid: sets of heads x strips x spans.
template <class Nets, int Strip = kStrip>
__global__ void __launch_bounds__(kWarps* kWarp) convolve_kernel(Nets nets, Rows all_projected, Rows all_convolved) {
  constexpr int kRemembered = kDeltaTaps - 1;
  let_next_start();
  const DeltaLayer layer = nets.layer();
  const Span span = nets.span();
  const Rows projected = nets.share(all_projected), convolved = nets.share(all_convolved);
  const int channels = layer.shape.channels(), first = blockIdx.y * Strip;
  const int channel = (blockIdx.x * kWarps * kWarp + threadIdx.x) * kPerLane;
  if (channel >= channels || first >= span.rows) return await_inputs();
  float* history = span.recurrent + layer.state_offset + channel;
  for (int i = 0; i < kRemembered && first == 0; ++i) prefetch(history + i * channels);
  const auto load_input = [&](int row, float (&out)[kPerLane]) {
    if (row < 0) return load_values(history + (kRemembered + row) * channels, out);
    load_values(projected.row<half>(span.first_row + min(row, span.rows - 1)) + channel, out);
  };

  float weights[kDeltaTaps][kPerLane], inputs[kRemembered + Strip][kPerLane];
#pragma unroll
  for (int tap = 0; tap < kDeltaTaps; ++tap) load_values(layer.convolution + tap * channels + channel, weights[tap]);
  await_inputs();
#pragma unroll
  for (int i = 0; i < kRemembered + Strip; ++i) load_input(first + i - kRemembered, inputs[i]);
  if (first == 0 && !span.is_tentative) {
    float last[kRemembered][kPerLane];
#pragma unroll
    for (int i = 0; i < kRemembered; ++i) load_input(span.rows - kRemembered + i, last[i]);
#pragma unroll
    for (int i = 0; i < kRemembered; ++i) store_values(history + i * channels, last[i]);
  }

  const bool is_value = channel >= layer.shape.value_at(0);
#pragma unroll
  for (int token = 0; token < Strip; ++token) {
    if (first + token >= span.rows) continue;
    float out[kPerLane] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
#pragma unroll
      for (int tap = 0; tap < kDeltaTaps; ++tap) out[i] = fmaf(weights[tap][i], inputs[token + tap][i], out[i]);
      out[i] = silu(out[i]);
    }
    if (!is_value) {
      const float scale = rsqrtf(reduce_lanes(sum_of_squares(out), Sum{}) + kUnitNormEpsilon);
#pragma unroll
      for (float& value : out) value *= scale;
    }
    store_values(convolved.row<half>(span.first_row + first + token) + channel, out);
  }
}

// Grid: sets of state rows x value heads x spans.
template <class Nets>
__global__ void __launch_bounds__(kWarps* kWarp)
    steps_kernel(Nets nets, Rows all_projected, Rows all_convolved, Rows out) {
  let_next_start();
  const DeltaLayer layer = nets.layer();
  const DeltaShape shape = layer.shape;
  const Span span = nets.span();
  const Rows projected = nets.share(all_projected), convolved = nets.share(all_convolved);
  const int head = blockIdx.y, first_value = (blockIdx.x * kWarps + warp_index()) * kStepRows;
  const int column = lane_index() * kPerLane;
  float* home = span.recurrent + layer.state_offset + shape.matrix_at(head) + first_value * kDeltaHead + column;
  for (int r = 0; r < kStepRows; ++r) prefetch(home + r * kDeltaHead);
  prefetch(layer.decay_rate + head), prefetch(layer.decay_bias + head);
  await_inputs();
  float state[kStepRows][kPerLane];
#pragma unroll
  for (int r = 0; r < kStepRows; ++r) load_values(home + r * kDeltaHead, state[r]);

  for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
    float query[kPerLane], key[kPerLane], values[kStepRows], outs[kStepRows];
    load_values(convolved.row<half>(row) + shape.query_at(head) + column, query);
    load_values(convolved.row<half>(row) + shape.key_at(head) + column, key);
    load_values(convolved.row<half>(row) + shape.value_at(head) + first_value, values);
    const DeltaGates gates = delta_gates(layer, projected.row<half>(row), head);
    const float decay = expf(gates.log_decay);
#pragma unroll
    for (int r = 0; r < kStepRows; ++r) {
      float recalled = 0, read = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) recalled = fmaf(state[r][i] *= decay, key[i], recalled);
      const float correction = gates.strength * (values[r] - reduce_lanes(recalled, Sum{}));
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        read = fmaf(state[r][i] = fmaf(correction, key[i], state[r][i]), query[i], read);
      outs[r] = Nets::kHasOutput ? reduce_lanes(read, Sum{}) : 0;
    }
    if (Nets::kHasOutput && lane_index() == 0) store_values(out.row<half>(row) + head * kDeltaHead + first_value, outs);
  }
  if (span.is_tentative) return;
#pragma unroll
  for (int r = 0; r < kStepRows; ++r) store_values(home + r * kDeltaHead, state[r]);
}

constexpr int kGateValues = 8, kGateLanes = kDeltaHead / kGateValues, kGateThreads = 256;

// Grid: rows x sets of heads.
__global__ void __launch_bounds__(kGateThreads) gate_kernel(DeltaLayer layer, Rows projected, Rows out) {
  let_next_start();
  const int column = (blockIdx.y * kGateThreads + threadIdx.x) * kGateValues;
  const bool inside = column < out.width;
  float values[kGateValues] = {}, gates[kGateValues] = {}, weights[kGateValues];
  load_values(layer.norm + column % kDeltaHead, weights);
  await_inputs();
  if (inside) {
    load_values(out.row<half>(blockIdx.x) + column, values);
    load_values(projected.row<half>(blockIdx.x) + layer.shape.gate_at(0) + column, gates);
  }
  const float mean_square = reduce_lanes<kGateLanes>(sum_of_squares(values), Sum{}) / kDeltaHead;
  const float scale = rsqrtf(mean_square + layer.epsilon * kDeltaHead);  // as if the queries had been scaled
#pragma unroll
  for (int i = 0; i < kGateValues; ++i) values[i] *= scale * weights[i] * silu(gates[i]);
  if (inside) store_values(out.row<half>(blockIdx.x) + column, values);
}

dim3 convolution_grid(const DeltaShape& shape, const Batch& batch, size_t nets) {
  return dim3(ceil_div(shape.channels(), kWarps * kDeltaHead), ceil_div(batch.longest_span(), kStrip),
              nets * batch.spans.size());
}

dim3 steps_grid(const DeltaShape& shape, const Batch& batch, size_t nets) {
  return dim3(kDeltaHead / (kWarps * kStepRows), shape.value_heads, nets * batch.spans.size());
}

}  // namespace

void convolve(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows convolved, Stream stream) {
  const auto kernel = batch.longest_span() == 1 ? convolve_kernel<OneNet, 1> : convolve_kernel<OneNet>;
  launch<Start::Early>(kernel, convolution_grid(layer.shape, batch, 1), kWarps * kWarp, 0, stream,
                       OneNet{layer, batch.tables.spans}, projected, convolved);
}

void delta_steps(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows convolved, Rows out, Stream stream) {
  launch<Start::Early>(steps_kernel<OneNet>, steps_grid(layer.shape, batch, 1), kWarps * kWarp, 0, stream,
                       OneNet{layer, batch.tables.spans}, projected, convolved, out);
}

void advance_states(const DeltaStack& stack, const Batch& batch, Rows projected, Rows convolved, Stream stream) {
  const DeltaShape& shape = stack.layers[0].shape;
  const EachNet nets{stack.on_device, batch.tables.spans, static_cast<unsigned>(batch.spans.size())};
  launch(convolve_kernel<EachNet>, convolution_grid(shape, batch, stack.layers.size()), kWarps * kWarp, 0, stream, nets,
         projected, convolved);
  launch(steps_kernel<EachNet>, steps_grid(shape, batch, stack.layers.size()), kWarps * kWarp, 0, stream, nets,
         projected, convolved, Rows{});
}

void gate_delta_output(const DeltaLayer& layer, Rows projected, Rows out, Stream stream) {
  const dim3 grid(out.count, ceil_div(out.width, kGateThreads * kGateValues));
  launch<Start::Early>(gate_kernel, grid, kGateThreads, 0, stream, layer, projected, out);
}

}  // namespace pflash::gpu
