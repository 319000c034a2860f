#pragma once

#include <optional>

#include "score/head.h"

namespace pflash {

// What a head keeps of one prompt. Memory is linear in its length. The caller decides how the prompt is cut into
// sequences, and names the slot that each row fills. Probe values and features go by key slot.
class Reading {
 public:
  using Flags = std::vector<uint8_t>;  // per key slot

  // With `keeps_features`, any row can be made a query afterwards.
  Reading(std::shared_ptr<Head> head, int key_slots, int query_slots, bool keeps_features);

  // Both slot lists have one entry per row of the batch; -1 drops the row.
  void read(std::vector<Feed> feeds, const std::vector<int>& key_slots, const std::vector<int>& query_slots);
  // Take over `count` neighbouring slots of an earlier reading by the same head.
  void copy_keys(const Reading& from, int from_slot, int to_slot, int count);
  void copy_queries(const Reading& from, int from_slot, int to_slot, int count);

  // The mean, over heads and the queries in [first_query, end_query), of the softmax over the visible keys.
  std::vector<float> mass(int first_query, int end_query, const Flags& visible);
  // The same with the rows of some key slots as queries. With `per_head`, the result is [heads][keys].
  std::vector<float> mass_of_rows(const std::vector<int>& rows, const Flags& visible, bool per_head);
  // The mean over queries of the largest causal softmax of any head. The first query sees keys up to `last_key`.
  std::vector<float> peak_mass(int first_query, int end_query, int last_key);

  std::vector<float> probe_values(int probe) const;       // [outputs][keys]
  std::vector<float> features(int begin, int end) const;  // of the last tap: [rows][width]

  // Moves it to the host. From then on it can only be copied from.
  void spill(bool pinned);

 private:
  friend class ReadingPass;

  struct TapMemory {
    Buffer queries, keys;  // [heads][slots][head size]
    Buffer features;       // [slots][width], or null
  };

  const uint8_t* upload_flags(const Flags& visible);
  float* zeroed_mass(size_t count);
  // Runs `task` for each head of a tap, whose queries lie `query_stride` apart and whose masses `mass_stride`.
  void add_mass(size_t tap, MassTask task, size_t query_stride, size_t mass_stride);
  // Calls copy(row, slot, count) for each run of neighbouring slots.
  static void for_each_run(const int* slots, int count, const std::function<void(int, int, int)>& copy);
  void copy_planes(const Buffer& to, int to_slots, const Buffer& from, int from_slots, int planes, size_t size,
                   int from_slot, int to_slot, int count);
  std::vector<float> download(const float* data, size_t count) const;

  std::shared_ptr<Head> head_;
  int key_slots_, query_slots_;
  std::vector<TapMemory> taps_;
  std::vector<Buffer> probe_values_;
  bool spilled_ = false;
};

// Reading::read, half a block at a time, so that others can use the device in between. A head has one open at most.
class ReadingPass {
 public:
  ReadingPass(Reading& reading, std::vector<Feed> feeds, std::vector<int> key_slots,
              const std::vector<int>& query_slots);

  // Returns whether there is more to do.
  bool advance();

 private:
  void read_tap(Rows residual);

  Reading& reading_;
  std::vector<int> key_slots_;
  std::optional<Pass> pass_;  // empty once finished
  int* slots_;                // on the device: each row's query slot, then each row's key slot
  int half_blocks_ = 0;       // that have run
  size_t tap_ = 0;
};

}  // namespace pflash
