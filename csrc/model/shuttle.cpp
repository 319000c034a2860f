#include "model/shuttle.h"

#include <algorithm>

#include "core/half.h"

namespace pflash {
namespace {

// A CPU multiplies a weight with about this many rows in the time that the weight takes to reach a card.
constexpr int kRowsWorthSending = 16;

// Of the same type. What lies between the rows stays as it is.
void copy_rows(Rows to, Rows from, const std::function<void(void*, const void*, size_t)>& copy) {
  const int at_once = to.stride == to.width && from.stride == from.width ? to.count : 1;
  for (int row = 0; row < to.count; row += at_once) {
    const auto address = [row](Rows rows) {
      return static_cast<uint8_t*>(rows.data) + row * row_bytes(rows.type, rows.stride);
    };
    copy(address(to), address(from), at_once * row_bytes(to.type, to.width));
  }
}

}  // namespace

Rows Shuttle::Mirror::shaped_like(Backend& device, Rows rows) {
  const size_t values = size_t{1} * rows.count * rows.width, bytes = values * (sizeof(float) + sizeof(uint16_t));
  if (bytes > bytes_) pinned_ = device.allocate_on_host(bytes, true), bytes_ = bytes;
  raw_ = floats_ = {pinned_.get(), TensorType::F32, rows.count, rows.width, rows.width};
  if (rows.type != TensorType::F32) raw_.type = rows.type, raw_.data = floats_.row<float>(rows.count);
  return floats_;
}

void Shuttle::Mirror::download(Backend& device, Rows from) {
  copy_rows(raw_, from, [&](void* to, const void* source, size_t bytes) { device.download(to, source, bytes); });
  if (raw_.data == floats_.data || device.only_counts()) return;
  std::transform(raw_.row<uint16_t>(0), raw_.row<uint16_t>(raw_.count), floats_.row<float>(0), half_to_float);
}

void Shuttle::Mirror::upload(Backend& device, Rows to) {
  if (raw_.data != floats_.data && !device.only_counts()) {
    std::transform(floats_.row<float>(0), floats_.row<float>(floats_.count), raw_.row<uint16_t>(0), float_to_half);
  }
  copy_rows(to, raw_, [&](void* target, const void* from, size_t bytes) { device.upload(target, from, bytes); });
}

void Shuttle::pin(const BlockPart& hosted) {
  for (const auto& [name, parts] : hosted.weights().in_host_memory()) {
    for (const Tensor& part : parts)
      pins_.push_back(device_->pin(part.data, part.rows * row_bytes(part.type, part.columns)));
  }
}

// It begins with a download, which waits for the upload before it. Only then is the pinned memory written again.
void Shuttle::apply_on_host(const BlockPart& hosted, const Parts& next, Rows in, Rows out, Phase phase) {
  const Rows input = in_.shaped_like(*device_, in);
  // The device is still at its mixer, and the host has the rows from before that.
  if (phase == Phase::Decode && expected_ == &hosted) hosted.expect(input);
  expected_ = next.empty() ? nullptr : next[0];
  in_.download(*device_, in);
  Mirror& mirror = in.data == out.data ? in_ : out_;
  const Rows output = mirror.shaped_like(*device_, out);
  if (&mirror == &out_ && hosted.write() == Write::Add) out_.download(*device_, out);
  hosted.apply(input, output, phase, hidden_);
  mirror.upload(*device_, out);
}

void Shuttle::apply(const BlockPart& hosted, const Parts& next, Rows in, Rows out, Phase phase, Scratch& on_device) {
  if (phase == Phase::Decode || hosted.rows_per_weight(in.count) < kRowsWorthSending) {
    return apply_on_host(hosted, next, in, out, phase);
  }
  auto sent = sent_ahead_.extract(&hosted);
  if (!sent || !next.empty()) sent_ahead_.clear();  // another pass has left them
  const auto visitor = sent ? std::move(sent.mapped()) : hosted.copy_on(device_);
  visitor->apply(in, out, phase, on_device);
  for (const BlockPart* part : next) sent_ahead_[part] = part->copy_on(device_);  // while the device multiplies
  device_->synchronize();
}

}  // namespace pflash
