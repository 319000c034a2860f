#pragma once

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

PFLASH_INLINE Floats load(const float* from) {
  Floats values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}
PFLASH_INLINE void store(float* to, Floats values) { std::memcpy(to, &values, sizeof(values)); }
PFLASH_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, to about 2e-7. Anything under -87 gives exactly 0.
PFLASH_INLINE Floats exponential(Floats x) {
  const Floats bounded = x > 88.0f ? splat(88.0f) : x;
  const Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(0x1.8p23f));  // n lands in the low bits
  const Floats n = shifted - 0x1.8p23f;
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  const Floats power = Floats(((Ints(shifted) + 127) & 0xff) << 23);
  return x < -87.0f ? splat(0.0f) : series * power;
}

inline void softmax_in_place(float* values, int count, float scale) {
  const int whole = count / kLanes * kLanes;
  Floats peaks = splat(kMinusInfinity), sums = splat(0.0f);
  for (int i = 0; i < whole; i += kLanes) peaks = larger(peaks, load(values + i));
  float peak = kMinusInfinity;
  for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  for (int i = whole; i < count; ++i) peak = std::max(peak, values[i]);

  for (int i = 0; i < whole; i += kLanes) {
    const Floats weights = exponential((load(values + i) - peak) * scale);
    store(values + i, weights);
    sums += weights;
  }
  float sum = total(sums);
  for (int i = whole; i < count; ++i) sum += values[i] = std::exp((values[i] - peak) * scale);
  const float inverse = 1 / sum;
  for (int i = 0; i < count; ++i) values[i] *= inverse;
}

// Float tiles are outer products: a panel holds kPanel values per step, and each item contributes one scalar.
constexpr int kPanel = 2 * kLanes;

// sums[item] += panel[step] * items[item][step * stride], for all steps
template <int Items>
PFLASH_INLINE void add_outer_products(const Floats* panel, int steps, const float* const (&items)[Items], int stride,
                                      Floats (&sums)[Items][2]) {
  for (int step = 0; step < steps; ++step) {
    const Floats low = panel[2 * step], high = panel[2 * step + 1];
    PFLASH_UNROLL for (int item = 0; item < Items; ++item) {
      const Floats scalar = splat(items[item][step * stride]);
      sums[item][0] = multiply_add(low, scalar, sums[item][0]);
      sums[item][1] = multiply_add(high, scalar, sums[item][1]);
    }
  }
}
