// The CPU's steps of a vision tower. They take little time beside its products.
#include <cmath>

#include "cpu/cpu_backend.h"

namespace pflash::cpu {

void CpuBackend::cut_patches(const Pixels& pixels, Rows out) {
  pool_.run(out.count, [&](int row) {
    const PatchOrder::Place place = pixels.order.place(row);
    for (int i = 0; i < out.width; ++i) out.row<float>(row)[i] = pixels.value(place, i);
  });
}

void CpuBackend::add_blend(const RowBlend& blend, Rows out) {
  pool_.run(out.count, [&](int row) {
    for (int i = 0; i < out.width; ++i) out.row<float>(row)[i] += blend.value(row, i, out.width);
  });
}

void CpuBackend::adjust(const Adjustment& how, Rows in, Rows out) {
  pool_.run(out.count, [&](int row) {
    for (int i = 0; i < out.width; ++i) {
      const float factor = how.factors.data ? how.factors.row<float>(row)[i] : 1;
      out.row<float>(row)[i] = how.bounds.of(in.row<float>(row)[i] * factor + (how.offsets ? how.offsets[i] : 0));
    }
  });
}

void CpuBackend::turn_heads(const GridHeads& heads, const AttentionShape& shape, Rows projected) {
  const int size = shape.head_size;
  pool_.run(projected.count, [&](int row) {
    float* values = projected.row<float>(row);
    for (int head = 0; heads.norms && head < 3 * shape.heads; ++head) {
      rms_norm(values + head * size, heads.norms + head / shape.heads * size, size, heads.epsilon,
               values + head * size);
    }
    for (int index = 0; index < size / 2; ++index) {
      const GridHeads::Pair pair = heads.pair(heads.order.place(row), index, size);
      const float cosine = std::cos(pair.angle), sine = std::sin(pair.angle);
      for (float* head = values; head < values + shape.value_at(0); head += size) {
        const float x = head[pair.first], y = head[pair.second];
        head[pair.first] = x * cosine - y * sine;
        head[pair.second] = x * sine + y * cosine;
      }
    }
  });
}

}  // namespace pflash::cpu
