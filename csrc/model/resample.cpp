#include "model/resample.h"

#include <algorithm>

#include "core/error.h"

namespace pflash {
namespace {

constexpr size_t kColours = 3, kBlock = 64;

// A fixed `Width` lets the sums stay in registers.
template <size_t Width>
void blend(const uint8_t* in, size_t stride, const int* weights, size_t count, uint8_t* out) {
  int sums[Width];
  std::fill_n(sums, Width, 1 << (kResampleBits - 1));
  for (size_t tap = 0; tap < count; ++tap) {
    for (size_t at = 0; at < Width; ++at) sums[at] += in[tap * stride + at] * weights[tap];
  }
  for (size_t at = 0; at < Width; ++at) out[at] = std::clamp(sums[at] >> kResampleBits, 0, 255);
}

}  // namespace

void resample(const uint8_t* in, size_t outer, size_t old_places, size_t inner, const Taps& taps, uint8_t* out) {
  require(inner % kColours == 0, "a pixel has three colours");
  for (size_t place = 0; place < taps.places; ++place)
    require(taps.firsts[place] >= 0 && taps.firsts[place] + taps.count <= old_places, "a tap is outside the picture");
  for (size_t line = 0; line < outer; ++line) {
    for (size_t place = 0; place < taps.places; ++place, out += inner) {
      const uint8_t* first = in + (line * old_places + taps.firsts[place]) * inner;
      const int* weights = taps.weights + place * taps.count;
      size_t at = 0;
      for (; at + kColours * kBlock <= inner; at += kColours * kBlock)
        blend<kColours * kBlock>(first + at, inner, weights, taps.count, out + at);
      for (; at < inner; at += kColours) blend<kColours>(first + at, inner, weights, taps.count, out + at);
    }
  }
}

}  // namespace pflash
