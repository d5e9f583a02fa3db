// Everything that differs between quantised formats. Forerun's own two are here, and GGUF's are in block_traits.h.
//
//   Weights           a panel's part of kGroups groups of kQuantGroup inputs. Its kTileWidth outputs are called columns
//   Dot               the BlockDot that multiplies them, and that has the type of their Activations
//   quantise          floats to a byte for each quant, a scale and a zero point, as in QuantisedRow
//   pack, unpack      those into a column of Weights; and one group of a column back to floats
//   pack_activations  floats to Activations
//   bytes_of          four inputs' weights for one vector of outputs, as Dot wants them. It is work if kUnpacks
//   scale_of          the block's scales, for one vector of outputs
//   factor_of         likewise the factors of one part of a group, if a block has several groups
//   offset_of         and the part's minimums or zero points, if there are any
#pragma once

#include "block_dot.h"

namespace forerun::FORERUN_ISA {

template <Format format> struct QuantTraits;

// Symmetric, like GGUF's Q8_0.
template <> struct QuantTraits<Format::int8> {
  using Dot = BlockDot<false, 1, 1, Offset::none, kWeightBias != 0>;
  static constexpr int kGroups = 1;
  static constexpr bool kUnpacks = false;

  struct Weights {
    uint32_t words[kQuantGroup / 4][kTileWidth];  // four signed bytes, with kWeightBias flipped
    uint16_t scales[kTileWidth];                  // bfloat16, interleaved
  };

  // Of the first 8 bfloat16 scales that clip no weight, takes the one with the least squared error.
  static FORERUN_INLINE void quantise(const Group& group, uint8_t* quants, float& scale, uint8_t& zero_point) {
    const float exact = group.absmax_scale();
    uint32_t bits = exact == exact ? (read<uint32_t>(&exact) + 0xffffu) & 0xffff0000u : 0x7fc00000u;
    scale = read<float>(&bits);
    zero_point = 128;
    const float unit = inverse(scale);  // keeps the squares within range
    float best_error = kInfinity;
    for (int tried = 0; tried < 8; ++tried, bits += 0x10000u) {
      const float step = read<float>(&bits), inverse_step = inverse(step);
      Vec squares{};
      for (Vec part : group.parts) {
        const Vec residual = (part - round_nearest(part * inverse_step) * step) * unit;
        squares = madd(residual, residual, squares);
      }
      if (const float error = reduce_sum(squares); error < best_error) {
        best_error = error;
        scale = step;
      }
    }
    group.quantise(scale, zero_point, 1, 255, quants);
  }

  static FORERUN_INLINE void pack(const uint8_t* quants, float scale, uint8_t, int column, Weights& out) {
    out.scales[interleaved(column)] = uint16_t(read<uint32_t>(&scale) >> 16);
    for (int k = 0; k < kQuantGroup / 4; ++k)
      out.words[k][column] = read<uint32_t>(quants + 4 * k) ^ 0x80808080u ^ kWeightBias;
  }

  static FORERUN_INLINE void unpack(const Weights& weights, int, int column, float* out) {
    const float scale = widen_one<Format::bfloat16>(weights.scales + interleaved(column));
    for (int k = 0; k < kQuantGroup; ++k)
      out[k] = int8_t((weights.words[k / 4][column] ^ kWeightBias) >> k % 4 * 8) * scale;
  }

  static FORERUN_INLINE void pack_activations(const Group& group, Dot::Activations& out) {
    const auto sums = group.quantise(out.scale = group.absmax_scale(), 0, -127, 127, out.words);
    out.parts[0].correction = int8_correction(sums.of[0]);
    spread_for_int8(out.words);
  }

  static FORERUN_INLINE VecI32 bytes_of(const Weights& weights, int, int step, int v) {
    return read<VecI32>(weights.words[step] + v * kLanes);
  }

  static FORERUN_INLINE Vec scale_of(const Weights& weights, int v) {
    Vec scales[2];
    widen_two<Format::bfloat16>(weights.scales, scales[0], scales[1]);
    return scales[v];
  }
};

// With an integer zero point, like AWQ. A weight is (quant - zero_point) * scale.
template <> struct QuantTraits<Format::int4> {
  using Dot = BlockDot<true, 1, 1, Offset::zero_point, false>;
  static constexpr int kGroups = 1;
  static constexpr bool kUnpacks = true;

  struct Weights {
    uint32_t words[kQuantGroup / 8][kTileWidth];  // four inputs in the low nibbles, and the next four in the high
    uint16_t scales[kTileWidth];                  // float16
    uint8_t zero_points[kTileWidth];
  };

  // Tries a few step sizes around the one that spans the group, and keeps the best after a least-squares fit.
  static FORERUN_INLINE void quantise(const Group& group, uint8_t* quants, float& scale, uint8_t& zero_point) {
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
        products = madd(level, part, products);
        squares = madd(level, level, squares);
      }
      const float product = reduce_sum(products), fitted = product / max(reduce_sum(squares), 1.f);
      if (product * fitted > best_fit) {
        best_fit = product * fitted;
        best_step = step;
        best_zero = zero;
        scale = fitted;
      }
    }
    scale = fp16_to_fp32(fp32_to_fp16(splat(scale)))[0];
    zero_point = uint8_t(best_zero);
    group.quantise(best_step, best_zero, 0, 15, quants);
  }

  static FORERUN_INLINE void pack(const uint8_t* quants, float scale, uint8_t zero_point, int column, Weights& out) {
    auto word = [&](int index) { return read<uint32_t>(quants + 4 * index) & kLowNibbles; };
    out.scales[column] = fp32_to_fp16(splat(scale))[0];
    out.zero_points[column] = zero_point;
    for (int k = 0; k < kQuantGroup / 8; ++k) out.words[k][column] = word(2 * k) | word(2 * k + 1) << 4;
  }

  static FORERUN_INLINE void unpack(const Weights& weights, int, int column, float* out) {
    const float scale = widen_one<Format::float16>(weights.scales + column);
    for (int k = 0; k < kQuantGroup; ++k) {
      const int quant = weights.words[k / 8][column] >> (k % 4 * 8 + k % 8 / 4 * 4) & 15;
      out[k] = (quant - weights.zero_points[column]) * scale;
    }
  }

  static FORERUN_INLINE void pack_activations(const Group& group, Dot::Activations& out) {
    constexpr float kLimit = activation_limit(Format::int4);
    const auto sums = group.quantise(out.scale = group.absmax_scale(kLimit), 0, -kLimit, kLimit, out.words);
    out.parts[0] = {0, -reduce_sum(sums.of[0])};
  }

  static FORERUN_INLINE VecI32 bytes_of(const Weights& weights, int, int step, int v) {
    return VecI32(read<VecU32>(weights.words[step / 2] + v * kLanes) >> step % 2 * 4 & kLowNibbles);
  }

  static FORERUN_INLINE Vec scale_of(const Weights& weights, int v) {
    return widen<Format::float16>(weights.scales + v * kLanes);
  }

  static FORERUN_INLINE Vec offset_of(const Weights& weights, int, int, int v) {
    return to_floats(widen_bytes(weights.zero_points + v * kLanes));
  }
};

}  // namespace forerun::FORERUN_ISA
