#pragma once

#include <vector>

#include "model/insert.h"

namespace pflash {

// Collects the spans of a batch on the host.
class BatchBuilder {
 public:
  void add(const std::vector<int>& tokens, int position, const std::vector<uint8_t*>& pages, void* recurrent,
           const Lags& lags = {}, const std::vector<Insert>& inserts = {});
  void mark_tentative() { spans_.back().is_tentative = true; }
  // Each row of the last span sees all of that span.
  void let_see_ahead();
  // The batch is valid until `memory` is used again.
  Batch upload(Backend& backend, Scratch& memory, Phase phase) const;

 private:
  std::vector<Span> spans_;
  std::vector<RowInfo> rows_;
  std::vector<uint8_t*> pages_;
};

}  // namespace pflash
