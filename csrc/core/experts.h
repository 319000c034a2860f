// A mixture of experts in place of a block's feed-forward network.
//
// A router rates every expert for a token. The best few run on it, weighed by a softmax of their ratings. A shared
// expert, if there is one, runs on every token, weighed by the sigmoid of one more rating. Each expert is a gated
// network. A token's results are its slots, the best expert's first and the shared one's last, and add up in that
// order.
#pragma once

#include <cmath>

#include "core/tensor.h"

namespace pflash {

class Matrix;

struct ExpertShape {
  int count, chosen, hidden;
  int shared_hidden;  // 0 if there is no shared expert. Its number is `count`
  bool gelu = false;  // the gates go through tanh-GELU, not SiLU

  PFLASH_SHARED int slots() const { return chosen + (shared_hidden > 0); }
  PFLASH_SHARED int ratings() const { return count + (shared_hidden > 0); }
  PFLASH_SHARED int widest() const { return hidden > shared_hidden ? hidden : shared_hidden; }
};

// One projection of many experts, in a matrix of a single tensor. The shared expert's stride is 0.
struct ExpertRows {
  const Matrix* matrix;
  int first, stride;
};

struct ExpertBank {
  ExpertRows gate, up, down;
  int hidden;
};

struct ExpertLayer {
  ExpertShape shape;
  const Matrix* router;
  ExpertBank routed, shared;
  const float* router_norm = nullptr;  // if the router's input has a norm of its own
  const float* scales = nullptr;       // [count] or null: on each routed expert's weight

  const ExpertBank& bank_of(int expert) const { return expert < shape.count ? routed : shared; }
};

// What experts are ranked by; among equals the first wins. NaN is chosen, for it has to reach the result.
PFLASH_SHARED float ranked_as(float rating) { return rating != rating ? INFINITY : rating; }

}  // namespace pflash
