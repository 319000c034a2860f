#include "model/logits.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>

#include "cpu/sampling.h"

namespace pflash {
namespace {

constexpr size_t kUsualChanges = 1024;

size_t order_bytes(size_t changes, size_t mask_bytes) {
  return changes * sizeof(LogitChange) + round_up(mask_bytes, alignof(LogitChange));
}

// The draws, their changes and masks, their tokens and their peaks.
size_t task_bytes(size_t draws, size_t all_order_bytes, int vocabulary) {
  return all_order_bytes + draws * (sizeof(Draw) + sizeof(int) + ceil_div(vocabulary, kSegment) * sizeof(float));
}

}  // namespace

void DrawOrder::check(int vocabulary) const {
  require(allowed.empty() || allowed.size() * 8 >= static_cast<size_t>(vocabulary), "a mask of tokens is too short");
  require(rule.min_p <= 1, "min-p must be at most 1");
  int before = -1;
  for (const LogitChange& change : changes) {
    require(change.token > before && change.token < vocabulary, "changed tokens must ascend within the vocabulary");
    before = change.token;
  }
}

DeviceLogits::DeviceLogits(std::shared_ptr<Backend> backend, std::shared_ptr<Memory> memory, int rows, int vocabulary)
    : backend_(std::move(backend)),
      memory_(std::move(memory)),
      rows_(memory_->values.floats(*backend_, rows, vocabulary)) {
  // The usual orders' memory is taken now, so that a dry run counts it.
  const size_t usual = order_bytes(kUsualChanges, ceil_div(vocabulary, 8));
  memory_->orders.reserve<uint8_t>(*backend_, task_bytes(rows, rows * usual, vocabulary));
}

void DeviceLogits::read(int first_row, int count, float* to) const {
  require(first_row >= 0 && count >= 0 && first_row <= rows_.count - count, "there is no such row of logits");
  backend_->download(to, rows_.row<float>(first_row), sizeof(float) * count * rows_.width);
}

std::vector<int> Drawing::tokens() const {
  std::vector<int> tokens(count);
  download(tokens.data());
  return tokens;
}

Drawing DeviceLogits::draw(const std::vector<int>& rows, const std::vector<const DrawOrder*>& orders) {
  const std::set<int> distinct(rows.begin(), rows.end());
  require(!rows.empty() && rows.size() == orders.size() && distinct.size() == rows.size() && *distinct.begin() >= 0 &&
              *distinct.rbegin() < rows_.count,
          "each draw needs a row of logits of its own");
  size_t all_order_bytes = 0;
  for (const DrawOrder* order : orders) {
    require(order != nullptr, "each draw needs an order");
    order->check(rows_.width);
    all_order_bytes += order_bytes(order->changes.size(), order->allowed.size());
  }
  uint8_t* device = memory_->orders.reserve<uint8_t>(*backend_, task_bytes(rows.size(), all_order_bytes, rows_.width));

  size_t filled = rows.size() * sizeof(Draw);
  std::vector<uint8_t> bytes(filled + all_order_bytes);
  const auto append = [&](const auto& values) -> decltype(values.data()) {
    if (values.empty()) return nullptr;
    const size_t at = filled, size = values.size() * sizeof(values[0]);
    std::memcpy(&bytes[at], values.data(), size);
    filled += round_up(size, alignof(LogitChange));
    return reinterpret_cast<decltype(values.data())>(device + at);
  };
  for (size_t i = 0; i < rows.size(); ++i) {
    const DrawOrder& order = *orders[i];
    const Draw draw{order.rule, rows_.row<float>(rows[i]), append(order.changes),
                    static_cast<int>(order.changes.size()), append(order.allowed)};
    std::memcpy(&bytes[i * sizeof(Draw)], &draw, sizeof(Draw));
  }
  backend_->upload(device, bytes.data(), bytes.size());

  const int count = static_cast<int>(rows.size());
  int* drawn = reinterpret_cast<int*>(device + bytes.size());
  backend_->draw_tokens(
      {reinterpret_cast<Draw*>(device), count, rows_.width, reinterpret_cast<float*>(drawn + count), drawn});
  return {backend_, drawn, count, backend_->start_download(drawn, count * sizeof(int))};
}

std::vector<int> DeviceLogits::best() {
  const DrawOrder greedy{};
  std::vector<int> rows(rows_.count);
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<int> tokens = draw(rows, std::vector(rows.size(), &greedy)).tokens();
  std::replace(tokens.begin(), tokens.end(), kNoToken, 0);
  return tokens;
}

int draw_on_host(const float* logits, int vocabulary, const DrawOrder& order) {
  order.check(vocabulary);
  std::vector<float> copy;  // only changes and a mask write to the logits
  if (!order.changes.empty() || !order.allowed.empty()) copy.assign(logits, logits + vocabulary);
  float* row = copy.empty() ? const_cast<float*>(logits) : copy.data();
  return cpu::draw_token({order.rule, row, order.changes.data(), static_cast<int>(order.changes.size()),
                          order.allowed.empty() ? nullptr : order.allowed.data()},
                         vocabulary);
}

}  // namespace pflash
