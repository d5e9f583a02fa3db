// exp and log on vectors, good to a few units in the last place. A lane's result depends on that
// lane alone, which libm and PyTorch do not promise between their vector and scalar paths.
#pragma once

#include "simd.h"

namespace forerun::FORERUN_ISA {

// ln 2 in two parts. The first has few bits, so that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// Adding this leaves the nearest integer in the low bits of a float.
constexpr float kRoundingMagic = 0x1.8p23f;

// Zero below -87, where the result would be subnormal, and constant above 88.
FORERUN_INLINE Vec exp(Vec x) {
  const Vec bounded = min(splat(88), max(splat(-87), x));  // in this order, NaN passes through
  const Vec rounded = madd(bounded, splat(1.44269504f), splat(kRoundingMagic)), n = rounded - kRoundingMagic;
  const Vec r = madd(n, splat(-kLn2Low), madd(n, splat(-kLn2High), bounded));
  constexpr float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Vec series = splat(1.f / 5040);
  FORERUN_UNROLLED_FOR (float coefficient : taylor) series = madd(series, r, splat(coefficient));
  return x < -87.f ? Vec{} : series * Vec((VecU32(rounded) + 127u) << 23);
}

FORERUN_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// The standard normal distribution, within 2e-7, by Abramowitz and Stegun's formula 7.1.26.
FORERUN_INLINE Vec normal_cdf(Vec x) {
  const Vec z = max(x, -x) * 0.70710678f, t = 1.f / madd(z, splat(0.3275911f), splat(1));
  constexpr float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Vec series = splat(1.061405429f);
  FORERUN_UNROLLED_FOR (float coefficient : terms) series = madd(series, t, splat(coefficient));
  const Vec tail = series * t * exp(-z * z) * 0.5f;
  return x < 0.f ? tail : 1.f - tail;
}

// log((1 + s) / (1 - s)) for |s| < 0.18.
FORERUN_INLINE Vec log_ratio(Vec s) {
  constexpr float taylor[] = {2.f / 7, 2.f / 5, 2.f / 3, 2};
  Vec series = splat(2.f / 9);
  FORERUN_UNROLLED_FOR (float coefficient : taylor) series = madd(series, s * s, splat(coefficient));
  return series * s;
}

// For positive normal numbers.
FORERUN_INLINE Vec log(Vec x) {
  const VecI32 exponent = (VecI32(x) - 0x3f3504f3) >> 23;  // leaves a mantissa in [sqrt 1/2, sqrt 2)
  const Vec mantissa = Vec(VecU32(x) - (VecU32(exponent) << 23)), n = to_floats(exponent);
  return madd(n, splat(kLn2High), madd(n, splat(kLn2Low), log_ratio((mantissa - 1.f) / (mantissa + 1.f))));
}

FORERUN_INLINE float row_max(const float* x, int n) {
  Vec best = splat(-kInfinity);
  VecI32 unordered{};
  for_vectors(n, [&](int i, int count) {
    const Vec v = load(x + i, count, -kInfinity);
    best = max(v, best);
    unordered |= v != v;
  });
  return reduce_sum(to_floats(unordered)) != 0 ? __builtin_nanf("") : reduce_max(best);
}

// out = exp((x - shift) * scale). Returns the sum, whose order depends only on each term's index.
FORERUN_INLINE float exp_and_sum(const float* x, int n, float shift, float scale, float* out) {
  Vec sums{};
  for_vectors(n, [&](int i, int count) {
    const Vec e = exp((load(x + i, count, -kInfinity) - shift) * scale);
    store(out + i, e, count);
    sums += e;
  });
  return reduce_sum(sums);
}

// x = cap * tanh(x * scale / cap).
FORERUN_INLINE void soft_cap(float* x, int n, float scale, float cap) {
  const float twice = 2 * scale / cap;
  for_vectors(n,
              [&](int i, int count) { store(x + i, cap - 2 * cap / (exp(load(x + i, count) * twice) + 1.f), count); });
}

}  // namespace forerun::FORERUN_ISA
