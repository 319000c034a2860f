// The CPU's steps of an encoder, around their inner kernels.
#include <algorithm>
#include <cmath>

#include "cpu/cpu_backend.h"

namespace pflash::cpu {

void CpuBackend::layer_norm(const LayerNorm& norm, Rows residual, Rows normed) {
  pool_.run(residual.count, [&](int row) {
    float *values = residual.row<float>(row), *out = normed.row<float>(row);
    const float* offsets = norm.offsets_of(row, residual.width);
    for (int i = 0; offsets && i < residual.width; ++i) values[i] += offsets[i];
    kernels_.layer_norm(norm, values, residual.width, out);
    if (norm.replaces) std::copy_n(out, residual.width, values);
  });
}

void CpuBackend::activate(Activation activation, const float* bias, Rows rows) {
  pool_.run(rows.count, [&](int row) { kernels_.activate(activation, bias, rows.width, rows.row<float>(row)); });
}

void CpuBackend::attend_both_ways(const AttentionShape& shape, const Batch& batch, Rows projected, Rows out) {
  constexpr int kQueries = 512;  // of one task
  const int pieces = ceil_div(batch.longest_span(), kQueries);
  pool_.run(static_cast<int>(batch.spans.size()) * shape.heads * pieces, [&](int index) {
    const Span& span = batch.spans[index / pieces / shape.heads];
    const int head = index / pieces % shape.heads, kv_head = head / shape.group(), offset = index % pieces * kQueries;
    if (offset >= span.rows) return;
    const auto own = [&](Rows rows, int column) {
      return slice(rows, span.first_row + offset, std::min(kQueries, span.rows - offset), column, shape.head_size);
    };
    const auto all = [&](int column) { return slice(projected, span.first_row, span.rows, column, shape.head_size); };
    kernels_.attend_both_ways({own(projected, shape.query_at(head)), all(shape.key_at(kv_head)),
                               all(shape.value_at(kv_head)), own(out, head * shape.head_size)});
  });
}

void CpuBackend::pool_spans(Pooling pooling, const Batch& batch, Rows in, Rows out) {
  pool_.run(out.count, [&](int index) {
    const Span& span = batch.spans[index];
    const int count = pooling == Pooling::Mean ? span.rows : 1;
    float* mean = out.row<float>(index);
    std::fill_n(mean, out.width, 0.0f);
    for (int row = span.first_row; row < span.first_row + count; ++row) {
      for (int i = 0; i < out.width; ++i) mean[i] += in.row<float>(row)[i];
    }
    for (int i = 0; i < out.width; ++i) mean[i] /= count;
  });
}

}  // namespace pflash::cpu
