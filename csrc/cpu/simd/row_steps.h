// Steps on one row, whose width is a whole number of vectors.
#pragma once

inline void layer_norm_row(const LayerNorm& norm, const float* in, int count, float* out) {
  Floats sums = splat(0.0f), squares = splat(0.0f);
  for (int i = 0; i < count; i += kLanes) sums += load(in + i);
  const float mean = norm.is_centred * total(sums) / count;
  for (int i = 0; i < count; i += kLanes) squares = multiply_add(load(in + i) - mean, load(in + i) - mean, squares);
  const float scale = 1 / std::sqrt(total(squares) / count + norm.epsilon);
  for (int i = 0; i < count; i += kLanes) {
    store(out + i, multiply_add((load(in + i) - mean) * scale, load(norm.weight + i), load(norm.bias + i)));
  }
}

// x times the normal distribution below x, whose tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
PFLASH_INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / multiply_add(larger(x, -x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  Floats series = splat(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, splat(term));
  }
  const Floats tail = 0.5f * t * series * exponential(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

inline void activate_row(Activation activation, const float* bias, int count, float* values) {
  for (int i = 0; i < count; i += kLanes) {
    Floats x = load(values + i) + (bias ? load(bias + i) : splat(0.0f));
    if (activation == Activation::Gelu) x = gelu(x);
    if (activation == Activation::TanhGelu) x /= 1.0f + exponential(-1.59576912f * (x + 0.044715f * x * x * x));
    store(values + i, x);
  }
}
