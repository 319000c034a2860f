// Drawing a token, by the definitions. It is the twin of gpu/sampling.cu.
#include "cpu/sampling.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "cpu/cpu_backend.h"

namespace pflash::cpu {
namespace {

struct Candidate {
  float logit, weight;
  int token;
};

// Minus infinity if k sets no limit.
float kth_largest(const std::vector<float>& values, int k) {
  if (k <= 0 || static_cast<size_t>(k) > values.size()) return -INFINITY;
  std::vector<float> largest(k);
  std::partial_sort_copy(values.begin(), values.end(), largest.begin(), largest.end(), std::greater{});
  return largest.back();
}

// NaN if any is. In lanes, because a compiler may not reorder one running maximum.
float peak_of(const float* logits, int count) {
  using Lanes = float __attribute__((vector_size(16)));
  Lanes peaks = Lanes{} - INFINITY, next;
  auto nans = peaks != peaks;
  int at = 0;
  for (; at + 4 <= count; at += 4) {
    std::memcpy(&next, logits + at, sizeof(next));
    peaks = next > peaks ? next : peaks, nans |= next != next;
  }
  for (; at < count; ++at) peaks[0] = std::max(peaks[0], logits[at]), nans[0] |= std::isnan(logits[at]);
  return nans[0] | nans[1] | nans[2] | nans[3] ? NAN : std::max({peaks[0], peaks[1], peaks[2], peaks[3]});
}

// The tokens that top-k leaves, in order. At least k logits reach the kth peak, so lower segments hold none of them.
std::vector<Candidate> candidates_of(const Draw& draw, int vocabulary, const std::vector<float>& peaks, float best) {
  const float bound = kth_largest(peaks, draw.rule.top_k);
  std::vector<int> tokens;
  std::vector<float> logits;
  for (int first = 0; first < vocabulary; first += kSegment) {
    if (peaks[first / kSegment] < bound) continue;
    for (int token = first; token < std::min(vocabulary, first + kSegment); ++token) {
      const float logit = draw.logits[token];
      if (logit >= bound && logit > -INFINITY) tokens.push_back(token), logits.push_back(logit);
    }
  }
  const float least = kth_largest(logits, draw.rule.top_k);
  std::vector<Candidate> candidates;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (logits[i] >= least) candidates.push_back({logits[i], draw.rule.weight(logits[i], best), tokens[i]});
  }
  return candidates;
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
  for (int token = 0; draw.allowed && token < vocabulary; ++token) {
    if (!draw.allows(token)) logits[token] = -INFINITY;
  }
  std::vector<float> peaks;
  float best = -INFINITY;
  for (int first = 0; first < vocabulary; first += kSegment) {
    peaks.push_back(peak_of(logits + first, std::min(kSegment, vocabulary - first)));
    if (std::isnan(peaks.back())) return kNoToken;
    best = std::max(best, peaks.back());
  }
  if (!std::isfinite(best)) return kNoToken;
  if (rule.is_greedy()) {
    const auto segment = std::find(peaks.begin(), peaks.end(), best) - peaks.begin();
    return static_cast<int>(std::find(logits + segment * kSegment, logits + vocabulary, best) - logits);
  }

  const std::vector<Candidate> candidates = candidates_of(draw, vocabulary, peaks, best);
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

void CpuBackend::feed_tokens(const int* drawn, RowInfo* rows, int count) {
  for (int row = 0; row < count; ++row) rows[row].token = std::max(drawn[row], 0);
}

}  // namespace pflash::cpu
