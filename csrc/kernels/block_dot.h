// Multiplies one block of quantised weights by a tile of rows. Formats that scale their sums alike share this code.
//
// A group's dot product is an exact integer, and so is that times the group's factor, so any instructions may make
// them. Only the scaling rounds, and it is the same for every height of tile.
#pragma once

#include "dot_steps.h"
#include "winograd.h"

namespace forerun::FORERUN_ISA {

enum class Offset {
  none,
  min,         // a weight is level * scale + offset
  zero_point,  // a weight is (level - offset) * scale
};

// How the integers are multiplied.
enum class Steps {
  single,
  paired,    // the weights have been through pair_steps
  winograd,  // those of even steps have kWinogradBias
};

// A block has kGroups groups. If it has several, it has one scale, and they have integer factors. A group has kParts
// parts, each with a scale or a factor of its own. Sums start from a correction if they have anything to cancel.
template <bool kIsNarrow, int kGroupCount, int kParts, Offset kOffset, bool kHasBias> struct BlockDot {
  static constexpr int kGroups = kGroupCount;
  static constexpr int kSteps = kQuantGroup / 4 / kParts;  // in a part

  // A row's part of one group, in int8.
  struct Activations {
    int32_t words[kQuantGroup / 4][kIsNarrow ? 1 : kInt8Steps];
    float scale;
    struct {
      int32_t correction;  // cancels the weights' bias, and in Winograd's inner product the row's term
      float sum;           // of the rounded activations, for the offset: scaled for a min, negated for a zero point
    } parts[kParts];
  };

  // A block of a panel with a byte for each weight, so that only the first tile of rows has to unpack it.
  struct Expanded {
    struct {
      VecI32 bytes[kQuantGroup / 4][2];
      Vec factors[kParts][2], offsets[kParts][2];
      VecI32 terms[2];  // for Winograd's inner product
    } groups[kGroups];
    Vec scales[2];

    // Each is for the outputs of vector v. A step has four inputs, and factors are as load_factors gives them.
    FORERUN_INLINE VecI32 bytes_of(int g, int step, int v) const { return groups[g].bytes[step][v]; }
    FORERUN_INLINE Vec factor_of(int g, int part, int v) const { return groups[g].factors[part][v]; }
    FORERUN_INLINE Vec offset_of(int g, int part, int v) const { return groups[g].offsets[part][v]; }
    FORERUN_INLINE Vec scale_of(int v) const { return scales[v]; }
    // The outputs' terms in Winograd's inner product. `made` is unused, so the compiler leaves out its making.
    FORERUN_INLINE VecI32 term_of(int g, int v, VecI32 /* made */) const { return groups[g].terms[v]; }
  };

  // `row` is counted within its tile.
  static FORERUN_INLINE void correct_for_winograd(Activations& x, int row) {
    VecI32 words{};
    std::memcpy(&words, x.words, sizeof x.words);
    x.parts[0].correction -=
        sum_of_terms<kQuantGroup / 4>(winograd_row_terms<KVFormat::int8>(words, is_winograd_row(row)));
  }

  // totals[kRows][2] += x[kGroups][kRows] . the block, which has the methods of Expanded.
  template <int kRows, Steps kHow, class Block, class BeforeGroup>
  static FORERUN_INLINE void accumulate(const Block& block, const Activations* x, Vec (*totals)[2],
                                        BeforeGroup before_group) {
    if constexpr (kGroups == 1) {
      before_group();
      add_lone_group<kRows, kHow>(block, x, totals);
    } else {
      Vec unscaled[kRows][2];
      const Vec zero = opaque(Vec{});  // or GCC clears the array with a string instruction, which costs a tenth
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) unscaled[r][0] = unscaled[r][1] = zero;
#pragma GCC unroll 1
      for (int g = 0; g < kGroups; ++g) {
        before_group();
        add_group<kRows, kHow>(block, g, x + g * kRows, unscaled);
      }
      add_block<kRows>(block, x, unscaled, totals);
    }
  }

 private:
  template <int kRows, Steps kHow, class Block>
  static FORERUN_INLINE void dot_part(const Block& block, int g, int part, const Activations* x, VecI32 (*sums)[2]) {
    FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
      sums[r][0] = sums[r][1] = VecI32{} + (kHasBias || kHow == Steps::winograd ? x[r].parts[part].correction : 0);
    if constexpr (kHow == Steps::winograd) dot_by_winograd<kRows>(block, g, x, sums);
    else
      dot_steps<kIsNarrow, kRows, kSteps, kHow == Steps::paired>(
          sums, [&](int step, int v) FORERUN_INLINE_LAMBDA { return block.bytes_of(g, part * kSteps + step, v); },
          [&](int r, int step) FORERUN_INLINE_LAMBDA { return x[r].words[part * kSteps + step]; });
  }

