#include "cpu/integers.h"

#include <algorithm>

#include "core/half.h"
#include "core/integers.h"

namespace pflash::cpu {
namespace {

template <int Reach = 1>
void turn(float* block) {
  for (int first = 0; first < kIntegerBlock; first += 2 * Reach) {
    for (int i = first; i < first + Reach; ++i) {
      const float low = block[i], high = block[i + Reach];
      block[i] = low + high, block[i + Reach] = low - high;
    }
  }
  if constexpr (2 * Reach < kIntegerBlock) turn<2 * Reach>(block);
}

}  // namespace

bool suits_integers(const std::vector<Tensor>& parts, int tokens) {
  return tokens >= kLongPrefill && is_quantised_in_steps(parts, kIntegerBlock);
}

void turn_and_round(float* values, int count) {
  for (float* block = values; block < values + count; block += kIntegerBlock) {
    turn(block);
    int32_t peak = 0;  // as bits, among which NaN is the largest of all
    for (int i = 0; i < kIntegerBlock; ++i) peak = std::max(peak, bit_cast<int32_t>(block[i]) & 0x7fffffff);
    const BlockScale scale(bit_cast<float>(peak));
    for (int i = 0; i < kIntegerBlock; ++i)
      block[i] = (block[i] * scale.to_codes + kPlanted - kPlanted) * scale.of_codes;
  }
}

}  // namespace pflash::cpu
