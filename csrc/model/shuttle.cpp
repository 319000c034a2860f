#include "model/shuttle.h"

#include <utility>

namespace pflash {

// A CPU multiplies a weight with about this many rows in the time that the weight takes to reach a card.
constexpr int kRowsWorthSending = 16;

void Shuttle::pin(const FeedForward& hosted) {
  for (const auto& [name, parts] : hosted.weights().in_host_memory()) {
    for (const Tensor& part : parts)
      pins_.push_back(device_->pin(part.data, part.rows * row_bytes(part.type, part.columns)));
  }
}

void Shuttle::add(const FeedForward& hosted, const FeedForward* next, Rows residual, Phase phase, Scratch& on_device) {
  if (phase == Phase::Decode || hosted.rows_per_weight(residual.count) < kRowsWorthSending) {
    const size_t bytes = sizeof(float) * residual.count * residual.width;
    if (bytes > residual_bytes_) residual_ = device_->allocate_on_host(bytes, true), residual_bytes_ = bytes;
    const Rows rows{residual_.get(), TensorType::F32, residual.count, residual.width, residual.width};
    device_->download(rows.data, residual.data, bytes);
    hosted.add_to(rows, phase, hidden_);
    device_->upload(residual.data, rows.data, bytes);
    if (next && phase == Phase::Decode) next->expect(rows);  // the host's memory is idle during the next mixer
    return;
  }
  if (std::exchange(sent_for_, nullptr) != &hosted) sent_ahead_.reset();
  const auto visitor = sent_ahead_ ? std::move(sent_ahead_) : hosted.copy_on(device_);
  visitor->add_to(residual, phase, on_device);
  if (next) sent_ahead_ = next->copy_on(device_), sent_for_ = next;  // while the device multiplies
  device_->synchronize();
}

}  // namespace pflash
