// One step of resizing a picture, on the host: along one axis, in the fixed point in which Pillow does it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pflash {

constexpr int kResampleBits = 22;  // after the point of a weight

// Each new place is a weighted sum of `count` neighbouring old ones.
struct Taps {
  const int* firsts;   // [new place]
  const int* weights;  // [new place][count]
  size_t places, count;
};

// From [outer][old place][inner] to [outer][new place][inner].
void resample(const uint8_t* in, size_t outer, size_t old_places, size_t inner, const Taps& taps, uint8_t* out,
              int threads);

}  // namespace pflash
