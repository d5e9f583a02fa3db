// sums[kRows][2] += kSteps words of weights for each of two vectors, times the rows' activations.
// Arm has instructions for several steps at once. Elsewhere it is one dot_word for each step.
#pragma once

#include "quantise.h"

namespace forerun::FORERUN_ISA {

#if defined(FORERUN_NEON_I8MM)

// smmla multiplies two rows of 8 bytes by two outputs of 8 bytes, so it wants the weights of two steps side by side.
constexpr bool kPairsSteps = true;

FORERUN_INLINE void pair_steps(VecI32& first, VecI32& second) {
  const int32x4_t a = int32x4_t(first), b = int32x4_t(second);
  first = VecI32(vzip1q_s32(a, b));
  second = VecI32(vzip2q_s32(a, b));
}

// An odd row is paired with itself.
template <int kRows, int kSteps, class Bytes, class Words>
FORERUN_INLINE void dot_paired_steps(VecI32 (*sums)[2], Bytes bytes_of, Words words_of) {
  const auto low = [](auto a, auto b) { return vzip1q_s64(int64x2_t(a), int64x2_t(b)); };
  const auto high = [](auto a, auto b) { return vzip2q_s64(int64x2_t(a), int64x2_t(b)); };
  FORERUN_UNROLLED_FOR (int r = 0; r < kRows; r += 2) {
    const int other = min(r + 1, kRows - 1);
    int32x4_t squares[2][2] = {};  // [v][half of its outputs], each [row][output]
    FORERUN_UNROLLED_FOR (int step = 0; step < kSteps; step += 2) {
      const VecI32 a = read<VecI32>(words_of(r, step / 4 * 4)), b = read<VecI32>(words_of(other, step / 4 * 4));
      const int8x16_t x = int8x16_t(step % 4 ? high(a, b) : low(a, b));
      FORERUN_UNROLLED_FOR (int i = 0; i < 4; ++i)
        squares[i / 2][i % 2] = vmmlaq_s32(squares[i / 2][i % 2], x, int8x16_t(bytes_of(step + i % 2, i / 2)));
    }
    FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
      sums[r][v] += VecI32(low(squares[v][0], squares[v][1]));
      if (other != r) sums[other][v] += VecI32(high(squares[v][0], squares[v][1]));
    }
  }
}

#else

constexpr bool kPairsSteps = false;
void pair_steps(VecI32& first, VecI32& second);
template <int kRows, int kSteps, class Bytes, class Words> void dot_paired_steps(VecI32 (*)[2], Bytes, Words);

#endif

// words_of(row, step) points to that step's activations. If kIsPaired, the weights have been through pair_steps.
template <bool kIsNarrow, int kRows, int kSteps, bool kIsPaired, class Bytes, class Words>
FORERUN_INLINE void dot_steps(VecI32 (*sums)[2], Bytes bytes_of, Words words_of) {
  if constexpr (kIsPaired) {
    dot_paired_steps<kRows, kSteps>(sums, bytes_of, words_of);
  } else {
#if defined(FORERUN_NEON_DOT)
    // By lane, one load of activations serves four steps, and nothing is broadcast.
    FORERUN_UNROLLED_FOR (int step = 0; step < kSteps; step += 4)
      FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
        int8x16_t w[4];
        FORERUN_UNROLLED_FOR (int i = 0; i < 4; ++i) w[i] = int8x16_t(bytes_of(step + i, v));
        FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
          const int8x16_t x = read<int8x16_t>(words_of(r, step));
          const int32x4_t half = vdotq_laneq_s32(vdotq_laneq_s32(int32x4_t(sums[r][v]), w[0], x, 0), w[1], x, 1);
          sums[r][v] = VecI32(vdotq_laneq_s32(vdotq_laneq_s32(half, w[2], x, 2), w[3], x, 3));
        }
      }
#else
    FORERUN_UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
      VecI32 w[2] = {bytes_of(step, 0), bytes_of(step, 1)};
      dot_word<kIsNarrow, kRows>(sums, w, [&](int r) FORERUN_INLINE_LAMBDA { return words_of(r, step); });
    }
#endif
  }
}

}  // namespace forerun::FORERUN_ISA
