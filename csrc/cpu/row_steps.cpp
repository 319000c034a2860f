#include <cmath>

#include "cpu/cpu_backend.h"

namespace pflash::cpu {

static float size_of_row(Rows rows, int row, float epsilon) {
  return std::sqrt(sum_of_squares(rows.row<float>(row), rows.width) / rows.width + epsilon);
}

void CpuBackend::add_normed(const NormedSum& sum, Rows in, Rows out) {
  pool_.run(in.count, [&](int row) {
    const float scale = 1 / size_of_row(in, row, sum.epsilon), gain = sum.gain ? *sum.gain : 1;
    const float* values = in.row<float>(row);
    float* sums = out.row<float>(row);
    for (int i = 0; i < in.width; ++i) {
      sums[i] = ((sum.write == Write::Add ? sums[i] : 0) + values[i] * scale * sum.weight[i]) * gain;
    }
  });
}

void CpuBackend::gate_row_by_gelu(float* gates, const float* factors, int count, float* out) const {
  kernels_.activate(Activation::TanhGelu, nullptr, count, gates);
  for (int i = 0; i < count; ++i) out[i] = gates[i] * factors[i];
}

void CpuBackend::gate_by_gelu(Rows gates, Rows factors, Rows out) {
  pool_.run(out.count, [&](int row) {
    gate_row_by_gelu(gates.row<float>(row), factors.row<float>(row), out.width, out.row<float>(row));
  });
}

void CpuBackend::undo_norm(Rows source, float epsilon, Rows product) {
  pool_.run(product.count, [&](int row) {
    const float size = size_of_row(source, row, epsilon);
    for (int i = 0; i < product.width; ++i) product.row<float>(row)[i] *= size;
  });
}

void CpuBackend::cap_softly(float cap, Rows rows) {
  constexpr int kRun = 8192;
  const int runs = ceil_div(rows.width, kRun);
  pool_.run(rows.count * runs, [&](int index) {
    const int first = index % runs * kRun;
    kernels_.cap_softly(cap, std::min(kRun, rows.width - first), rows.row<float>(index / runs) + first);
  });
}

}  // namespace pflash::cpu
