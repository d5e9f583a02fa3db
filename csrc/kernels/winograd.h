// Winograd's inner product, which trades half of the multiplications for additions:
//
//   x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//
// x0 x1 is the row's term and w0 w1 is the output's. Each is made once and shared. In integers the sum is
// the same, even if it wraps on the way. A Zen core has four vector pipes, of which two multiply, and keeps them all
// busy if two rows of three go this way. Intel's have two pipes of 512 bits, and would lose.
//
// x0 and x1 are neighbouring words of a row. An activation plus a weight must fit the lane that each has.
#pragma once

#include "row_dot.h"
#include "vendor.h"

namespace forerun::FORERUN_ISA {

constexpr bool kHasWinograd = kTuning.winograd_tile_rows > 0;
static_assert(!kHasWinograd || (kLanes == 16 && kInt8Steps == 1 && kTuning.winograd_tile_rows <= kTileRows));

// Whether each weight is a number from 0 to 15, which leaves room in a byte for an activation.
constexpr bool has_nibbles(Format format) {
  return format == Format::int4 || (layout_of(format).bits == 4 && !layout_of(format).table);
}
// It holds on every processor, so that the bits do not depend on which way is taken.
constexpr float activation_limit(Format format) { return has_nibbles(format) ? 127 - 15 : 127; }

// The fewest rows that go this way, or 0 if none do. Fewer would only wait for memory.
constexpr int least_winograd_rows(Format format) {
  return !kHasWinograd                        ? 0
         : has_nibbles(format)                ? kLoneQuantisedTileRows + 1
         : format == Format::int16_compressed ? kDecompressingTileRows + 1
         : format == Format::int16            ? 20
                                              : 0;
}
inline bool prefers_winograd() { return kHasWinograd && vendor() == Vendor::amd; }
template <Format format> bool uses_winograd(int rows) {
  return least_winograd_rows(format) && rows >= least_winograd_rows(format) && prefers_winograd();
}

constexpr bool is_winograd_row(int row) { return row % 3 != 1; }  // of a tile

// x86 multiplies unsigned bytes by signed ones, so w0 gets this bias.
constexpr uint32_t kWinogradBias = 0x80808080;

// Parts of a row's term, for one vector of its words. In bytes they also cancel the bias, which every row needs.
template <KVFormat format> FORERUN_INLINE VecU32 winograd_row_terms(VecI32 words, bool is_winograd = true) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof words)));
  const Pairs x1 = Pairs(words) >> 32 & (is_winograd ? ~uint64_t{} : 0);
  const VecI32 firsts[2] = {VecI32(x1 ^ (format == KVFormat::int8 ? kWinogradBias : 0))}, seconds[2] = {words};
  VecI32 sums[2] = {};
  dot_words<format>(sums, firsts, seconds);
  return VecU32(sums[0]);
}

// Adds up those of the first kWords. The odd lanes hold nothing.
template <int kWords = kLanes> FORERUN_INLINE uint32_t sum_of_terms(VecU32 x) {
  uint32_t sum = 0;
  for (int lane = 0; lane < kWords; lane += 2) sum += x[lane];
  return sum;
}

// sums[kRows][2] += w[2][2] times the two words that words_of(row) points to. Winograd's rows also get x0 x1 + w0 w1,
// which the caller subtracts.
template <KVFormat format, int kRows, class Words>
FORERUN_INLINE void dot_two_words(VecI32 (*sums)[2], const VecI32 (*w)[2], Words words_of) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
  const auto add = [](VecI32 a, VecI32 b) FORERUN_INLINE_LAMBDA {
    return format == KVFormat::int8 ? VecI32(Bytes(a) + Bytes(b)) : VecI32(Halves(a) + Halves(b));
  };
  FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
    VecI32 x[2][2];
    FORERUN_UNROLLED_FOR (int i = 0; i < 2; ++i) x[i][0] = x[i][1] = VecI32{} + read<int32_t>(words_of(r) + i);
    if (is_winograd_row(r)) {
      FORERUN_UNROLLED_FOR (int i = 0; i < 4; ++i) x[i / 2][i % 2] = add(x[i / 2][i % 2], w[1 - i / 2][i % 2]);
      dot_words<format>(sums[r], x[1], x[0]);
    } else {
      FORERUN_UNROLLED_FOR (int i = 0; i < 2; ++i) dot_words<format>(sums[r], w[i], x[i]);
    }
#if defined(FORERUN_AVX512)
    asm volatile("" : "+v"(sums[r][0]), "+v"(sums[r][1]));  // or GCC makes all the additions first, and spills
#endif
  }
}

}  // namespace forerun::FORERUN_ISA
