// Rows of logits that stay on the device, so that only the tokens drawn from them travel.
#pragma once

#include <memory>
#include <vector>

#include "core/backend.h"

namespace pflash {

struct DrawOrder {
  DrawRule rule;
  std::vector<LogitChange> changes;
  std::vector<uint8_t> allowed;  // a bit for each token; empty allows all

  void check(int vocabulary) const;
};

// Tokens that the device may still be drawing. They last until the back end's next draw.
struct Drawing {
  std::shared_ptr<Backend> backend;
  const int* on_device;
  int count;
  std::function<void(void*)> download;

  std::vector<int> tokens() const;  // waits for them, but not for work that was started since
};

class DeviceLogits {
 public:
  struct Memory {
    Scratch values, orders;
  };

  // `memory` must be this object's alone for as long as it lives.
  DeviceLogits(std::shared_ptr<Backend> backend, std::shared_ptr<Memory> memory, int rows, int vocabulary);

  const Rows& rows() const { return rows_; }
  void read(int first_row, int count, float* to) const;  // waits for the device
  // Drawing from a row overwrites it.
  Drawing draw(const std::vector<int>& rows, const std::vector<const DrawOrder*>& orders);
  // Of each row, for guessing: broken logits give token 0.
  std::vector<int> best();

 private:
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Memory> memory_;
  Rows rows_;
};

// The same draw, from a row on the host.
int draw_on_host(const float* logits, int vocabulary, const DrawOrder& order);

}  // namespace pflash
