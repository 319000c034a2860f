#include "core/backend.h"

#include <algorithm>

namespace pflash {

Matrix::Matrix(const std::vector<Tensor>& parts, const Fp8Use& fp8) : fp8_(fp8) {
  require(!parts.empty(), "a matrix needs at least one tensor");
  columns_ = parts.front().columns;
  for (const Tensor& part : parts) {
    require(part.columns == columns_, "stacked tensors must have the same width");
    rows_ += part.rows;
  }
}

TensorType Matrix::stored_type(const Tensor& part) const {
  const bool is_16_bit = part.type == TensorType::F16 || part.type == TensorType::BF16;
  return fp8_.stored && is_16_bit && columns_ % format::E4M3::kValues == 0 ? TensorType::E4M3 : part.type;
}

void Backend::watch(std::weak_ptr<Reclaimable> holder) {
  const auto gone = [](const auto& other) { return other.expired(); };
  reclaimable_.erase(std::remove_if(reclaimable_.begin(), reclaimable_.end(), gone), reclaimable_.end());
  reclaimable_.push_back(std::move(holder));
}

void Backend::reset_peak() {
  all_.peak = all_.used.load();
  for (Tally& tally : by_use_) tally.peak = tally.used.load();
}

Buffer Backend::allocate(size_t bytes, Use use) {
  if (bytes == 0) return nullptr;
  bytes = footprint(bytes);
  const auto attempt = [&] { return all_.used + bytes <= limit_ ? acquire(bytes) : nullptr; };
  uint8_t* data = attempt();
  if (!data) {
    for (const auto& holder : reclaimable_) {
      if (const auto alive = holder.lock()) alive->trim();
    }
    data = attempt();
  }
  if (!data) {
    throw Error("out of memory on " + description() + ": " + std::to_string(ceil_div<size_t>(bytes, 1 << 20)) +
                " MiB more were needed, with " + std::to_string(all_.used >> 20) + " MiB in use");
  }
  const std::array tallies{&all_, &by_use_[static_cast<size_t>(use)]};
  for (Tally* tally : tallies) tally->peak = std::max(tally->peak.load(), tally->used += bytes);
  return Buffer(data, [this, bytes, tallies](uint8_t* released) {
    release(released);
    for (Tally* tally : tallies) tally->used -= bytes;
  });
}

void Backend::add_network(const Matrix& gate_then_up, const Matrix& down, const Operand& in, Rows scratch,
                          Rows residual, Phase phase) {
  matmul(gate_then_up, in, scratch, Write::Replace, phase);
  matmul(down, Operand::swiglu(scratch), residual, Write::Add, phase);
}

Buffer Backend::allocate_on_host(size_t bytes, bool /*pinned*/) {
  return Buffer(new uint8_t[bytes], std::default_delete<uint8_t[]>());
}

std::function<void(void*)> Backend::start_download(const void* from, size_t bytes) {
  std::vector<uint8_t> arrived(bytes);
  download(arrived.data(), from, bytes);
  return [arrived](void* to) { std::copy(arrived.begin(), arrived.end(), static_cast<uint8_t*>(to)); };
}

Rows Scratch::activations(Backend& backend, int count, int width) {
  const TensorType type = backend.activation_type();
  const int stride = round_up(width, 64);
  return {reserve<uint8_t>(backend, count * row_bytes(type, stride)), type, count, width, stride};
}

Rows Scratch::floats(Backend& backend, int count, int width) {
  return {reserve<float>(backend, static_cast<size_t>(count) * width), TensorType::F32, count, width, width};
}

}  // namespace pflash
