// The SIMD kernel set, written once. Each instruction set's file defines its vector primitives, `TableDots` and
// `table_gemm`, and then includes this.
#pragma once

#include "cpu/simd/gemm.h"
#include "cpu/simd/gemv.h"
#include "cpu/simd/row_steps.h"
#include "cpu/simd/sequence_mixing.h"

template <class Format>
void matmul_as(const MatmulTask& task) {
  if constexpr (!Format::kQuantised) {
    task.phase == Phase::Decode ? for_row_streams(task, float_dots<Format>) : float_gemm<Format>(task);
  } else if constexpr (kHasScaleTable<Format>) {
    task.phase == Phase::Decode ? for_row_streams(task, TableDots<Format>(task)) : table_gemm<Format>(task);
  } else {
    task.phase == Phase::Decode ? for_row_streams(task, integer_dots<Format>) : integer_gemm<Format>(task);
  }
}

// Shapes that do not fill whole vectors go to the reference.
class SimdKernels : public Kernels {
 public:
  const char* name() const override { return kName; }
  bool multiplies_integers() const override { return true; }

  void quantize(const float* in, int count, QuantGroup* out) const override {
    for (int at = 0; at < count; at += kGroup) quantize_group(in + at, *out++);
  }

  void matmul(const MatmulTask& task) const override {
    if (task.weights.columns % 8 != 0) return Kernels::matmul(task);
    with_format(task.weights.type, [&](auto format) { matmul_as<decltype(format)>(task); });
  }

  void attend(const AttendTask& task) const override {
    if (task.queries.width % std::max(kLanes, 8) != 0) return Kernels::attend(task);
    if (task.phase == Phase::Decode) {
      const auto attend_one = task.queries.width % (4 * kLanes) == 0 ? attend_row<4> : attend_row<1>;
      for (int row = 0; row < task.queries.count; ++row) attend_one(task, row);
    } else {
      for (int row = 0; row < task.queries.count; row += kPanel) attend_pages(task, row);
    }
  }

  void attend_both_ways(const BothWaysTask& task) const override {
    if (task.queries.width % 8 != 0) return Kernels::attend_both_ways(task);
    for (int row = 0; row < task.queries.count; row += kPanel) attend_all_rows(task, row);
  }

  void scan(const ScanTask& task) const override {
    if (task.values.width % (kScanVectors * kLanes) != 0) return Kernels::scan(task);
    for (int column = 0; column < task.values.width; column += kScanVectors * kLanes) scan_strip(task, column);
  }

  void narrow(const float* in, int count, uint16_t* out) const override {
    constexpr float kLargest = 65504;
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const Floats x = load(in + i);
      store_halves(out + i, x > kLargest ? splat(kLargest) : x < -kLargest ? splat(-kLargest) : x);  // keeps NaN
    }
    Kernels::narrow(in + i, count - i, out + i);
  }

  void silu(const float* in, const float* factor, int count, float* out) const override {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const Floats x = load(in + i), y = x / (1.0f + exponential(-x));
      store(out + i, factor ? y * load(factor + i) : y);
    }
    Kernels::silu(in + i, factor ? factor + i : nullptr, count - i, out + i);
  }

  void layer_norm(const LayerNorm& norm, const float* in, int count, float* out) const override {
    count % kLanes != 0 ? Kernels::layer_norm(norm, in, count, out) : layer_norm_row(norm, in, count, out);
  }

  void activate(Activation activation, const float* bias, int count, float* values) const override {
    if (count % kLanes != 0) return Kernels::activate(activation, bias, count, values);
    activate_row(activation, bias, count, values);
  }

  void cap_softly(float cap, int count, float* values) const override {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      store(values + i, cap - 2 * cap / (1.0f + exponential(2 / cap * load(values + i))));
    }
    Kernels::cap_softly(cap, count - i, values + i);
  }

  void softmax(float* values, int count, float scale) const override { softmax_in_place(values, count, scale); }
};
