// Rounds weights and activations to a few bits, a group of kQuantGroup inputs at a time.
// A weight reads back as (code - zero) * scale.
#pragma once

#include "int_dot.h"
#include "vec_math.h"

namespace forerun::FORERUN_ISA {

FORERUN_INLINE Vec nearest(Vec x) { return (x + kRounder) - kRounder; }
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

  // The largest of 0 and of `measure`. It is NaN unless all are finite: quantising must not hide a fault.
  template <class Measure> FORERUN_INLINE float largest(Measure measure) const {
    Vec most{}, poison{};
    for (Vec part : parts) {
      most = greater(most, measure(part));
      poison += part * 0.f;
    }
    return lane_max(most) + lane_sum(poison);
  }

  FORERUN_INLINE float byte_scale() const { return largest([](Vec x) { return magnitude(x); }) / 127; }

  // Writes the nearest multiples of `scale`, plus `zero`, within [least, most]. Returns their sum.
  FORERUN_INLINE float round_to(float scale, float zero, float least, float most, void* out) const {
    Vec sums{};
    for (int i = 0; i < kQuantGroup / kLanes; ++i) {
      const Vec codes = lesser(greater(nearest(parts[i] * inverse(scale)) + zero, splat(least)), splat(most));
      write(static_cast<std::byte*>(out) + i * kLanes, low_bytes(Ints(codes + kRounder)));
      sums += codes;
    }
    return lane_sum(sums);
  }
};

// The scale is a bfloat16. Of the first few with which 127 steps reach every weight, it is the one that errs least.
FORERUN_INLINE void quantise_to_bytes(const Group& group, uint8_t* codes, float& scale, uint8_t& zero) {
  const float exact = group.byte_scale();
  uint32_t bits = exact == exact ? (read<uint32_t>(&exact) + 0xffffu) & 0xffff0000u : 0x7fc00000u;
  scale = read<float>(&bits), zero = 128;
  const float unit = inverse(scale);  // keeps the squares within range
  float least_error = kInfinity;
  for (int tried = 0; tried < 8; ++tried, bits += 0x10000u) {
    const float step = read<float>(&bits), per_step = inverse(step);
    Vec squares{};
    for (Vec part : group.parts) {
      const Vec miss = (part - nearest(part * per_step) * step) * unit;
      squares = madd(miss, miss, squares);
    }
    if (const float error = lane_sum(squares); error < least_error) least_error = error, scale = step;
  }
  group.round_to(scale, zero, 1, 255, codes);
}

// Tries a few step sizes around the one that spans the group, fits each one's scale by least squares, and keeps the best.
// The scale is a float16.
FORERUN_INLINE void quantise_to_nibbles(const Group& group, uint8_t* codes, float& scale, uint8_t& zero) {
  const float high = group.largest([](Vec x) { return x; }), low = -group.largest([](Vec x) { return -x; });
  float best_step = (high - low) / 15, best_zero = 0, best_fit = 0;
  scale = best_step;
  constexpr float kStepsInRange[] = {14.6f, 15, 15.3f, 15.6f, 15.9f, 16.3f, 16.8f};
  for (float steps : kStepsInRange) {
    const float step = (high - low) / steps, per_step = inverse(step);
    const float middle = lesser(greater(nearest(splat(7.5f - (high + low) / 2 * per_step))[0], 0.f), 15.f);
    Vec products{}, squares{};
    for (Vec part : group.parts) {
      const Vec level = lesser(greater(nearest(part * per_step), splat(-middle)), splat(15 - middle));
      products = madd(level, part, products), squares = madd(level, level, squares);
    }
    const float product = lane_sum(products), fitted = product / greater(lane_sum(squares), 1.f);
    if (product * fitted > best_fit) best_fit = product * fitted, best_step = step, best_zero = middle, scale = fitted;
  }
  scale = from_halves(to_halves(splat(scale)))[0], zero = uint8_t(best_zero);
  group.round_to(best_step, best_zero, 0, 15, codes);
}

inline void quantise_output(Format format, const void* source, Format source_format, int inputs, const Codes& out) {
  for (int number = 0; number < blocks_of(inputs, kQuantGroup); ++number) {
    const Group group(source, source_format, number * kQuantGroup, inputs);
    if (format == Format::int8) quantise_to_bytes(group, out.codes + number * kQuantGroup, out.scales[number], out.zeros[number]);
    else quantise_to_nibbles(group, out.codes + number * kQuantGroup, out.scales[number], out.zeros[number]);
  }
}

}  // namespace forerun::FORERUN_ISA
