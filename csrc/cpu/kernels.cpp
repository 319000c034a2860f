#include "cpu/kernels.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/half.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace pflash::cpu {

void Kernels::quantize(const float*, int, QuantGroup*) const { throw Error("the reference multiplies floats only"); }

void Kernels::matmul(const MatmulTask& task) const {
  std::vector<float> weights(task.weights.columns);
  for (int n = 0; n < task.weights.rows; ++n) {
    dequantize_row(task.weights, n, weights.data());
    for (int token = 0; token < task.in.count; ++token) {
      const float sum = std::inner_product(weights.begin(), weights.end(), task.in.row<float>(token), 0.0f);
      float& out = task.out.row<float>(token)[n];
      out = task.write == Write::Add ? out + sum : sum;
    }
  }
}

void Kernels::attend(const AttendTask& task) const {
  const int size = task.queries.width;
  std::vector<float> stored(size), weights;
  const auto load = [&](const KvPlane& plane, int position) {
    dequantize_row({plane.at(task.pages, task.kv_head, position), plane.type, 1, size}, 0, stored.data());
  };
  for (int row = 0; row < task.queries.count; ++row) {
    const int first = task.sight.first_key(row), length = task.sight.last_key(row) + 1 - first;
    weights.resize(length);
    for (int key = 0; key < length; ++key) {
      load(task.keys, first + key);
      weights[key] = std::inner_product(stored.begin(), stored.end(), task.queries.row<float>(row), 0.0f);
    }
    softmax(weights.data(), length, 1 / std::sqrt(static_cast<float>(size)));
    float* out = task.out.row<float>(row);
    std::fill_n(out, size, 0.0f);
    for (int key = 0; key < length; ++key) {
      load(task.values, first + key);
      for (int i = 0; i < size; ++i) out[i] += weights[key] * stored[i];
    }
  }
}

void Kernels::attend_both_ways(const BothWaysTask& task) const {
  const int size = task.queries.width, length = task.keys.count;
  std::vector<float> weights(length);
  for (int row = 0; row < task.queries.count; ++row) {
    const float* query = task.queries.row<float>(row);
    for (int key = 0; key < length; ++key) {
      weights[key] = std::inner_product(query, query + size, task.keys.row<float>(key), 0.0f);
    }
    softmax(weights.data(), length, 1 / std::sqrt(static_cast<float>(size)));
    float* out = task.out.row<float>(row);
    std::fill_n(out, size, 0.0f);
    for (int key = 0; key < length; ++key) {
      for (int i = 0; i < size; ++i) out[i] += weights[key] * task.values.row<float>(key)[i];
    }
  }
}

void Kernels::scan(const ScanTask& task) const {
  const int key_size = task.keys.width, value_size = task.values.width;
  for (int row = 0; row < task.keys.count; ++row) {
    const float *query = task.queries.row<float>(row), *key = task.keys.row<float>(row);
    for (int v = 0; v < value_size; ++v) {
      float* column = task.state + v;
      float recalled = 0, out = 0;
      for (int k = 0; k < key_size; ++k) {
        column[k * value_size] *= task.decays[row];
        recalled += column[k * value_size] * key[k];
      }
      const float correction = task.strengths[row] * (task.values.row<float>(row)[v] - recalled);
      for (int k = 0; k < key_size; ++k) {
        column[k * value_size] += key[k] * correction;
        out += column[k * value_size] * query[k];
      }
      task.out.row<float>(row)[v] = out;
    }
  }
}

void Kernels::narrow(const float* in, int count, uint16_t* out) const {
  std::transform(in, in + count, out, float_to_half);
}

void Kernels::silu(const float* in, const float* factor, int count, float* out) const {
  for (int i = 0; i < count; ++i) out[i] = in[i] / (1 + std::exp(-in[i])) * (factor ? factor[i] : 1);
}

void Kernels::layer_norm(const LayerNorm& norm, const float* in, int count, float* out) const {
  const double mean = norm.is_centred * std::accumulate(in, in + count, 0.0) / count;
  double squares = 0;
  for (int i = 0; i < count; ++i) squares += (in[i] - mean) * (in[i] - mean);
  const double scale = 1 / std::sqrt(squares / count + norm.epsilon);
  for (int i = 0; i < count; ++i) out[i] = static_cast<float>((in[i] - mean) * scale) * norm.weight[i] + norm.bias[i];
}

void Kernels::activate(Activation activation, const float* bias, int count, float* values) const {
  for (int i = 0; i < count; ++i) values[i] = activated(activation, values[i] + (bias ? bias[i] : 0));
}

void Kernels::cap_softly(float cap, int count, float* values) const {
  for (int i = 0; i < count; ++i) values[i] = cap * std::tanh(values[i] / cap);
}

void Kernels::softmax(float* values, int count, float scale) const {
  const float peak = *std::max_element(values, values + count);
  double total = 0;
  for (int i = 0; i < count; ++i) total += values[i] = std::exp((values[i] - peak) * scale);
  for (int i = 0; i < count; ++i) values[i] /= static_cast<float>(total);
}

#if defined(__x86_64__) && defined(__linux__)
// Linux lets a process use the tiles only once it has asked.
static bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kTilesAndBf16 = 1 << 24 | 1 << 22;
  unsigned unused, features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kTilesAndBf16) == kTilesAndBf16 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__x86_64__)
static bool may_use_amx() { return false; }
#endif

std::vector<const Kernels*> available_kernels() {
  static const Kernels reference;
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such CPU has F16C
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      if (may_use_amx()) sets.push_back(&amx_kernels());
      sets.push_back(&avx512_kernels());
    }
    sets.push_back(&avx2_kernels());
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon_kernels());
#elif defined(__ARM_FEATURE_DOTPROD)
  sets.push_back(&neon_kernels());
#endif
  sets.push_back(&reference);
  return sets;
}

void* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(ceil_div(bytes, sizeof(Line)));
  return lines.data();
}

}  // namespace pflash::cpu
