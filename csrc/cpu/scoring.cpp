// The CPU's side of the scoring head and the probes.
#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/cpu_backend.h"

namespace pflash::cpu {
namespace {

void rotate(const Rotary& rotary, int row, float* head) {
  const int pairs = rotary.size / 2, step = rotary.adjacent_pairs ? 2 : 1, partner = rotary.adjacent_pairs ? 1 : pairs;
  for (int pair = 0; pair < pairs; ++pair) {
    const float angle = rotary.rows[row].position * rotary.frequencies[pair];
    const float x = rotary.gain * head[pair * step], y = rotary.gain * head[pair * step + partner];
    head[pair * step] = x * std::cos(angle) - y * std::sin(angle);
    head[pair * step + partner] = x * std::sin(angle) + y * std::cos(angle);
  }
}

}  // namespace

void CpuBackend::store_heads(const HeadStore& store, Rows projected) {
  const int size = store.head_size;
  pool_.run(projected.count, [&](int row) {
    if (store.slots[row] < 0) return;
    for (int head = 0; head < store.heads; ++head) {
      const int column = store.first_column + head * size;
      const float* in = projected.row<float>(row) + column;
      float* out = store.vectors + (size_t{1} * head * store.capacity + store.slots[row]) * size;
      for (int i = 0; i < size; ++i) out[i] = in[i] + (store.bias ? store.bias[column + i] : 0);
      if (store.norm) rms_norm(out, store.norm, size, store.epsilon, out);
      rotate(store.rotary, row, out);
    }
  });
}

void CpuBackend::add_attention_mass(const MassTask& task) {
  const int size = task.head_size;
  const Tensor keys{reinterpret_cast<const uint8_t*>(task.keys), TensorType::F32, task.key_count, size};
  const Rows all_queries{const_cast<float*>(task.queries), TensorType::F32, task.query_count, size, size};
  const Rows room = memory_.attention_mass(task);
  for (int first = 0; first < task.query_count; first += room.count) {
    const int count = std::min(room.count, task.query_count - first);
    const Rows logits = slice(room, 0, count, 0, room.width);
    multiply({{keys, slice(all_queries, first, count, 0, size), nullptr, logits, Write::Replace, Phase::Prefill}});
    pool_.run(count, [&](int row) {
      float* values = logits.row<float>(row);
      for (int key = 0; key < task.key_count; ++key) {
        if (!task.visible[key] || key > task.last_key + first + row)
          values[key] = -std::numeric_limits<float>::infinity();
      }
      kernels_.softmax(values, task.key_count, 1 / std::sqrt(static_cast<float>(size)));
    });
    for (int row = 0; row < count; ++row) {
      const float* values = logits.row<float>(row);
      float* out = task.mass + (task.peaks ? static_cast<size_t>(first + row) * task.key_count : 0);
      for (int key = 0; key < task.key_count; ++key) {
        out[key] = task.peaks ? larger(out[key], values[key]) : out[key] + task.weight * values[key];
      }
    }
  }
}

void CpuBackend::run_probe(const ProbeTask& task, Rows features) {
  const ProbeNetwork& network = task.network;
  const int width = features.width, size = network.hidden;
  pool_.run(features.count, [&](int row) {
    if (task.slots[row] < 0) return;
    const float* in = features.row<float>(row);
    float mean = 0, variance = 0;
    for (int i = 0; i < width; ++i) mean += in[i] / width;
    for (int i = 0; i < width; ++i) variance += (in[i] - mean) * (in[i] - mean) / width;
    const float scale = 1 / std::sqrt(variance + network.epsilon);

    std::vector<float> hidden(network.hidden_bias, network.hidden_bias + size);
    for (int i = 0; i < width; ++i) {
      const float normed = (in[i] - mean) * scale * network.norm_weight[i] + network.norm_bias[i];
      const float* weights = network.hidden_weight + static_cast<size_t>(i) * size;
      for (int unit = 0; unit < size; ++unit) hidden[unit] += normed * weights[unit];
    }
    for (float& value : hidden) value = network.gelu(value);
    for (int output = 0; output < network.outputs; ++output) {
      float sum = network.output_bias[output];
      for (int unit = 0; unit < size; ++unit) sum += hidden[unit] * network.output_weight[output * size + unit];
      task.values[static_cast<size_t>(output) * task.capacity + task.slots[row]] = sum;
    }
  });
}

}  // namespace pflash::cpu
