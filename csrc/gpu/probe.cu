// A probe network in one kernel, in F32: its outputs meet thresholds, so they should not move with the back end.
#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {
namespace {

constexpr int kRows = 8, kThreads = kRows * kWarp;

// Grid: sets of rows. A warp normalises each row; then a thread takes each hidden unit, for all the rows.
__global__ void __launch_bounds__(kThreads) probe_kernel(ProbeTask task, Rows features) {
  extern __shared__ uint4 shared[];
  float* normed = reinterpret_cast<float*>(shared);  // [width][kRows]
  const ProbeNetwork network = task.network;
  const int width = features.width, first_row = blockIdx.x * kRows;

  const float* in = features.row<float>(min(first_row + static_cast<int>(warp_index()), features.count - 1));
  float sum = 0, squares = 0;
  for (int i = lane_index(); i < width; i += kWarp) sum += in[i];
  const float mean = reduce_lanes(sum, Sum{}) / width;
  for (int i = lane_index(); i < width; i += kWarp) squares = fmaf(in[i] - mean, in[i] - mean, squares);
  const float scale = rsqrtf(reduce_lanes(squares, Sum{}) / width + network.epsilon);
  for (int i = lane_index(); i < width; i += kWarp) {
    normed[i * kRows + warp_index()] = (in[i] - mean) * scale * network.norm_weight[i] + network.norm_bias[i];
  }
  __syncthreads();

  float outputs[kMaxProbeOutputs][kRows] = {};
  for (int unit = threadIdx.x; unit < network.hidden; unit += kThreads) {
    float hidden[kRows] = {}, column[kRows];
#pragma unroll 8
    for (int i = 0; i < width; ++i) {
      const float weight = network.hidden_weight[size_t{1} * i * network.hidden + unit];
      load_values(normed + i * kRows, column);
#pragma unroll
      for (int row = 0; row < kRows; ++row) hidden[row] = fmaf(column[row], weight, hidden[row]);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float active = network.gelu(hidden[row] + network.hidden_bias[unit]);
#pragma unroll
      for (int output = 0; output < kMaxProbeOutputs; ++output) {
        if (output < network.outputs)
          outputs[output][row] += active * network.output_weight[output * network.hidden + unit];
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kMaxProbeOutputs * kRows; ++i) {
    const int output = i / kRows, row = first_row + i % kRows;
    if (output >= network.outputs || row >= features.count || task.slots[row] < 0) continue;
    const float total = reduce_block(outputs[output][i % kRows], Sum{}) + network.output_bias[output];
    if (threadIdx.x == 0) task.values[size_t{1} * output * task.capacity + task.slots[row]] = total;
  }
}

}  // namespace

void run_probe(const ProbeTask& task, Rows features, Stream stream) {
  launch(probe_kernel, ceil_div(features.count, kRows), kThreads, sizeof(float) * kRows * features.width, stream, task,
         features);
}

}  // namespace pflash::gpu
