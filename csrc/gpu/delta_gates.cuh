#pragma once

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

struct DeltaGates {
  float log_decay, strength;
};

__device__ inline DeltaGates delta_gates(const DeltaLayer& layer, const half* projected_row, int head) {
  const float time = __half2float(projected_row[layer.shape.decay_at(head)]) + layer.decay_bias[head];
  return {layer.decay_rate[head] * (time > 20 ? time : log1pf(expf(time))),
          sigmoid(__half2float(projected_row[layer.shape.strength_at(head)]))};
}

}  // namespace pflash::gpu
