#pragma once

#include <cstdint>
#include <vector>

namespace pflash {

struct Candidate {
  int64_t tokens;
  double score;
  bool mandatory;
};

enum class WalkEnd { MandatoryExceedsBudget, BudgetReached, CandidatesExhausted };

struct Walk {
  std::vector<int> kept;  // candidate indices, ascending
  WalkEnd end;
};

// Charges the mandatory candidates, then takes the others by descending score, earlier first on ties.
// The first one that does not fit ends the walk, unless `skip_misfits`. Every run of dropped candidates costs
// `gap_tokens`, for the marker that stands in its place.
Walk walk_budget(const std::vector<Candidate>& candidates, int64_t budget, bool skip_misfits, int64_t gap_tokens);

}  // namespace pflash
