// The one QuantTraits of all of GGUF's types. Each weight keeps its code and its scales, and only their order changes.
#pragma once

#include "quant_traits.h"

namespace forerun::FORERUN_ISA {

// Eight codes of kBits fill kBits bytes, one in each of as many words. So each word's four bytes serve four inputs,
// and `step` picks the eighth of a group. A code that two words share has its high bits in the first.
template <int kBits> struct CodeBits {
  static constexpr uint32_t each_byte(int bits) { return 0x01010101u * ((1u << bits) - 1); }

  template <class Word> static FORERUN_INLINE auto extract(int step, Word word) {
    const int index = step * kBits / 8, shift = step * kBits % 8, spilled = shift + kBits - 8;
    if (spilled <= 0) return word(index) >> shift & each_byte(kBits);
    return (word(index) >> (8 - kBits) & (each_byte(kBits) - each_byte(spilled))) |
           (word(index + 1) & each_byte(spilled));
  }

  static FORERUN_INLINE void insert(int step, uint32_t codes, uint32_t* words) {
    const int index = step * kBits / 8, shift = step * kBits % 8, spilled = shift + kBits - 8;
    if (spilled <= 0) {
      words[index] |= (codes & each_byte(kBits)) << shift;
    } else {
      words[index] |= (codes & (each_byte(kBits) - each_byte(spilled))) << (8 - kBits);
      words[index + 1] |= codes & each_byte(spilled);
    }
  }
};

template <Format format> struct QuantTraits {
  static constexpr BlockLayout kLayout = layout_of(format);
  static constexpr int kBits = kLayout.bits, kGroups = kLayout.block / kQuantGroup;
  // Of a group of activations, each with its own scale.
  static constexpr int kParts = (kQuantGroup + kLayout.group - 1) / kLayout.group;
  static constexpr int kSteps = kQuantGroup / kParts / 4;  // in a part
  static constexpr bool kHasTable = bool(kLayout.table), kHasFactors = kLayout.group < kLayout.block;
  static constexpr bool kFactorsShareByte = format == Format::q2_k;  // or it would take a fifth more than its file

  static constexpr int level(int code) { return kHasTable ? kLayout.table.of[code] : code - kLayout.zero_point; }
  static constexpr int largest_level(int centre) {
    int largest = 0;
    for (int code = 0; code < 1 << kBits; ++code)
      for (int sign = -1; sign <= 1; sign += 2)
        if (sign * (level(code) - centre) > largest) largest = sign * (level(code) - centre);
    return largest;
  }
  // Levels that start at 0 may be too large to be narrow. They are then centred, and the minimum makes up for it.
  static constexpr int kCentre = kLayout.has_min && !fits_dot_narrow(largest_level(0), kSteps) ? 1 << (kBits - 1) : 0;
  static constexpr bool kIsNarrow = kBits < 8 && fits_dot_narrow(largest_level(kCentre), kSteps);
  // What narrow weights, which are unsigned, exceed their levels by.
  static constexpr int kBias = kHasTable ? largest_level(0) : kLayout.zero_point + kCentre;

  // A panel's part of a block: the scales, then for each group the words of codes and the factors.
  static constexpr int kScaleBytes = kTileWidth * (kLayout.power_of_two ? 1 : kLayout.has_min ? 4 : 2);
  static constexpr int kCodeBytes = kTileWidth * 4 * kBits;
  static constexpr int kPartBytes = kTileWidth * kHasFactors * (kLayout.has_min && !kFactorsShareByte ? 2 : 1);
  static constexpr int kGroupBytes = kCodeBytes + kParts * kPartBytes;
  struct Weights {
    uint8_t scales[kScaleBytes];
    uint8_t groups[kGroups][kGroupBytes];
  };

  using Dot = BlockDot<kIsNarrow, kGroups, kParts, kLayout.has_min ? Offset::min : Offset::none,
                       kIsNarrow ? kBias != 0 : kWeightBias != 0>;
  static constexpr bool kUnpacks = kBits < 8;

  static FORERUN_INLINE void pack(const QuantBlock& block, int column, Weights& out) {
    if constexpr (kLayout.power_of_two) out.scales[column] = uint8_t(block.d);
    else write(out.scales + 2 * column, block.d);
    if constexpr (kLayout.has_min) write(out.scales + 2 * (kTileWidth + column), block.min);
#pragma GCC unroll 1
    for (int g = 0; g < kGroups; ++g) {
      uint32_t words[kBits] = {};
      FORERUN_UNROLLED_FOR (int step = 0; step < 8; ++step)
        CodeBits<kBits>::insert(step, read<uint32_t>(block.codes + g * kQuantGroup + 4 * step) ^ kStoredFlips, words);
      FORERUN_UNROLLED_FOR (int i = 0; i < kBits; ++i) write(out.groups[g] + 4 * (i * kTileWidth + column), words[i]);
      FORERUN_UNROLLED_FOR (int part = 0; part < kParts * kHasFactors; ++part) {
        uint8_t* factors = out.groups[g] + kCodeBytes + part * kPartBytes + column;
        factors[0] = block.scales[g * kParts + part];
        if constexpr (kFactorsShareByte) factors[0] |= block.mins[g * kParts + part] << 4;
        else if constexpr (kLayout.has_min) factors[kTileWidth] = block.mins[g * kParts + part];
      }
    }
  }

  static FORERUN_INLINE void unpack(const Weights& weights, int g, int column, float* out) {
    const auto word = [&](int index) { return read<uint32_t>(weights.groups[g] + 4 * (index * kTileWidth + column)); };
#pragma GCC unroll 1
    for (int part = 0; part < kParts; ++part) {
      const float scale = part_scale(weights, g, part, column / kLanes)[column % kLanes];
      const float min = part_min(weights, g, part, column / kLanes)[column % kLanes];
#pragma GCC unroll 1
      for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        const uint32_t codes = CodeBits<kBits>::extract(step, word) ^ kStoredFlips;
        for (int i = 0; i < 4; ++i) {
          const float scaled = scale * float(level(codes >> 8 * i & 0xff));
          out[4 * step + i] = kLayout.has_min ? scaled + min : scaled;
        }
      }
    }
  }

