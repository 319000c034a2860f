// One card and one stream.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "core/backend.h"
#include "gpu/runtime.h"

namespace pflash::gpu {

class Device {
 public:
  explicit Device(int index);

  int index() const { return index_; }
  std::string description() const { return description_; }
  bool is_hopper() const { return is_hopper_; }
  bool has_fp8() const { return has_fp8_; }
  size_t shared_bytes() const { return shared_bytes_; }  // that one block can have
  int multiprocessors() const { return multiprocessors_; }
  CardMemory memory() const;
  // Also makes this card the calling thread's current one, and launches what was put off.
  Stream stream();

  // Null if there is not enough.
  uint8_t* acquire(size_t bytes, bool pinned_on_host);
  // Any thread may call this.
  void release(uint8_t* data, bool pinned_on_host) noexcept;
  bool pin(uint8_t* data, size_t bytes);  // false if the system refuses
  void unpin(uint8_t* data) noexcept;
  // In any direction, in stream order. Unpinned host memory that is read may be reused as soon as this returns.
  void copy(void* to, const void* from, size_t bytes);
  void zero(void* data, size_t bytes);
  void synchronize();
  // Waiting for the mark does not wait for work that was started after it was set.
  void set_mark();
  void await_mark();

  // Records the launches of `work` without running them. Calling the result runs them. With HIP the result is empty:
  // its graphs are not used until they have been tried on a card.
  std::function<void()> record(const std::function<void()>& work);
  bool is_recording() const { return is_recording_; }
  // Keeps a launch back until the stream is next asked for. Only while recording, when no memory can be freed.
  void put_off(std::function<void(Stream)> launch) { put_off_ = std::move(launch); }
  // Returns whether there was one.
  bool call_off() { return std::exchange(put_off_, nullptr) != nullptr; }

 private:
  void select() const;

  int index_, multiprocessors_;
  std::string description_;
  bool is_hopper_ = false, has_fp8_ = false, is_integrated_, is_recording_ = false;
  std::function<void(Stream)> put_off_;
  size_t shared_bytes_;
  Owned<Stream, PFLASH_API(StreamDestroy)> stream_;
  Owned<PFLASH_API(Event_t), PFLASH_API(EventDestroy)> mark_;
};

}  // namespace pflash::gpu