  template <int kRows, class Block>
  static FORERUN_INLINE void dot_by_winograd(const Block& block, int g, const Activations* x, VecI32 (*sums)[2]) {
    static_assert(kParts == 1 && kIsNarrow);
    VecI32 terms[2] = {};
    FORERUN_UNROLLED_FOR (int step = 0; step < kSteps; step += 2) {
      VecI32 w[2][2];
      FORERUN_UNROLLED_FOR (int i = 0; i < 4; ++i) w[i / 2][i % 2] = block.bytes_of(g, step + i / 2, i % 2);
      dot_words<KVFormat::int8>(terms, w[0], w[1]);
      dot_two_words<KVFormat::int8, kRows>(sums, w, [&](int r) FORERUN_INLINE_LAMBDA { return x[r].words[step]; });
    }
    FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
      const VecI32 term = block.term_of(g, v, terms[v]);
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
        if (is_winograd_row(r)) sums[r][v] -= term;
    }
  }

  template <int kRows, Steps kHow, class Block>
  static FORERUN_INLINE void add_lone_group(const Block& block, const Activations* x, Vec (*totals)[2]) {
    static_assert(kParts == 1);
    VecI32 sums[kRows][2];
    dot_part<kRows, kHow>(block, 0, 0, x, sums);
    FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
      const Vec scale = block.scale_of(v);
      Vec offset{};
      if constexpr (kOffset != Offset::none) offset = block.offset_of(0, 0, v);
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
        Vec sum = to_floats(kIsNarrow ? finish_dot_narrow(sums[r][v]) : sums[r][v]);
        if constexpr (kOffset == Offset::zero_point) sum = madd(offset, splat(x[r].parts[0].sum), sum);
        totals[r][v] = madd(sum, scale * x[r].scale, totals[r][v]);
        if constexpr (kOffset == Offset::min) totals[r][v] = madd(offset, splat(x[r].parts[0].sum), totals[r][v]);
      }
    }
  }

  // All but the block's scale and the offsets.
  template <int kRows, Steps kHow, class Block>
  static FORERUN_INLINE void add_group(const Block& block, int g, const Activations* x, Vec (*unscaled)[2]) {
    FORERUN_UNROLLED_FOR (int part = 0; part < kParts; ++part) {
      VecI32 sums[kRows][2];
      Vec products[kRows][2];
      dot_part<kRows, kHow>(block, g, part, x, sums);
      FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
        const Vec factors = block.factor_of(g, part, v);
        FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) products[r][v] = times_factors<kIsNarrow>(sums[r][v], factors);
      }
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
        const Vec scale = splat(x[r].scale);
        FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
          unscaled[r][v] = madd(products[r][v], scale, unscaled[r][v]);
#if defined(FORERUN_AVX2)
          // Or GCC puts off the scaling until after the next part's products, and spills the sums.
          if constexpr (kRows > 3) asm volatile("" : "+m"(unscaled[r][v]));
#endif
        }
      }
    }
  }

  template <int kRows, class Block>
  static FORERUN_INLINE void add_block(const Block& block, const Activations* x, Vec (*unscaled)[2], Vec (*totals)[2]) {
    static_assert(kOffset != Offset::zero_point);
    Vec sums[kRows][2];
    FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
      const Vec scale = block.scale_of(v);
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) sums[r][v] = madd(unscaled[r][v], scale, totals[r][v]);
    }
    if constexpr (kOffset == Offset::min) {
#pragma GCC unroll 1
      for (int g = 0; g < kGroups; ++g, x += kRows)
        FORERUN_UNROLLED_FOR (int part = 0; part < kParts; ++part) {
          const Vec offsets[2] = {block.offset_of(g, part, 0), block.offset_of(g, part, 1)};
          FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kRows; ++i)
            sums[i / 2][i % 2] = madd(offsets[i % 2], splat(x[i / 2].parts[part].sum), sums[i / 2][i % 2]);
        }
    }
    FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kRows; ++i) totals[i / 2][i % 2] = sums[i / 2][i % 2];
  }
};

}  // namespace forerun::FORERUN_ISA
