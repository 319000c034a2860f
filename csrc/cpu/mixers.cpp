// The CPU's attention and delta-net layers, around their inner kernels.
#include <algorithm>
#include <cmath>

#include "core/half.h"
#include "cpu/cpu_backend.h"

namespace pflash::cpu {
namespace {

constexpr int kAttendRows = 64;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

uint16_t float_to_bf16(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  return static_cast<uint16_t>(std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// As a row of a GGUF tensor.
void store_token(const Kernels& kernels, TensorType type, const float* values, int count, uint8_t* out) {
  if (type == TensorType::F16) return kernels.narrow(values, count, reinterpret_cast<uint16_t*>(out));
  if (type == TensorType::BF16) {
    std::transform(values, values + count, reinterpret_cast<uint16_t*>(out), float_to_bf16);
    return;
  }
  for (const float* group = values; group < values + count; group += kGroup) {
    const auto [least, most] = std::minmax_element(group, group + kGroup);
    const KvRounding rounding(type, *least, *most);
    *reinterpret_cast<uint16_t*>(out) = float_to_half(rounding.scale);
    out += sizeof(uint16_t);
    if (type == TensorType::Q8_0) {
      for (int i = 0; i < kGroup; ++i) *out++ = static_cast<uint8_t>(rounding.code(group[i]));
    } else {
      for (int i = 0; i < kGroup / 2; ++i) {
        *out++ = static_cast<uint8_t>((rounding.code(group[i]) + 8) | (rounding.code(group[i + kGroup / 2]) + 8) << 4);
      }
    }
  }
}

// With a constant step, the loop vectorises.
template <int Step>
void turn_pairs(const float* cosines, const float* sines, int pairs, float* head, int partner) {
  for (int pair = 0; pair < pairs; ++pair) {
    const float x = head[pair * Step], y = head[pair * Step + partner], cosine = cosines[pair], sine = sines[pair];
    head[pair * Step] = x * cosine - y * sine;
    head[pair * Step + partner] = x * sine + y * cosine;
  }
}

// Adds the bias, normalises and rotates queries and keys in place, and appends keys and values to their page.
void prepare_attention_row(const Kernels& kernels, const AttentionLayer& layer, uint8_t* const* pages,
                           const RowInfo& info, float* row) {
  const AttentionShape& shape = layer.shape;
  const int pairs = shape.rotary_size / 2;
  if (layer.bias) {
    for (int i = 0; i < shape.projected_width(); ++i) row[i] += layer.bias[i];
  }
  auto* cosines = static_cast<float*>(thread_scratch((2 * pairs + shape.head_size) * sizeof(float)));
  float *sines = cosines + pairs, *values = sines + pairs;
  for (int pair = 0; pair < pairs; ++pair) {
    const float angle = info.rotary_position(pair) * layer.frequencies[pair];
    cosines[pair] = shape.rotary_gain * std::cos(angle);
    sines[pair] = shape.rotary_gain * std::sin(angle);
  }
  const auto rotate = [&](float* head, const float* norm) {
    if (norm) rms_norm(head, norm, shape.head_size, layer.epsilon, head);
    shape.adjacent_pairs ? turn_pairs<2>(cosines, sines, pairs, head, 1)
                         : turn_pairs<1>(cosines, sines, pairs, head, pairs);
  };
  const auto store = [&](const KvPlane& plane, int head, const float* vector) {
    store_token(kernels, plane.type, vector, shape.head_size, plane.at(pages, head, info.position));
  };
  for (int head = 0; head < shape.heads; ++head) rotate(row + shape.query_at(head), layer.query_norm);
  for (int head = 0; shape.stores() && head < shape.kv_heads; ++head) {
    std::copy_n(row + shape.value_at(head), shape.head_size, values);  // first, for they may be the keys
    if (shape.norms_values) {
      const float scale = 1 / std::sqrt(sum_of_squares(values, shape.head_size) / shape.head_size + layer.epsilon);
      for (int i = 0; i < shape.head_size; ++i) values[i] *= scale;
    }
    rotate(row + shape.key_at(head), layer.key_norm);
    store(layer.keys, head, row + shape.key_at(head));
    store(layer.values, head, values);
  }
}

void scale_to_length(float* values, int count, float length) {
  const float scale = length / std::sqrt(sum_of_squares(values, count) + kUnitNormEpsilon);
  for (int i = 0; i < count; ++i) values[i] *= scale;
}

}  // namespace

void CpuBackend::attention(const AttentionLayer& layer, const Batch& batch, Rows projected, Rows out) {
  const AttentionShape& shape = layer.shape;
  const int size = shape.head_size;
  pool_.run(projected.count, [&](int row) {
    const RowInfo& info = batch.tables.rows[row];
    prepare_attention_row(kernels_, layer, batch.tables.pages + batch.spans[info.span].first_page, info,
                          projected.row<float>(row));
  });
  if (out.count == 0) return;

  for (const Span& span : batch.spans) {
    const int tiles = ceil_div(span.rows, kAttendRows);
    pool_.run(shape.heads * tiles, [&](int index) {
      const int head = index / tiles, offset = (tiles - 1 - index % tiles) * kAttendRows;  // long tiles first
      const int first_row = span.first_row + offset, count = std::min(kAttendRows, span.rows - offset);
      const Rows queries = slice(projected, first_row, count, shape.query_at(head), size);
      const Rows mixed = slice(out, first_row, count, head * size, size);
      kernels_.attend({queries, mixed, shape.sight(span, batch.tables.rows).from(offset),
                       batch.tables.pages + span.first_page, layer.keys, layer.values, head / shape.group(),
                       batch.phase});
      for (int row = 0; shape.gated && row < count; ++row) {
        for (int i = 0; i < size; ++i) mixed.row<float>(row)[i] *= sigmoid(queries.row<float>(row)[size + i]);
      }
    });
  }
}

void CpuBackend::shift_rows(const RowShift& shift, const Batch& batch, Rows in, Rows out) {
  for (const Span& span : batch.spans) {
    const int end = span.first_row + span.rows;
    std::copy_n(span.recurrent, in.width, out.row<float>(span.first_row));
    for (int row = span.first_row; row < end - span.is_tentative; ++row) {
      rms_norm(in.row<float>(row), shift.norm, in.width, shift.epsilon,
               row + 1 < end ? out.row<float>(row + 1) : span.recurrent);
    }
  }
}

void CpuBackend::convolve(const DeltaLayer& layer, const Span& span, Rows projected, Rows convolved) {
  const DeltaShape& shape = layer.shape;
  const int channels = shape.channels(), remembered = shape.taps - 1;
  float* history = span.recurrent + layer.state_offset;
  const auto input = [&](int row) {
    return row < 0 ? history + (remembered + row) * channels : projected.row<float>(span.first_row + row);
  };
  pool_.run(span.rows, [&](int row) {
    float* out = convolved.row<float>(row);
    std::fill_n(out, channels, 0.0f);
    for (int tap = 0; tap < shape.taps; ++tap) {
      const float *in = input(row - remembered + tap), *weight = layer.convolution + tap * channels;
      for (int i = 0; i < channels; ++i) out[i] += in[i] * weight[i];
    }
    kernels_.silu(out, nullptr, channels, out);
    for (int head = 0; head < shape.key_heads; ++head) {
      scale_to_length(out + shape.query_at(head), shape.key_size, 1 / std::sqrt(static_cast<float>(shape.key_size)));
      scale_to_length(out + shape.key_at(head), shape.key_size, 1);
    }
  });
  for (int slot = 0; slot < remembered && !span.is_tentative; ++slot) {
    std::copy_n(input(span.rows - remembered + slot), channels, history + slot * channels);
  }
}

// With no rows in `out`, it only advances the state.
void CpuBackend::delta_net(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows out) {
  const DeltaShape& shape = layer.shape;
  const int size = shape.value_size;
  const Rows convolved = memory_.delta_net(layer, batch, out);
  for (const Span& span : batch.spans) {
    convolve(layer, span, projected, convolved);
    pool_.run(shape.value_heads, [&](int head) {
      std::vector<float> decays(span.rows), strengths(span.rows);
      for (int row = 0; row < span.rows; ++row) {
        const float* in = projected.row<float>(span.first_row + row);
        decays[row] = std::exp(layer.decay_rate[head] * softplus(in[shape.decay_at(head)] + layer.decay_bias[head]));
        strengths[row] = sigmoid(in[shape.strength_at(head)]);
      }
      float* state = span.recurrent + layer.state_offset + shape.matrix_at(head);
      std::vector<float> passing(state, state + (span.is_tentative ? shape.key_size * size : 0));
      std::vector<float> unread(out.count ? 0 : span.rows * size);
      const Rows mixed = out.count ? slice(out, span.first_row, span.rows, head * size, size)
                                   : Rows{unread.data(), TensorType::F32, span.rows, size, size};
      kernels_.scan({slice(convolved, 0, span.rows, shape.query_at(head), shape.key_size),
                     slice(convolved, 0, span.rows, shape.key_at(head), shape.key_size),
                     slice(convolved, 0, span.rows, shape.value_at(head), size), mixed, decays.data(), strengths.data(),
                     span.is_tentative ? passing.data() : state});
      for (int row = 0; row < span.rows && out.count; ++row) {
        float* values = mixed.row<float>(row);
        rms_norm(values, layer.norm, size, layer.epsilon, values);
        kernels_.silu(projected.row<float>(span.first_row + row) + shape.gate_at(head), values, size, values);
      }
    });
  }
}

void CpuBackend::advance_states(const DeltaStack& stack, const Batch& batch, Rows projected) {
  for (const DeltaLayer& layer : stack.layers) {
    delta_net(layer, batch, projected, {});
    projected.data = projected.row<float>(0) + projected.width;
  }
}

}  // namespace pflash::cpu
