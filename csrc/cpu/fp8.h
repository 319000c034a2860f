// Rounding to E4M3 on the host. Every back end's stored weights come from here, and it is the twin of FP8 prefill.
#pragma once

#include "core/backend.h"
#include "cpu/thread_pool.h"

namespace pflash::cpu {

// Replaces the values with what E4M3 and one scale keep of them.
void round_row(float* values, int count, ScaleRule rule);

// `out` has room for the tensor in that type.
Tensor encode_e4m3(const Tensor& tensor, const Fp8Use& use, ThreadPool& pool, uint8_t* out);

}  // namespace pflash::cpu
