// Drawing a token, by the definitions. It is the twin of gpu/sampling.cu.
#include "cpu/sampling.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "cpu/cpu_backend.h"

namespace pflash::cpu {
namespace {

struct Candidate {
  float logit, weight;
  int token;
};

float kth_largest(const float* logits, int vocabulary, int k) {
  std::vector<float> largest(k);
  std::partial_sort_copy(logits, logits + vocabulary, largest.begin(), largest.end(), std::greater{});
  return largest.back();
}

// The fastest of those above `bar`.
Candidate race(const std::vector<Candidate>& candidates, const DrawRule& rule, float bar) {
  const uint64_t key = rule.noise_key();
  Candidate winner{};
  float fastest = -1;
  for (const Candidate& candidate : candidates) {
    if (candidate.logit <= bar || candidate.weight < rule.min_p) continue;
    const float noise = DrawRule::noise(key, candidate.token);
    if (candidate.weight < fastest * noise) continue;
    if (const float speed = DrawRule::speed(candidate.weight, noise); speed > fastest)
      fastest = speed, winner = candidate;
  }
  return winner;
}

double weight_above(const std::vector<Candidate>& candidates, float bar) {
  double sum = 0;
  for (const Candidate& candidate : candidates) sum += candidate.logit > bar ? candidate.weight : 0;
  return sum;
}

}  // namespace

int draw_token(const Draw& draw, int vocabulary) {
  const DrawRule& rule = draw.rule;
  float* logits = draw.logits;
  std::for_each_n(draw.changes, draw.change_count,
                  [&](const LogitChange& change) { logits[change.token] = change.applied_to(logits[change.token]); });
  int first = 0;
  float best = -INFINITY;
  for (int token = 0; token < vocabulary; ++token) {
    if (!draw.allows(token)) logits[token] = -INFINITY;
    if (std::isnan(logits[token])) return kNoToken;
    if (logits[token] > best) best = logits[first = token];
  }
  if (!std::isfinite(best)) return kNoToken;
  if (rule.is_greedy()) return first;

  const float least =
      rule.top_k > 0 && rule.top_k < vocabulary ? kth_largest(logits, vocabulary, rule.top_k) : -INFINITY;
  std::vector<Candidate> candidates;
  for (int token = 0; token < vocabulary; ++token) {
    const float logit = logits[token];
    if (logit >= least && logit > -INFINITY) candidates.push_back({logit, rule.weight(logit, best), token});
  }
  // A winner outside the nucleus rules out itself and all below it, so nothing has to be sorted.
  const double nucleus = rule.top_p * weight_above(candidates, -INFINITY);
  Candidate winner = race(candidates, rule, -INFINITY);
  while (rule.top_p < 1 && winner.logit < best && weight_above(candidates, winner.logit) >= nucleus)
    winner = race(candidates, rule, winner.logit);
  return winner.token;
}

void CpuBackend::draw_tokens(const DrawTask& task) {
  pool_.run(task.count, [&](int index) { task.tokens[index] = draw_token(task.draws[index], task.vocabulary); });
}

}  // namespace pflash::cpu
