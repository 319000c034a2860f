// The kernels of a mixture of experts. A pair is one slot of one token, and its number is token * slots + slot.
#pragma once

#include "core/experts.h"
#include "gpu/kernels.h"

namespace pflash::gpu {

constexpr int kMostExperts = 1024, kMostExpertSlots = 16;

struct DeviceExpertRows {
  DeviceTensor tensor;
  int first, stride;

  PFLASH_SHARED uint32_t row_at(int expert, int row) const { return first + expert * stride + row; }
};

struct DeviceBank {
  DeviceExpertRows gate, up, down;
  int hidden;
};

struct ExpertTask {
  ExpertShape shape;
  DeviceBank banks[2];  // the routed experts', and the shared one's
  ExpertMemory memory;
  Rows residual;
  const float* scales;  // of the routed experts' weights, or null
};

// From `gate_then_up` to `hidden`.
inline void gate_experts_by_gelu(const ExpertTask& task, Stream stream) {
  const ExpertMemory& memory = task.memory;
  const int width = memory.hidden.width;
  gate_by_gelu(columns_of(memory.gate_then_up, 0, width), columns_of(memory.gate_then_up, width, width), memory.hidden,
               memory.weights, stream);
}

// routing.cu
void choose_experts(const ExpertTask& task, Stream stream);
void sort_pairs(const ExpertTask& task, Stream stream);
void add_slots(const ExpertTask& task, Stream stream);

// expert_gemv.cu: each token by itself, from the choices to the residual.
void decode_experts(const ExpertTask& task, Stream stream);

// expert_gemm.cu: the sorted pairs, from the choices to the residual.
void prefill_experts(const ExpertTask& task, Stream stream);

}  // namespace pflash::gpu
