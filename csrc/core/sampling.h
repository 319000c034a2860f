// What a back end is told in order to draw tokens from rows of logits.
#pragma once

#include <cmath>

#include "core/tensor.h"

namespace pflash {

// A bias, then penalties. A draw changes each token at most once.
struct LogitChange {
  int token;
  float bias, ratio, penalty;

  PFLASH_SHARED float applied_to(float logit) const {
    logit += bias;
    return (logit > 0 ? logit / ratio : logit * ratio) - penalty;
  }
};

// Top-k, top-p and min-p apply in that order, after the temperature. Equal logits stay or go together.
struct DrawRule {
  float temperature;
  int top_k;  // 0 or less: no limit
  float top_p, min_p;
  uint64_t seed, position;

  PFLASH_SHARED bool is_greedy() const { return temperature < 1e-6f; }
  // The best token weighs 1.
  PFLASH_SHARED float weight(float logit, float best) const { return expf((logit - best) / temperature); }

  // Each token waits for an exponentially distributed time, divided by its weight, and the first to arrive is drawn.
  // That needs no sum in any order, and the winner among many tokens is the winner of every subset that it is in.
  PFLASH_SHARED uint64_t noise_key() const { return scramble(scramble(seed) + position); }
  // Uniform in (0, 1], and never more than the wait that it stands for.
  PFLASH_SHARED static float noise(uint64_t key, int token) {
    return (static_cast<float>(static_cast<uint32_t>(scramble(key + token) >> 32)) + 0.5f) * 0x1p-32f;
  }
  PFLASH_SHARED static float speed(float weight, float noise) { return weight / -log1pf(-noise); }

 private:
  PFLASH_SHARED static uint64_t scramble(uint64_t bits) {  // SplitMix64
    bits = (bits + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
};

struct Draw {
  DrawRule rule;
  float* logits;  // overwritten
  const LogitChange* changes;
  int change_count;
  const uint8_t* allowed;  // a bit for each token, or null

  PFLASH_SHARED bool allows(int token) const { return !allowed || allowed[token / 8] >> token % 8 & 1; }
};

constexpr int kNoToken = -1;   // the logits have a NaN, or no finite best
constexpr int kSegment = 256;  // logits, whose largest lets a GPU skip them

struct DrawTask {
  const Draw* draws;
  int count, vocabulary;
  float* peaks;  // scratch: [draw][segment]
  int* tokens;

  PFLASH_SHARED int segments() const { return ceil_div(vocabulary, kSegment); }
};

}  // namespace pflash
