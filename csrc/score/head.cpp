#include "score/head.h"

#include <algorithm>

namespace pflash {
namespace {

float* floats(const Buffer& buffer) { return reinterpret_cast<float*>(buffer.get()); }

void require_slots(const std::vector<int>& slots, size_t rows, int capacity) {
  require(slots.size() == rows, "every row needs a slot");
  for (const int slot : slots) require(slot < capacity, "a slot is out of range");
}

}  // namespace

Head::Head(std::shared_ptr<Decoder> drafter, const std::vector<TapShape>& taps, const TensorMap& tensors)
    : drafter_(std::move(drafter)), weights_(drafter_->backend()) {
  require(!taps.empty(), "a head needs at least one tap");
  const int width = drafter_->shape().width, size = drafter_->shape().attention.head_size;
  for (const TapShape& shape : taps) {
    require(!shape.key_heads.empty(), "a tap needs at least one head");
    const auto [lowest, highest] = std::minmax_element(shape.key_heads.begin(), shape.key_heads.end());
    require(*lowest >= 0, "a key head is out of range");
    const std::string prefix = std::to_string(taps_.size()) + ".";
    const int queries = static_cast<int>(shape.key_heads.size()), keys = *highest + 1;
    const int outputs = (queries + keys) * size;
    taps_.push_back({shape, queries, keys, weights_.matrix(tensors, prefix + "projection", outputs, width),
                     weights_.vector(tensors, prefix + "norm", width),
                     weights_.optional_vector(tensors, prefix + "bias", outputs),
                     weights_.optional_vector(tensors, prefix + "query_norm", size),
                     weights_.optional_vector(tensors, prefix + "key_norm", size)});
  }
}

Reading::Reading(std::shared_ptr<Head> head, int key_slots, int query_slots)
    : head_(std::move(head)), key_slots_(key_slots), query_slots_(query_slots) {
  require(key_slots > 0 && query_slots > 0, "a reading needs keys and queries");
  Backend& backend = *head_->drafter_->backend();
  const auto zeroed = [&](int heads, int slots) {
    const size_t bytes = sizeof(float) * heads * slots * head_->drafter_->shape().attention.head_size;
    Buffer buffer = backend.allocate(bytes);
    backend.zero(buffer.get(), bytes);
    return buffer;
  };
  for (const Head::Tap& tap : head_->taps_) {
    vectors_.push_back({zeroed(tap.query_count, query_slots), zeroed(tap.key_count, key_slots)});
  }
}

void Reading::read(std::vector<Feed> feeds, const std::vector<int>& key_slots, const std::vector<int>& query_slots) {
  size_t rows = 0;
  for (Feed& feed : feeds) {
    rows += feed.tokens.size();
    feed.logit_rows = 0;
  }
  require_slots(key_slots, rows, key_slots_);
  require_slots(query_slots, rows, query_slots_);

  Backend& backend = *head_->drafter_->backend();
  const int size = head_->drafter_->shape().attention.head_size;
  const float epsilon = head_->drafter_->shape().epsilon;
  Pass pass(head_->drafter_, std::move(feeds), Phase::Prefill);
  int* slots = head_->slots_.reserve<int>(backend, 2 * rows);
  backend.upload(slots, query_slots.data(), rows * sizeof(int));
  backend.upload(slots + rows, key_slots.data(), rows * sizeof(int));

  for (size_t index = 0; index < vectors_.size(); ++index) {
    const Head::Tap& tap = head_->taps_[index];
    const Rows residual = pass.run_until(tap.shape.block);
    const Rows projected = head_->projected_.activations(backend, residual.count, tap.projection->rows());
    backend.matmul(*tap.projection, Operand::normed(residual, tap.norm, epsilon), projected, Write::Replace,
                   Phase::Prefill);
    backend.store_heads({0, tap.query_count, size, tap.bias, tap.query_norm, epsilon, slots,
                         floats(vectors_[index].queries), query_slots_},
                        projected);
    backend.store_heads({tap.query_count * size, tap.key_count, size, tap.bias, tap.key_norm, epsilon, slots + rows,
                         floats(vectors_[index].keys), key_slots_},
                        projected);
  }
  pass.finish(nullptr);
}

void Reading::copy_slots(bool keys, const Reading& from, int from_slot, int to_slot, int count) {
  const int from_slots = keys ? from.key_slots_ : from.query_slots_, to_slots = keys ? key_slots_ : query_slots_;
  require(from.head_ == head_ && &from != this, "slots are copied from another reading by the same head");
  require(
      count >= 0 && from_slot >= 0 && to_slot >= 0 && count <= from_slots - from_slot && count <= to_slots - to_slot,
      "a slot is out of range");
  const size_t size = head_->drafter_->shape().attention.head_size;
  const Buffer Vectors::* side = keys ? &Vectors::keys : &Vectors::queries;
  for (size_t index = 0; index < vectors_.size(); ++index) {
    const size_t heads = keys ? head_->taps_[index].key_count : head_->taps_[index].query_count;
    for (size_t head = 0; head < heads; ++head) {
      head_->drafter_->backend()->copy(floats(vectors_[index].*side) + (head * to_slots + to_slot) * size,
                                       floats(from.vectors_[index].*side) + (head * from_slots + from_slot) * size,
                                       count * size * sizeof(float));
    }
  }
}

std::vector<float> Reading::mass(int first_query, int end_query, const std::vector<uint8_t>& visible) {
  require(0 <= first_query && first_query < end_query && end_query <= query_slots_, "the queries are out of range");
  require(visible.size() == static_cast<size_t>(key_slots_), "every key needs a visibility flag");
  require(std::any_of(visible.begin(), visible.end(), [](uint8_t flag) { return flag; }), "no key is visible");

  Backend& backend = *head_->drafter_->backend();
  uint8_t* device_visible = head_->visible_.reserve<uint8_t>(backend, key_slots_);
  float* device_mass = head_->mass_.reserve<float>(backend, key_slots_);
  backend.upload(device_visible, visible.data(), visible.size());
  backend.zero(device_mass, key_slots_ * sizeof(float));

  int heads = 0;
  for (const Head::Tap& tap : head_->taps_) heads += tap.query_count;
  const int count = end_query - first_query, size = head_->drafter_->shape().attention.head_size;
  for (size_t index = 0; index < vectors_.size(); ++index) {
    const std::vector<int>& key_heads = head_->taps_[index].shape.key_heads;
    for (size_t head = 0; head < key_heads.size(); ++head) {
      const float* queries = floats(vectors_[index].queries) + (head * query_slots_ + first_query) * size;
      const float* keys = floats(vectors_[index].keys) + static_cast<size_t>(key_heads[head]) * key_slots_ * size;
      backend.add_attention_mass(
          {queries, keys, count, key_slots_, size, device_visible, 1.0f / (heads * count), device_mass});
    }
  }
  std::vector<float> mass(key_slots_);
  backend.download(mass.data(), device_mass, mass.size() * sizeof(float));
  return mass;
}

}  // namespace pflash
