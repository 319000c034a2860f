// The attention-mass head: queries and keys taken from the drafter's residual, compared without RoPE or a causal mask.
#pragma once

#include <memory>
#include <vector>

#include "model/pass.h"

namespace pflash {

struct TapShape {
  int block;                   // reads this block's input
  std::vector<int> key_heads;  // per query head: which of the tap's key heads it meets
};

// Weight names for tap N: N.norm, N.projection (query heads, then key heads); optional N.bias, N.query_norm,
// N.key_norm.
class Head {
 public:
  Head(std::shared_ptr<Decoder> drafter, const std::vector<TapShape>& taps, const TensorMap& tensors);

 private:
  friend class Reading;

  struct Tap {
    TapShape shape;
    int query_count, key_count;
    const Matrix* projection;
    const float *norm, *bias, *query_norm, *key_norm;
  };

  std::shared_ptr<Decoder> drafter_;
  Weights weights_;
  std::vector<Tap> taps_;
  Scratch projected_, slots_, visible_, mass_;
};

// The keys and queries of one prompt. Memory is linear in its length. The caller decides how the prompt is cut into
// sequences, and names the slot that each row fills.
class Reading {
 public:
  Reading(std::shared_ptr<Head> head, int key_slots, int query_slots);

  // Both slot lists have one entry per row of the batch; -1 drops the row.
  void read(std::vector<Feed> feeds, const std::vector<int>& key_slots, const std::vector<int>& query_slots);
  // Takes over `count` neighbouring slots of an earlier reading by the same head.
  void copy_keys(const Reading& from, int from_slot, int to_slot, int count) {
    copy_slots(true, from, from_slot, to_slot, count);
  }
  void copy_queries(const Reading& from, int from_slot, int to_slot, int count) {
    copy_slots(false, from, from_slot, to_slot, count);
  }
  // The mean, over heads and the queries in [first_query, end_query), of the softmax over the visible keys.
  std::vector<float> mass(int first_query, int end_query, const std::vector<uint8_t>& visible);

 private:
  struct Vectors {
    Buffer queries, keys;  // [heads][slots][head size]
  };

  void copy_slots(bool keys, const Reading& from, int from_slot, int to_slot, int count);

  std::shared_ptr<Head> head_;
  int key_slots_, query_slots_;
  std::vector<Vectors> vectors_;  // per tap
};

}  // namespace pflash
