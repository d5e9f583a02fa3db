// Multiplies one group of quantised weights by a tile of rows. Formats that scale their sums alike share this code.
//
// The dot product is an exact integer, so any instruction may make it. Only the scaling rounds, and it is the same for
// every height of tile.
#pragma once

#include "dot_steps.h"

namespace forerun::FORERUN_ISA {

enum class Offset {
  none,
  min,         // a weight is level * scale + offset
  zero_point,  // a weight is (level - offset) * scale
};

// Of one vector of outputs.
struct Scales {
  Vec scale, offset;
};

// A group has kParts parts, each with scales of its own. Sums start from a correction if the weights have a bias.
template <bool kIsNarrow, int kParts, Offset kOffset, bool kHasBias> struct GroupDot {
  static constexpr int kSteps = kQuantGroup / 4 / kParts;  // in a part

  // A row's part of one group, in int8.
  struct Activations {
    int32_t words[kQuantGroup / 4][kIsNarrow ? 1 : kInt8Steps];
    float scale;
    struct {
      int32_t correction;  // cancels the weights' bias
      float sum;           // of the rounded activations, for the offset: scaled for a min, negated for a zero point
    } parts[kParts];
  };

  // A group of a panel with a byte for each weight, so that only the first tile of rows has to unpack it.
  struct Expanded {
    VecI32 bytes[kQuantGroup / 4][2];
    Vec scales[kParts][2], offsets[kParts][2];  // GCC would copy whole Scales in halves, which stalls the loads

    FORERUN_INLINE void keep(int part, int v, const Scales& kept) {
      scales[part][v] = kept.scale;
      if constexpr (kOffset != Offset::none) offsets[part][v] = kept.offset;
    }
    FORERUN_INLINE Scales scales_of(int part, int v) const {
      return {scales[part][v], kOffset == Offset::none ? Vec{} : offsets[part][v]};
    }
  };

  // totals[kRows][2] += x[kRows] . the group. bytes_of(step, v) gives four inputs' weights for the outputs of vector v.
  template <int kRows, bool kIsPaired = false, class Bytes, class ScalesOf>
  static FORERUN_INLINE void accumulate(Bytes bytes_of, ScalesOf scales_of, const Activations* x, Vec (*totals)[2]) {
    FORERUN_UNROLLED_FOR (int part = 0; part < kParts; ++part) {
      VecI32 sums[kRows][2];
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
        sums[r][0] = sums[r][1] = VecI32{} + (kHasBias ? x[r].parts[part].correction : 0);
      dot_steps<kIsNarrow, kRows, kSteps, kIsPaired>(
          sums, [&](int step, int v) FORERUN_INLINE_LAMBDA { return bytes_of(part * kSteps + step, v); },
          [&](int r, int step) FORERUN_INLINE_LAMBDA { return x[r].words[part * kSteps + step]; });
      FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
        const auto [scale, offset] = scales_of(part, v);
        FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
          Vec sum = to_floats(kIsNarrow ? finish_dot_narrow(sums[r][v]) : sums[r][v]);
          if constexpr (kOffset == Offset::zero_point) sum = madd(offset, splat(x[r].parts[part].sum), sum);
          totals[r][v] = madd(sum, scale * x[r].scale, totals[r][v]);
          if constexpr (kOffset == Offset::min) totals[r][v] = madd(offset, splat(x[r].parts[part].sum), totals[r][v]);
#if defined(FORERUN_AVX2)
          // Or GCC puts off the scaling until after the next part's products, and spills the sums.
          if constexpr (kParts > 1 && kRows > 3) asm volatile("" : "+m"(totals[r][v]));
#endif
        }
      }
    }
  }
};

}  // namespace forerun::FORERUN_ISA
