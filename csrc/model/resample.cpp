#include "model/resample.h"

#include <algorithm>
#include <future>
#include <vector>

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

inline void blend_row(const uint8_t* in, size_t size, const int* weights, size_t count, uint8_t* out) {
  size_t at = 0;
  for (; at + kColours * kBlock <= size; at += kColours * kBlock)
    blend<kColours * kBlock>(in + at, size, weights, count, out + at);
  for (; at < size; at += kColours) blend<kColours>(in + at, size, weights, count, out + at);
}

}  // namespace

void resample(const uint8_t* in, size_t outer, size_t old_places, size_t inner, const Taps& taps, uint8_t* out,
              int threads) {
  require(inner % kColours == 0 && threads > 0, "resampling needs pixels of three colours, and a thread");
  for (size_t place = 0; place < taps.places; ++place)
    require(taps.firsts[place] >= 0 && taps.firsts[place] + taps.count <= old_places, "a tap is outside the picture");
  const auto work = [&](size_t part) {
    const size_t begin = outer * taps.places * part / threads, end = outer * taps.places * (part + 1) / threads;
    for (size_t line = begin / taps.places; line * taps.places < end; ++line) {
      const size_t before = line * taps.places;
      for (size_t place = std::max(begin, before) - before; place < std::min(taps.places, end - before); ++place) {
        blend_row(in + (line * old_places + taps.firsts[place]) * inner, inner, taps.weights + place * taps.count,
                  taps.count, out + (before + place) * inner);
      }
    }
  };
  if (taps.places == 0) return;
  std::vector<std::future<void>> others;  // each is waited for as it goes
  for (int part = 1; part < threads; ++part) others.push_back(std::async(std::launch::async, work, part));
  work(0);
}

}  // namespace pflash
