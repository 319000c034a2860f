#include "score/budget_walk.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace pflash {

Walk walk_budget(const std::vector<Candidate>& candidates, const WalkRules& rules) {
  const int64_t gap_tokens = rules.gap_tokens;
  int64_t budget = rules.budget;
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
  double total = 0, share = 0;
  for (const int index : optional) total += score(index);
  int64_t taken = 0;
  for (const int index : optional) {
    if ((rules.top_p > 0 && share >= rules.top_p) || (rules.top_k > 0 && taken >= rules.top_k)) {
      walk.end = rules.top_k > 0 ? WalkEnd::TopKReached : WalkEnd::TopPReached;
      break;
    }
    const int64_t cost = candidates[index].tokens + (dropped[index] + dropped[index + 2] - 1) * gap_tokens;
    if (cost > budget) {
      walk.end = WalkEnd::BudgetReached;
      if (rules.skip_misfits) continue;
      break;
    }
    budget -= cost;
    share += total > 0 ? score(index) / total : 1.0 / optional.size();
    ++taken;
    dropped[index + 1] = false;
    walk.kept.push_back(index);
  }
  std::sort(walk.kept.begin(), walk.kept.end());
  return walk;
}

}  // namespace pflash
