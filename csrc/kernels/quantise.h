// The rounding that all quantised formats share, a group of kQuantGroup inputs at a time.
#pragma once

#include "int_dot.h"
#include "vec_math.h"

namespace forerun::FORERUN_ISA {

FORERUN_INLINE Vec round_nearest(Vec x) { return (x + kRoundingMagic) - kRoundingMagic; }
FORERUN_INLINE float inverse(float scale) { return scale > 1e-30f ? 1 / scale : 0; }

// One group of a row, as floats.
struct Group {
  Vec parts[kQuantGroup / kLanes];

  FORERUN_INLINE Group(const void* row, Format format, int first, int length) {
    const size_t size = element_bytes(format);
    const std::byte* from = static_cast<const std::byte*>(row) + first * size;
    std::byte padded[kQuantGroup * 4];
    if (length - first < kQuantGroup) {
      std::memset(padded, 0, sizeof padded);
      std::memcpy(padded, from, (length - first) * size);
      from = padded;
    }
    for (Vec& part : parts) {
      part = format == Format::float32   ? widen<Format::float32>(from)
             : format == Format::float16 ? widen<Format::float16>(from)
                                         : widen<Format::bfloat16>(from);
      from += kLanes * size;
    }
  }

  // The largest of 0 and of transform(x). It is NaN unless all are finite: quantising must not hide a fault.
  template <class Transform> FORERUN_INLINE float max_of(Transform transform) const {
    Vec result{}, nan_if_not_finite{};
    for (Vec part : parts) {
      result = max(result, transform(part));
      nan_if_not_finite += part * 0.f;
    }
    return reduce_max(result) + reduce_sum(nan_if_not_finite);
  }

  FORERUN_INLINE float absmax_scale(float limit = 127) const {
    return max_of([](Vec x) { return abs(x); }) / limit;
  }

  // Of the quants in each of kParts equal parts of the group, by their byte within a word.
  template <int kParts> struct Sums {
    Vec4 of[kParts];
  };

  // Writes the nearest multiples of `scale`, plus `zero_point`, within [qmin, qmax].
  template <int kParts = 1>
  FORERUN_INLINE Sums<kParts> quantise(float scale, float zero_point, float qmin, float qmax, void* out) const {
    Vec totals[kParts] = {};
    FORERUN_UNROLLED_FOR (int i = 0; i < kQuantGroup / kLanes; ++i) {
      const Vec quants = min(max(round_nearest(parts[i] * inverse(scale)) + zero_point, splat(qmin)), splat(qmax));
      write(static_cast<std::byte*>(out) + i * kLanes, low_bytes(VecI32(quants + kRoundingMagic)));
      totals[i * kLanes * kParts / kQuantGroup] += quants;
    }
    Sums<kParts> sums;
    FORERUN_UNROLLED_FOR (int part = 0; part < kParts; ++part) sums.of[part] = reduce_to_four(totals[part], kAdd);
    return sums;
  }
};

}  // namespace forerun::FORERUN_ISA
