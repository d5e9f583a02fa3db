// Quantises weights and activations, a group of kQuantGroup inputs at a time.
// A weight reads back as (quant - zero_point) * scale.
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
    const size_t size = format == Format::float32 ? 4 : 2;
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

  FORERUN_INLINE float absmax_scale() const { return max_of([](Vec x) { return abs(x); }) / 127; }

  // Writes the nearest multiples of `scale`, plus `zero_point`, within [qmin, qmax]. Returns their sum.
  FORERUN_INLINE float quantise(float scale, float zero_point, float qmin, float qmax, void* out) const {
    Vec sums{};
    for (int i = 0; i < kQuantGroup / kLanes; ++i) {
      const Vec quants = min(max(round_nearest(parts[i] * inverse(scale)) + zero_point, splat(qmin)), splat(qmax));
      write(static_cast<std::byte*>(out) + i * kLanes, low_bytes(VecI32(quants + kRoundingMagic)));
      sums += quants;
    }
    return reduce_sum(sums);
  }
};

// The scale is a bfloat16. Of the first 8 that clip no weight, it is the one with the least squared error.
FORERUN_INLINE void quantise_int8(const Group& group, uint8_t* quants, float& scale, uint8_t& zero_point) {
  const float exact = group.absmax_scale();
  uint32_t bits = exact == exact ? (read<uint32_t>(&exact) + 0xffffu) & 0xffff0000u : 0x7fc00000u;
  scale = read<float>(&bits), zero_point = 128;
  const float unit = inverse(scale);  // keeps the squares within range
  float best_error = kInfinity;
  for (int tried = 0; tried < 8; ++tried, bits += 0x10000u) {
    const float step = read<float>(&bits), inverse_step = inverse(step);
    Vec squares{};
    for (Vec part : group.parts) {
      const Vec residual = (part - round_nearest(part * inverse_step) * step) * unit;
      squares = madd(residual, residual, squares);
    }
    if (const float error = reduce_sum(squares); error < best_error) best_error = error, scale = step;
  }
  group.quantise(scale, zero_point, 1, 255, quants);
}

// Tries a few step sizes around the one that spans the group, fits each one's scale by least squares, and keeps the best.
// The scale is a float16.
FORERUN_INLINE void quantise_int4(const Group& group, uint8_t* quants, float& scale, uint8_t& zero_point) {
  const float high = group.max_of([](Vec x) { return x; }), low = -group.max_of([](Vec x) { return -x; });
  float best_step = (high - low) / 15, best_zero = 0, best_fit = 0;
  scale = best_step;
  constexpr float kStepsInRange[] = {14.6f, 15, 15.3f, 15.6f, 15.9f, 16.3f, 16.8f};
  for (float steps : kStepsInRange) {
    const float step = (high - low) / steps, inverse_step = inverse(step);
    const float zero = min(max(round_nearest(splat(7.5f - (high + low) / 2 * inverse_step))[0], 0.f), 15.f);
    Vec products{}, squares{};
    for (Vec part : group.parts) {
      const Vec level = min(max(round_nearest(part * inverse_step), splat(-zero)), splat(15 - zero));
      products = madd(level, part, products), squares = madd(level, level, squares);
    }
    const float product = reduce_sum(products), fitted = product / max(reduce_sum(squares), 1.f);
    if (product * fitted > best_fit) best_fit = product * fitted, best_step = step, best_zero = zero, scale = fitted;
  }
  scale = fp16_to_fp32(fp32_to_fp16(splat(scale)))[0], zero_point = uint8_t(best_zero);
  group.quantise(best_step, best_zero, 0, 15, quants);
}

inline void quantise_row(Format format, const void* source, Format source_format, int inputs, const QuantisedRow& out) {
  for (int index = 0; index < ceil_div(inputs, kQuantGroup); ++index) {
    const Group group(source, source_format, index * kQuantGroup, inputs);
    if (format == Format::int8) quantise_int8(group, out.quants + index * kQuantGroup, out.scales[index], out.zero_points[index]);
    else quantise_int4(group, out.quants + index * kQuantGroup, out.scales[index], out.zero_points[index]);
  }
}

}  // namespace forerun::FORERUN_ISA
