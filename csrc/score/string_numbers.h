// Gives each different string a number, counting up from 0 in the order of first use.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pflash {

class StringNumbers {
 public:
  // It grows beyond `expected`, but that takes time.
  explicit StringNumbers(size_t expected = 0);

  int number(std::string_view text);
  int count() const { return static_cast<int>(ends_.size()) - 1; }
  size_t memory() const { return data_.size() + sizeof(size_t) * ends_.size() + sizeof(Slot) * slots_.size(); }

 private:
  struct Slot {
    uint32_t hash;
    int number = -1;
  };

  void grow();

  std::string data_;  // the strings, end to end
  std::vector<size_t> ends_{0};
  std::vector<Slot> slots_;  // a power of two, and at most half full
};

}  // namespace pflash
