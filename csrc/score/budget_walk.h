#pragma once

#include <cstdint>
#include <vector>

namespace pflash {

struct Candidate {
  int64_t tokens;
  double score;
  bool mandatory;
};

enum class WalkEnd { MandatoryExceedsBudget, BudgetReached, CandidatesExhausted, TopPReached, TopKReached };

struct Walk {
  std::vector<int> kept;  // candidate indices, ascending
  WalkEnd end;
};

struct WalkRules {
  int64_t budget;
  bool skip_misfits;       // otherwise the first candidate that does not fit ends the walk
  int64_t gap_tokens = 0;  // what each run of dropped candidates costs, for the marker that stands in its place
  double top_p = 0;        // if above 0, the walk ends once it has kept this share of the optional scores
  int64_t top_k = 0;       // if above 0, it ends once it has kept this many optional candidates
};

// Charges the mandatory candidates, then takes the others by descending score, earlier first on ties.
Walk walk_budget(const std::vector<Candidate>& candidates, const WalkRules& rules);

}  // namespace pflash
