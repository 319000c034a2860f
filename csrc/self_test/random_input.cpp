// Built without sanitizers. `flatten` keeps the linker from mixing its inline code with other files' copies.
#include <random>

#include "self_test/random_matrix.h"

namespace pflash::test {
namespace {

// Random bytes, drawn again until a block's scales are of an ordinary size.
template <class Format>
void randomize_block(Twister& random, uint8_t* block) {
  const auto fill = [&](int at, int count) { random.fill(block + at, count); };
  if constexpr (kIsOneOf<Format, format::NVFP4, format::F8_E4M3>) {  // the tensor's scale brings these down
    fill(0, Format::kBytes);
  } else if constexpr (Format::kQuantised) {
    const auto ordinary = [](uint16_t bits) {
      const float size = std::abs(Format::kWideScale ? bf16_to_float(bits) : half_to_float(bits));
      return size >= 0x1p-14f && size < 0x1p-10f;
    };
    const auto& header = *reinterpret_cast<const typename Format::Header*>(block + Format::kHeaderAt);
    fill(Format::kCodesAt, Format::kCodeBytes);
    do {
      fill(Format::kHeaderAt, sizeof(header));
    } while (!ordinary(header.group(0).scale) || (Format::kShifted && !ordinary(header.group(0).base)));
  } else if constexpr (!Format::kHasHeader) {
    const float value = std::uniform_real_distribution<float>(-0.1f, 0.1f)(random);
    auto& stored = *reinterpret_cast<typename Format::Value*>(block);
    if constexpr (kIsOneOf<Format, format::F32>) stored = value;
    if constexpr (kIsOneOf<Format, format::F16>) stored = float_to_half(value);
    if constexpr (kIsOneOf<Format, format::BF16>) stored = bit_cast<uint32_t>(value) >> 16;
  }
}

}  // namespace

Twister::Twister(uint32_t seed) {
  state_[0] = seed;
  for (int i = 1; i < kSize; ++i) state_[i] = 1812433253u * (state_[i - 1] ^ state_[i - 1] >> 30) + i;
}

[[gnu::noinline]] void Twister::renew() {
  for (int i = 0; i < kSize; ++i) {
    const uint32_t joined = (state_[i] & 0x80000000u) | (state_[i + 1] & 0x7fffffffu);
    uint32_t bits = state_[i + kSize] = state_[i + kReach] ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0dfu);
    bits ^= bits >> 11;
    bits ^= bits << 7 & 0x9d2c5680u;
    bits ^= bits << 15 & 0xefc60000u;
    numbers_[i] = bits ^ bits >> 18;
  }
  std::memcpy(state_, state_ + kSize, sizeof(numbers_));
  used_ = 0;
}

void Twister::fill(uint8_t* bytes, int count) {
  while (count > 0) {
    if (used_ == kSize) renew();
    const int taken = std::min(count, kSize - used_);
    bytes = std::copy_n(numbers_ + used_, taken, bytes);
    used_ += taken;
    count -= taken;
  }
}

[[gnu::flatten]] Floats Bench::normal(size_t count, float deviation, float mean) {
  std::normal_distribution<float> distribution(mean, deviation);
  Floats values(count);
  for (float& value : values) value = half_to_float(float_to_half(distribution(random)));
  return values;
}

// A group has whole steps up to 127, or else only 0 and one other size. So the groups' scales still differ.
[[gnu::flatten]] Floats Bench::exact_in_eight_bits(int count, int width) {
  constexpr int kGroup = 32, kBlock = 256;
  Floats values(count * width);
  for (auto row = values.begin(); row != values.end(); row += width) {
    const float step = (3 + random() % 3) * 0x1p-8f;
    for (int at = 0; at < width; at += kGroup) {
      const int most = at % kBlock == 0 || random() % 2 ? 127 : 1, size = most == 1 ? 1 + random() % 127 : 1;
      for (int i = at; i < at + kGroup; ++i)
        row[i] = step * size * (static_cast<int>(random() % (2 * most + 1)) - most);
      row[at + kGroup / 2 + random() % (kGroup / 4)] = step * size * (random() % 2 ? most : -most);
    }
  }
  return values;
}

[[gnu::flatten]] Floats Bench::powers_of_two(size_t count) {
  Floats values(count);
  for (float& value : values) value = 0.5f * (1 << random() % 3);
  return values;
}

[[gnu::flatten]] std::vector<uint8_t> random_blocks(Twister& random, Type type, size_t bytes) {
  std::vector<uint8_t> blocks(bytes);
  with_format(type, [&](auto format) {
    using Format = decltype(format);
    for (size_t at = 0; at < bytes; at += Format::kBytes) randomize_block<Format>(random, &blocks[at]);
  });
  return blocks;
}

}  // namespace pflash::test
