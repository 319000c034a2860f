// The numbers of std::mt19937, made a whole state at a time. The library's took a third of the tests' time.
#pragma once

#include <cstdint>

namespace pflash::test {

class Twister {
 public:
  using result_type = uint32_t;
  static constexpr uint32_t min() { return 0; }
  static constexpr uint32_t max() { return UINT32_MAX; }

  explicit Twister(uint32_t seed);

  uint32_t operator()() {
    if (used_ == kSize) renew();
    return numbers_[used_++];
  }
  // With the low byte of one number each.
  void fill(uint8_t* bytes, int count);

 private:
  static constexpr int kSize = 624, kReach = 397;
  void renew();

  uint32_t state_[2 * kSize], numbers_[kSize];  // the next state is made behind the present one
  int used_ = kSize;
};

}  // namespace pflash::test
