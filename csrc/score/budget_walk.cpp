#include "score/budget_walk.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace pflash {

Walk walk_budget(const std::vector<Candidate>& candidates, int64_t budget, bool skip_misfits, int64_t gap_tokens) {
  Walk walk{{}, WalkEnd::CandidatesExhausted};
  std::vector<int> optional;
  std::vector<bool> dropped(candidates.size() + 2);  // candidate i is at i + 1, so that each has two neighbours
  for (int index = 0; index < static_cast<int>(candidates.size()); ++index) {
    const Candidate& candidate = candidates[index];
    require(std::isfinite(candidate.score), "a candidate's score is not finite");
    (candidate.mandatory ? walk.kept : optional).push_back(index);
    dropped[index + 1] = !candidate.mandatory;
    budget -= candidate.mandatory ? candidate.tokens : dropped[index] ? 0 : gap_tokens;
  }
  if (budget < 0) return {{}, WalkEnd::MandatoryExceedsBudget};

  const auto score = [&](int index) { return std::max(0.0, candidates[index].score); };
  std::stable_sort(optional.begin(), optional.end(), [&](int left, int right) { return score(left) > score(right); });
  for (const int index : optional) {
    const int64_t cost = candidates[index].tokens + (dropped[index] + dropped[index + 2] - 1) * gap_tokens;
    if (cost > budget) {
      walk.end = WalkEnd::BudgetReached;
      if (skip_misfits) continue;
      break;
    }
    budget -= cost;
    dropped[index + 1] = false;
    walk.kept.push_back(index);
  }
  std::sort(walk.kept.begin(), walk.kept.end());
  return walk;
}

}  // namespace pflash