  static FORERUN_INLINE void pack_activations(const Group& group, typename Dot::Activations& out) {
    constexpr float kLimit = activation_limit(format);
    const auto sums = group.quantise<kParts>(out.scale = group.absmax_scale(kLimit), 0, -kLimit, kLimit, out.words);
    FORERUN_UNROLLED_FOR (int part = 0; part < kParts; ++part) {
      out.parts[part].correction = kIsNarrow ? narrow_correction(sums.of[part], kBias) : int8_correction(sums.of[part]);
      if constexpr (kLayout.has_min) out.parts[part].sum = out.scale * reduce_sum(sums.of[part]);
    }
    if constexpr (!kIsNarrow) spread_for_int8(out.words);
  }

  static FORERUN_INLINE VecI32 bytes_of(const Weights& weights, int g, int step, int v) {
    const VecU32 codes = CodeBits<kBits>::extract(
        step, [&](int index) { return read<VecU32>(weights.groups[g] + 4 * (index * kTileWidth + v * kLanes)); });
    if constexpr (!kHasTable) return VecI32(codes);
    else return VecI32(look_up(kTable, codes) ^ (kIsNarrow || kIsBiasUniform ? 0 : kWeightBias));
  }

  static FORERUN_INLINE Vec scale_of(const Weights& weights, int v) {
    if constexpr (kLayout.power_of_two) {  // 2 ** (e - 128), which is subnormal for the lowest two
      const VecI32 e = widen_bytes(weights.scales + v * kLanes);
      return Vec(max(VecI32(VecU32(e - 1) << 23), (e + 1) << 21));
    }
    return widen<Format::float16>(weights.scales + 2 * v * kLanes) * kLayout.unit;
  }

  static FORERUN_INLINE Vec factor_of(const Weights& weights, int g, int part, int v) {
    return load_factors<kIsNarrow, kFactorsShareByte>(kHasFactors ? factors_at(weights, g, part, v) : kOnes);
  }

  static FORERUN_INLINE Vec offset_of(const Weights& weights, int g, int part, int v) {
    const Vec min = part_min(weights, g, part, v);
    return kCentre > 0 ? madd(part_scale(weights, g, part, v), splat(kCentre), min) : min;
  }

 private:
  static constexpr uint8_t kOnes[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  static constexpr uint32_t kStoredFlips = kBits == 8 ? 0x80808080u ^ kWeightBias : 0;  // as dot_word wants them

  // The levels as the dot product wants them. A bias that is the same in every byte is already applied.
  static constexpr bool kIsBiasUniform = kWeightBias == kWeightBias % 256 * 0x01010101u;
  static constexpr ByteTable kTable = [] {
    ByteTable table{};
    for (int code = 0; code < 16 * kHasTable; ++code)
      table.bytes[code] = uint8_t(level(code) + (kIsNarrow ? kBias : kIsBiasUniform ? kWeightBias % 256 : 0));
    return table;
  }();

  static FORERUN_INLINE const uint8_t* factors_at(const Weights& weights, int g, int part, int v) {
    return weights.groups[g] + kCodeBytes + part * kPartBytes + v * kLanes;
  }

  // These two products are exact in float32.
  static FORERUN_INLINE Vec part_scale(const Weights& weights, int g, int part, int v) {
    if constexpr (!kHasFactors) return scale_of(weights, v);
    return scale_of(weights, v) * load_factors<false, kFactorsShareByte>(factors_at(weights, g, part, v));
  }

  static FORERUN_INLINE Vec part_min(const Weights& weights, int g, int part, int v) {
    if constexpr (!kLayout.has_min) return Vec{};
    const Vec min = widen<Format::float16>(weights.scales + 2 * (kTileWidth + v * kLanes));
    if constexpr (!kHasFactors) return min;
    const uint8_t* factors = factors_at(weights, g, part, v);
    return min * to_floats(kFactorsShareByte ? widen_bytes(factors) >> 4 : widen_bytes(factors + kTileWidth));
  }
};

}  // namespace forerun::FORERUN_ISA
