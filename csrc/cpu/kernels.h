// Single-threaded CPU kernels. The base class is the plain reference; SIMD sets override it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/backend.h"

namespace pflash::cpu {

// 32 activations in 8 bits, with the sums that shifted weight codes need.
struct alignas(16) QuantGroup {
  int8_t codes[kGroup];
  float scale;
  float total;                    // scale * sum of codes
  int32_t bias, first_half_bias;  // -128 * sum of codes: undoes adding 128 to every weight code
};

// out[token][n] = in[token] . weights[n]
struct MatmulTask {
  Tensor weights;
  Rows in;
  const QuantGroup* quantised;  // `in` again, [token][group], if the weights are quantised and the kernels asked for it
  Rows out;
  Write write;
  Phase phase;
};

// The part of a product that belongs to some rows of its weights.
inline MatmulTask rows_of(MatmulTask task, int first, int count) {
  task.weights.data = task.weights.row(first), task.weights.rows = count;
  task.out = columns_of(task.out, first, count);
  return task;
}

// Attention of one head, for consecutive rows of one sequence.
struct AttendTask {
  Rows queries, out;
  Sight sight;
  uint8_t* const* pages;
  KvPlane keys, values;
  int kv_head;
  Phase phase;
};

// Attention of one head, in which each row sees all the others.
struct BothWaysTask {
  Rows queries, keys, values, out;
};

// The gated delta rule of one head, token by token.
struct ScanTask {
  Rows queries, keys, values, out;
  const float *decays, *strengths;  // per row
  float* state;                     // [key size][value size]
};

class Kernels {
 public:
  virtual ~Kernels() = default;
  virtual const char* name() const { return "reference"; }

  virtual bool multiplies_integers() const { return false; }
  virtual void quantize(const float* in, int count, QuantGroup* out) const;
  virtual void matmul(const MatmulTask& task) const;
  virtual void attend(const AttendTask& task) const;
  virtual void attend_both_ways(const BothWaysTask& task) const;
  virtual void scan(const ScanTask& task) const;
  // To F16, as `float_to_half` does.
  virtual void narrow(const float* in, int count, uint16_t* out) const;
  // out = silu(in), times `factor` unless it is null
  virtual void silu(const float* in, const float* factor, int count, float* out) const;
  // Of a row that has its offsets.
  virtual void layer_norm(const LayerNorm& norm, const float* in, int count, float* out) const;
  // values = activation(values + bias), where the bias may be null
  virtual void activate(Activation activation, const float* bias, int count, float* values) const;
  virtual void cap_softly(float cap, int count, float* values) const;
  // values = softmax(scale * values); -infinity gives 0
  virtual void softmax(float* values, int count, float scale) const;
};

// The kernel sets that this CPU can run, fastest first. The last one is the reference.
std::vector<const Kernels*> available_kernels();

const Kernels& avx2_kernels();
const Kernels& avx512_kernels();
const Kernels& amx_kernels();
const Kernels& neon_kernels();

// 64-byte aligned memory that belongs to the calling thread, valid until its next call.
void* thread_scratch(size_t bytes);

}  // namespace pflash::cpu
