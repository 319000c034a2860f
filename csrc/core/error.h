#pragma once

#include <stdexcept>
#include <string>

namespace pflash {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw Error(message);
}

}  // namespace pflash
