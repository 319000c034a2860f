#include "score/reading.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace pflash {
namespace {

constexpr int kRowsAtOnce = 1024;  // that become queries
constexpr int kPeaksAtOnce = 16;   // queries; each has a whole row of mass

float* floats(const Buffer& buffer) { return reinterpret_cast<float*>(buffer.get()); }

void require_slots(const std::vector<int>& slots, size_t rows, int capacity) {
  require(slots.size() == rows, "every row needs a slot");
  for (const int slot : slots) require(slot < capacity, "a slot is out of range");
}

}  // namespace

Reading::Reading(std::shared_ptr<Head> head, int key_slots, int query_slots, bool keeps_features)
    : head_(std::move(head)), key_slots_(key_slots), query_slots_(query_slots) {
  require(key_slots > 0 && query_slots > 0, "a reading needs keys and queries");
  const auto zeroed = [&](size_t floats_per_slot, int slots) {
    Buffer buffer = head_->backend().allocate(sizeof(float) * floats_per_slot * slots, Use::Readings);
    head_->backend().zero(buffer.get(), sizeof(float) * floats_per_slot * slots);
    return buffer;
  };
  for (const Head::Tap& tap : head_->taps_) {
    taps_.push_back({zeroed(tap.query_count * head_->head_size(), query_slots),
                     zeroed(tap.key_count * head_->head_size(), key_slots),
                     keeps_features ? zeroed(head_->width(), key_slots) : nullptr});
  }
  for (const ProbeNetwork& probe : head_->probes_) probe_values_.push_back(zeroed(probe.outputs, key_slots));
}

void Reading::spill(bool pinned) {
  if (std::exchange(spilled_, true)) return;
  Backend& backend = head_->backend();
  const auto move = [&](Buffer& buffer, size_t floats_per_slot, int slots) {
    if (!buffer) return;
    Buffer host = backend.allocate_on_host(sizeof(float) * floats_per_slot * slots, pinned);
    backend.download(host.get(), buffer.get(), sizeof(float) * floats_per_slot * slots);
    buffer = std::move(host);
  };
  for (size_t index = 0; index < taps_.size(); ++index) {
    move(taps_[index].queries, head_->taps_[index].query_count * head_->head_size(), query_slots_);
    move(taps_[index].keys, head_->taps_[index].key_count * head_->head_size(), key_slots_);
    move(taps_[index].features, head_->width(), key_slots_);
  }
  for (size_t index = 0; index < probe_values_.size(); ++index) {
    move(probe_values_[index], head_->probes_[index].outputs, key_slots_);
  }
}

void Reading::for_each_run(const int* slots, int count, const std::function<void(int, int, int)>& copy) {
  for (int begin = 0, end; begin < count; begin = end) {
    for (end = begin + 1; end < count && slots[begin] >= 0 && slots[end] == slots[end - 1] + 1;) ++end;
    if (slots[begin] >= 0) copy(begin, slots[begin], end - begin);
  }
}

void Reading::read(std::vector<Feed> feeds, const std::vector<int>& key_slots, const std::vector<int>& query_slots) {
  for (ReadingPass pass(*this, std::move(feeds), key_slots, query_slots); pass.advance();) continue;
}

ReadingPass::ReadingPass(Reading& reading, std::vector<Feed> feeds, std::vector<int> key_slots,
                         const std::vector<int>& query_slots)
    : reading_(reading), key_slots_(std::move(key_slots)) {
  require(!reading.spilled_, "the reading is on the host");
  size_t rows = 0;
  for (Feed& feed : feeds) {
    rows += feed.tokens.size();
    feed.logit_rows = 0;
  }
  require_slots(key_slots_, rows, reading.key_slots_);
  require_slots(query_slots, rows, reading.query_slots_);

  Head& head = *reading.head_;
  head.backend().synchronize();  // not at the end of a pass, so that a GPU has work while the next is made ready
  pass_.emplace(head.drafter_, std::move(feeds), Phase::Prefill);
  slots_ = head.slots_.reserve<int>(head.backend(), 2 * rows);
  head.backend().upload(slots_, query_slots.data(), rows * sizeof(int));
  head.backend().upload(slots_ + rows, key_slots_.data(), rows * sizeof(int));
}

