// Elementary functions with the same bits on every system. A C library's are rounded as its authors saw fit.
// These use only arithmetic that IEEE 754 defines, and are right to about the last place of a double.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace forerun::elementary {

// 1 - x/((n+1)(n+2)) (1 - x/((n+3)(n+4)) (...)). With x the square of an angle, that is its cosine for n = 0, and its
// sine over the angle for n = 1.
template <int n> double taylor(double x) {
  if constexpr (n > 16) return 1;
  else return 1 - x * (1. / ((n + 1) * (n + 2))) * taylor<n + 2>(x);
}

struct CosSin {
  double cos, sin;
};

// For angles up to 2^30.
inline CosSin cos_sin(double angle) {
  const double shifted = angle * 0x1.45f306dc9c883p-1 + 0x1.8p52;  // its lowest bits count the quarter turns
  const double turns = shifted - 0x1.8p52;
  // A quarter turn in three parts. The first two have 23 bits, so that their products are exact.
  const double rest = angle - turns * 0x1.921fb4p+0 - turns * 0x1.4442dp-24 - turns * 0x1.8469898cc517p-48;
  const double cos = taylor<0>(rest * rest), sin = rest * taylor<1>(rest * rest);
  uint64_t quarter;
  std::memcpy(&quarter, &shifted, sizeof quarter);
  const CosSin half = quarter & 1 ? CosSin{-sin, cos} : CosSin{cos, sin};
  return quarter & 2 ? CosSin{-half.cos, -half.sin} : half;
}

inline double log(double x) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (!(x > 0)) return x == 0 ? -kInfinity : std::numeric_limits<double>::quiet_NaN();
  if (x == kInfinity) return x;
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.7071) mantissa *= 2, --exponent;
  const double s = (mantissa - 1) / (mantissa + 1);  // the logarithm is twice its inverse hyperbolic tangent
  double series = 0;
  for (int power = 23; power > 0; power -= 2) series = 1. / power + s * s * series;
  return exponent * 0x1.62e42fefa39efp-1 + 2 * s * series;
}

}  // namespace forerun::elementary
