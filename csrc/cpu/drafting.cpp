// The steps of a block draft, by their definitions. They are the twins of gpu/drafting.cu.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/cpu_backend.h"

namespace pflash::cpu {

void CpuBackend::mix_rows(const RowMix& mix, Rows in, Rows out, Write write) {
  pool_.run(in.count, [&](int row) {
    float* sums = out.row<float>(row);
    if (write == Write::Replace) std::fill_n(sums, in.width, 0.0f);
    std::vector<float> normed(mix.norm ? in.width : 0);
    for (int tap = 0; tap < mix.taps_of(row); ++tap) {
      if (mix.norm) rms_norm(in.row<float>(row - tap), mix.norm, in.width, mix.epsilon, normed.data());
      const float* values = mix.norm ? normed.data() : in.row<float>(row - tap);
      for (int i = 0; i < in.width; ++i) sums[i] += mix.weight(row, tap, i, in.width) * values[i];
    }
  });
}

void CpuBackend::shortlist(const ShortlistTask& task) {
  pool_.run(task.logits.count, [&](int row) {
    float* logits = task.logits.row<float>(row);
    std::replace_if(logits, logits + task.logits.width, [](float logit) { return std::isnan(logit); }, -INFINITY);
    std::vector<int> tokens(task.logits.width);
    std::iota(tokens.begin(), tokens.end(), 0);
    std::partial_sort(tokens.begin(), tokens.begin() + task.count, tokens.end(),
                      [&](int a, int b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
    for (int rank = 0; rank < task.count; ++rank)
      task.best[row * task.count + rank] = {tokens[rank], logits[tokens[rank]]};
  });
}

}  // namespace pflash::cpu
