#include "score/string_numbers.h"

#include <cstring>
#include <random>
#include <utility>

#include "core/error.h"

namespace pflash {
namespace {

// Drawn anew by each process, so that no text can be written whose words all collide.
const uint64_t kSeed = uint64_t{std::random_device()()} << 32 | std::random_device()();

template <class T>
uint64_t load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

uint64_t mixed(uint64_t bits) {
  const __uint128_t product = static_cast<__uint128_t>(bits) * 0x9E3779B97F4A7C15;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Most strings are words, so the last bytes are taken by loads that overlap, and not by a loop.
uint32_t hash_of(std::string_view text) {
  const char* bytes = text.data();
  const size_t size = text.size();
  uint64_t hash = mixed(kSeed + size), last = 0;
  if (size >= 8) {
    for (size_t at = 0; at + 8 < size; at += 8) hash = mixed(hash ^ load<uint64_t>(bytes + at));
    last = load<uint64_t>(bytes + size - 8);
  } else if (size >= 4) {
    last = load<uint32_t>(bytes) << 32 | load<uint32_t>(bytes + size - 4);
  } else if (size > 0) {
    last = load<uint8_t>(bytes) << 16 | load<uint8_t>(bytes + size / 2) << 8 | load<uint8_t>(bytes + size - 1);
  }
  return static_cast<uint32_t>(mixed(mixed(hash ^ last)));
}

}  // namespace

StringNumbers::StringNumbers(size_t expected) {
  size_t size = 64;
  while (size <= 2 * expected) size *= 2;
  slots_.resize(size), ends_.reserve(expected + 1);
}

int StringNumbers::number(std::string_view text) {
  const uint32_t hash = hash_of(text);
  const size_t mask = slots_.size() - 1;
  size_t at = hash & mask;
  for (int known; (known = slots_[at].number) >= 0; at = (at + 1) & mask) {
    if (slots_[at].hash == hash && std::string_view(&data_[ends_[known]], ends_[known + 1] - ends_[known]) == text)
      return known;
  }
  if (2 * ends_.size() > slots_.size()) return grow(), number(text);
  data_ += text;
  ends_.push_back(data_.size());
  slots_[at] = {hash, count() - 1};
  return count() - 1;
}

void StringNumbers::grow() {
  require(count() < INT32_MAX / 8, "there are too many different strings");
  for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(4 * slots_.size()))) {
    if (slot.number < 0) continue;
    size_t at = slot.hash & (slots_.size() - 1);
    while (slots_[at].number >= 0) at = (at + 1) & (slots_.size() - 1);
    slots_[at] = slot;
  }
}

}  // namespace pflash