bool ReadingPass::advance() {
  require(pass_ && !reading_.spilled_, "the pass has finished, or its reading is on the host");
  Head& head = *reading_.head_;
  const int block = half_blocks_ / 2;
  if (half_blocks_++ % 2) {
    pass_->run_through_mixer(block);
    return true;
  }
  const Rows residual = pass_->run_until(block);
  for (; tap_ < head.taps_.size() && head.taps_[tap_].shape.block <= block; ++tap_) read_tap(residual);
  if (tap_ < head.taps_.size()) return true;

  for (size_t index = 0; index < head.probes_.size(); ++index) {
    head.backend().run_probe(
        {head.probes_[index], slots_ + residual.count, floats(reading_.probe_values_[index]), reading_.key_slots_},
        residual);
  }
  pass_->finish();
  pass_.reset();
  return false;
}

void ReadingPass::read_tap(Rows residual) {
  Head& head = *reading_.head_;
  const Reading::TapMemory& memory = reading_.taps_[tap_];
  require(head.taps_[tap_].shape.block == half_blocks_ / 2, "a head's taps must ascend");
  head.project(head.taps_[tap_], residual, pass_->batch().tables.rows,
               {slots_, floats(memory.queries), reading_.query_slots_},
               {slots_ + residual.count, floats(memory.keys), reading_.key_slots_});
  if (!memory.features) return;
  Reading::for_each_run(key_slots_.data(), residual.count, [&](int row, size_t slot, int count) {
    head.backend().copy(floats(memory.features) + slot * residual.width, residual.row<float>(row),
                        sizeof(float) * count * residual.width);
  });
}

void Reading::copy_planes(const Buffer& to, int to_slots, const Buffer& from, int from_slots, int planes, size_t size,
                          int from_slot, int to_slot, int count) {
  require(from && to != from, "slots are copied from another reading that has them");
  require(
      count >= 0 && from_slot >= 0 && to_slot >= 0 && count <= from_slots - from_slot && count <= to_slots - to_slot,
      "a slot is out of range");
  for (size_t plane = 0; plane < static_cast<size_t>(planes); ++plane) {
    head_->backend().copy(floats(to) + (plane * to_slots + to_slot) * size,
                          floats(from) + (plane * from_slots + from_slot) * size, count * size * sizeof(float));
  }
}

void Reading::copy_keys(const Reading& from, int from_slot, int to_slot, int count) {
  require(from.head_ == head_, "the reading is another head's");
  const auto copy = [&](const Buffer& to, const Buffer& source, int planes, int size) {
    if (to) copy_planes(to, key_slots_, source, from.key_slots_, planes, size, from_slot, to_slot, count);
  };
  for (size_t index = 0; index < taps_.size(); ++index) {
    copy(taps_[index].keys, from.taps_[index].keys, head_->taps_[index].key_count, head_->head_size());
    copy(taps_[index].features, from.taps_[index].features, 1, head_->width());
  }
  for (size_t index = 0; index < probe_values_.size(); ++index) {
    copy(probe_values_[index], from.probe_values_[index], head_->probes_[index].outputs, 1);
  }
}

void Reading::copy_queries(const Reading& from, int from_slot, int to_slot, int count) {
  require(from.head_ == head_, "the reading is another head's");
  for (size_t index = 0; index < taps_.size(); ++index) {
    copy_planes(taps_[index].queries, query_slots_, from.taps_[index].queries, from.query_slots_,
                head_->taps_[index].query_count, head_->head_size(), from_slot, to_slot, count);
  }
}

const uint8_t* Reading::upload_flags(const Flags& visible) {
  require(!spilled_, "the reading is on the host");
  require(visible.size() == static_cast<size_t>(key_slots_), "every key needs a visibility flag");
  require(std::any_of(visible.begin(), visible.end(), [](uint8_t flag) { return flag; }), "no key is visible");
  uint8_t* flags = head_->visible_.reserve<uint8_t>(head_->backend(), key_slots_);
  head_->backend().upload(flags, visible.data(), visible.size());
  return flags;
}

float* Reading::zeroed_mass(size_t count) {
  float* mass = head_->mass_.reserve<float>(head_->backend(), count);
  head_->backend().zero(mass, count * sizeof(float));
  return mass;
}

std::vector<float> Reading::download(const float* data, size_t count) const {
  std::vector<float> values(count);
  head_->backend().download(values.data(), data, count * sizeof(float));
  return values;
}

void Reading::add_mass(size_t tap, MassTask task, size_t query_stride, size_t mass_stride) {
  for (const size_t key_head : head_->taps_[tap].shape.key_heads) {
    task.keys = floats(taps_[tap].keys) + key_head * key_slots_ * task.head_size;
    head_->backend().add_attention_mass(task);
    task.queries += query_stride * task.head_size;
    task.mass += mass_stride;
  }
}

