// The delta net's convolution over the latest tokens, with its SiLU and the norm of queries and keys.
#include "gpu/delta_nets.cuh"
#include "gpu/pieces.cuh"

namespace pflash::gpu {
namespace {

constexpr int kWarps = 4, kPerLane = kDeltaHead / kWarp;
constexpr int kStrip = 16;  // tokens that are loaded at once; only the first strip touches the state
constexpr int kRemembered = kDeltaTaps - 1;

// A lane's channels of the convolution. A warp has one head.
struct Filter {
  float weights[kDeltaTaps][kPerLane];
  bool is_value;

  __device__ Filter(const DeltaLayer& layer, int channel) : is_value(channel >= layer.shape.value_at(0)) {
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; ++tap)
      load_values(layer.convolution + tap * layer.shape.channels() + channel, weights[tap]);
  }

  // `inputs` starts at the first tap's. Without a branch, the work on several tokens can overlap.
  __device__ void apply(const float (*inputs)[kPerLane], half* to, bool is_wanted = true) const {
    float out[kPerLane] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
#pragma unroll
      for (int tap = 0; tap < kDeltaTaps; ++tap) out[i] = fmaf(weights[tap][i], inputs[tap][i], out[i]);
      out[i] = silu(out[i]);
    }
    const float scale = rsqrtf(reduce_lanes(sum_of_squares(out), Sum{}) + kUnitNormEpsilon);
#pragma unroll
    for (float& value : out) value *= is_value ? 1 : scale;
    if (is_wanted) store_values(to, out);
  }
};

// Grid: sets of heads x spans. Threads past the channels only gather.
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    convolve_token_kernel(DeltaLayer layer, const Span* spans, Rows projected, Pieces pieces, Rows convolved) {
  let_next_start();
  const Span span = spans[blockIdx.y];
  const int channels = layer.shape.channels(), channel = (blockIdx.x * kWarps * kWarp + threadIdx.x) * kPerLane;
  const PiecePlace place = pieces.partials ? PiecePlace::of(pieces, span.first_row, channel) : PiecePlace{};
  half* input = projected.row<half>(span.first_row) + channel;
  float inputs[kDeltaTaps][kPerLane];
  if (channel >= channels) {
    await_inputs();
    if (pieces.partials && channel < projected.width) place.store_halves(pieces, input, inputs[0]);
    return;
  }
  float* history = span.recurrent + layer.state_offset + channel;
  for (int i = 0; i < kRemembered; ++i) prefetch(history + i * channels);
  const Filter filter(layer, channel);
  await_inputs();
#pragma unroll
  for (int i = 0; i < kRemembered; ++i) load_values(history + i * channels, inputs[i]);
  pieces.partials ? place.store_halves(pieces, input, inputs[kRemembered]) : load_values(input, inputs[kRemembered]);
#pragma unroll
  for (int i = 0; i < kRemembered; ++i) {
    if (!span.is_tentative) store_values(history + i * channels, inputs[i + 1]);
  }
  filter.apply(inputs, convolved.row<half>(span.first_row) + channel);
}

// Grid: sets of heads x strips x spans.
template <class Nets>
__global__ void __launch_bounds__(kWarps* kWarp) convolve_kernel(Nets nets, Rows all_projected, Rows all_convolved) {
  let_next_start();
  const DeltaLayer layer = nets.layer();
  const Span span = nets.span();
  const Rows projected = nets.share(all_projected), convolved = nets.share(all_convolved);
  const int channels = layer.shape.channels(), first = blockIdx.y * kStrip;
  const int channel = (blockIdx.x * kWarps * kWarp + threadIdx.x) * kPerLane;
  if (channel >= channels || first >= span.rows) return await_inputs();
  float* history = span.recurrent + layer.state_offset + channel;
  for (int i = 0; i < kRemembered && first == 0; ++i) prefetch(history + i * channels);
  const auto input_at = [&](int row) {
    return projected.row<half>(span.first_row + min(row, span.rows - 1)) + channel;
  };
  const auto load_input = [&](int row, float (&out)[kPerLane]) {
    if (row < 0) return load_values(history + (kRemembered + row) * channels, out);
    load_values(input_at(row), out);
  };

  float inputs[kRemembered + kStrip][kPerLane];
  Packed<half, kPerLane> fetched[kStrip];  // as halves until their turn, which leaves registers for more blocks
  const Filter filter(layer, channel);
  await_inputs();
#pragma unroll
  for (int i = 0; i < kStrip; ++i) fetched[i] = *reinterpret_cast<const Packed<half, kPerLane>*>(input_at(first + i));
#pragma unroll
  for (int i = 0; i < kRemembered; ++i) load_input(first + i - kRemembered, inputs[i]);
  if (first == 0 && !span.is_tentative) {
    float last[kRemembered][kPerLane];
#pragma unroll
    for (int i = 0; i < kRemembered; ++i) load_input(span.rows - kRemembered + i, last[i]);
#pragma unroll
    for (int i = 0; i < kRemembered; ++i) store_values(history + i * channels, last[i]);
  }

#pragma unroll
  for (int token = 0; token < kStrip; ++token) {
    load_values(fetched[token].values, inputs[kRemembered + token]);
    filter.apply(inputs + token, convolved.row<half>(span.first_row + first + token) + channel,
                 first + token < span.rows);
  }
}

dim3 convolution_grid(const DeltaShape& shape, const Batch& batch, size_t nets) {
  return dim3(ceil_div(shape.channels(), kWarps * kDeltaHead), ceil_div(batch.longest_span(), kStrip),
              nets * batch.spans.size());
}

}  // namespace

void convolve(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows convolved, Stream stream) {
  launch<Start::Early>(convolve_kernel<OneNet>, convolution_grid(layer.shape, batch, 1), kWarps * kWarp, 0, stream,
                       OneNet{layer, batch.tables.spans}, projected, convolved);
}

void convolve_tokens(const DeltaLayer& layer, const Batch& batch, Rows projected, const Pieces& pieces, Rows convolved,
                     Stream stream) {
  const int columns = pieces.partials ? projected.width : layer.shape.channels();
  launch<Start::Early>(convolve_token_kernel, dim3(ceil_div(columns, kWarps * kDeltaHead), batch.spans.size()),
                       kWarps * kWarp, 0, stream, layer, batch.tables.spans, projected, pieces, convolved);
}

void convolve_stack(const DeltaStack& stack, const Batch& batch, Rows projected, Rows convolved, Stream stream) {
  launch(convolve_kernel<EachNet>, convolution_grid(stack.layers[0].shape, batch, stack.layers.size()), kWarps * kWarp,
         0, stream, EachNet(stack, batch), projected, convolved);
}

}  // namespace pflash::gpu