std::vector<float> Reading::mass(int first_query, int end_query, const Flags& visible) {
  require(0 <= first_query && first_query < end_query && end_query <= query_slots_, "the queries are out of range");
  const int count = end_query - first_query, size = head_->head_size();
  MassTask task{nullptr,
                nullptr,
                count,
                key_slots_,
                size,
                upload_flags(visible),
                1.0f / (head_->query_heads_ * count),
                zeroed_mass(key_slots_)};
  for (size_t tap = 0; tap < taps_.size(); ++tap) {
    task.queries = floats(taps_[tap].queries) + static_cast<size_t>(first_query) * size;
    add_mass(tap, task, query_slots_, 0);
  }
  return download(task.mass, key_slots_);
}

std::vector<float> Reading::mass_of_rows(const std::vector<int>& rows, const Flags& visible, bool per_head) {
  require(taps_[0].features && !head_->rotary_, "the reading cannot make queries of its rows");
  require(!rows.empty(), "a query needs at least one row");
  for (const int row : rows) require(row >= 0 && row < key_slots_, "a row is out of range");

  Backend& backend = head_->backend();
  const int size = head_->head_size(), width = head_->width(), total = static_cast<int>(rows.size());
  const size_t mass_stride = per_head ? key_slots_ : 0, results = per_head ? head_->query_heads_ : 1;
  float* mass = zeroed_mass(results * key_slots_);
  const uint8_t* flags = upload_flags(visible);
  const float weight = 1.0f / total / (per_head ? 1 : head_->query_heads_);
  std::vector<int> numbers(kRowsAtOnce);
  std::iota(numbers.begin(), numbers.end(), 0);
  int* slots = head_->slots_.reserve<int>(backend, kRowsAtOnce);
  backend.upload(slots, numbers.data(), kRowsAtOnce * sizeof(int));

  for (size_t index = 0, first_head = 0; index < taps_.size(); first_head += head_->taps_[index++].query_count) {
    const Head::Tap& tap = head_->taps_[index];
    for (int first = 0; first < total; first += kRowsAtOnce) {
      const int count = std::min(kRowsAtOnce, total - first);
      const Rows gathered = head_->gathered_.floats(backend, count, width);
      for_each_run(&rows[first], count, [&](int row, size_t slot, int run) {
        backend.copy(gathered.row<float>(row), floats(taps_[index].features) + slot * width,
                     sizeof(float) * run * width);
      });
      float* queries = head_->queries_.reserve<float>(backend, static_cast<size_t>(tap.query_count) * count * size);
      head_->project(tap, gathered, nullptr, {slots, queries, count}, {});
      add_mass(index, {queries, nullptr, count, key_slots_, size, flags, weight, mass + first_head * mass_stride},
               count, mass_stride);
    }
  }
  return download(mass, results * key_slots_);
}

std::vector<float> Reading::peak_mass(int first_query, int end_query, int last_key) {
  require(0 <= first_query && first_query < end_query && end_query <= query_slots_, "the queries are out of range");
  require(last_key >= 0 && last_key < key_slots_, "the first query's position is out of range");
  const int size = head_->head_size();
  const uint8_t* flags = upload_flags(Flags(key_slots_, 1));
  std::vector<float> mean(key_slots_);
  for (int first = first_query; first < end_query; first += kPeaksAtOnce) {
    const int count = std::min(kPeaksAtOnce, end_query - first);
    const size_t values = static_cast<size_t>(count) * key_slots_;
    MassTask task{
        nullptr, nullptr, count, key_slots_, size, flags, 1, zeroed_mass(values), last_key + first - first_query, true};
    for (size_t tap = 0; tap < taps_.size(); ++tap) {
      task.queries = floats(taps_[tap].queries) + static_cast<size_t>(first) * size;
      add_mass(tap, task, query_slots_, 0);
    }
    const std::vector<float> peaks = download(task.mass, values);
    for (size_t index = 0; index < values; ++index)
      mean[index % key_slots_] += peaks[index] / (end_query - first_query);
  }
  return mean;
}

std::vector<float> Reading::probe_values(int probe) const {
  require(probe >= 0 && probe < static_cast<int>(probe_values_.size()), "the head has no such probe");
  return download(floats(probe_values_[probe]), static_cast<size_t>(head_->probes_[probe].outputs) * key_slots_);
}

std::vector<float> Reading::features(int begin, int end) const {
  require(taps_.back().features && 0 <= begin && begin <= end && end <= key_slots_, "the reading has no such features");
  const size_t width = head_->width();
  return download(floats(taps_.back().features) + begin * width, (end - begin) * width);
}

}  // namespace pflash
