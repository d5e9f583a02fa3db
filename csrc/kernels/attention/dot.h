// The inner loop of integer attention, for scores and for values alike.
//
// The cache gives rows of 32 words, and each query gives one word for each row. A lane multiplies the two or four
// numbers of its word by the query's, and adds them to its sum. Rounding keeps every sum within 32 bits.
#pragma once

#include "../int_dot.h"

namespace forerun::FORERUN_ISA {

constexpr int kRowBytes = 32 * 4;
static_assert(kPageSlots == 32 && kDimBlock == 32);

template <KVFormat format> constexpr int kPerWord = format == KVFormat::int16 ? 2 : 4;
// The rows for one block of a key's dimensions, and equally for one page of values.
template <KVFormat format> constexpr int kSteps = 32 / kPerWord<format>;

// x86 multiplies unsigned bytes by signed ones, so keys get a bias there. Without VNNI, two products must fit in 16
// bits.
#if defined(FORERUN_AVX512_BW) || (defined(FORERUN_AVX2) && !defined(FORERUN_AVX_VNNI))
constexpr int kKeyBias = 128, kLargestByteWeight = 127;
constexpr bool kBytePairsSaturate = true;
const VecI32 kPairsOfOnes = VecI32{} + 0x10001;
#elif defined(FORERUN_AVX512) || defined(FORERUN_AVX2)
constexpr int kKeyBias = 128, kLargestByteWeight = 255;
constexpr bool kBytePairsSaturate = false;
#else
constexpr int kKeyBias = 0, kLargestByteWeight = 127;
constexpr bool kBytePairsSaturate = false;
#endif

// Of bytes, those of `a` are the unsigned ones.
template <KVFormat format> FORERUN_INLINE VecI32 dot_words(VecI32 sums, VecI32 a, VecI32 b) {
#if defined(FORERUN_AVX512_BW) || (defined(FORERUN_AVX2) && !defined(FORERUN_AVX_VNNI))
  // In assembly, since the tile has one register to spare, and GCC wants more.
  VecI32 products;
  if constexpr (format == KVFormat::int16) {
    asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  } else {
    asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(a), "v"(b), "m"(kPairsOfOnes));
  }
  return sums;
#else
  if constexpr (format == KVFormat::int8) return dot_int8(sums, a, b);
#if defined(FORERUN_AVX512)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(FORERUN_AVX_VNNI)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
#else
  const auto low = [](VecI32 x) { return VecI32(VecU32(x) << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
#endif
}

// Prefetches two streams at an even pace, since memory serves two faster than one.
struct TwoStreams {
  const std::byte* at;
  ptrdiff_t second;  // its distance from the first
  int step;

  FORERUN_INLINE void advance() {
    prefetch(at);
    prefetch(at + second);
    at += step;
  }
};
constexpr int kStepsForAPrefetch = 32 / kTileWidth;  // which read two cache lines

// sums[kRows][2] += kSteps rows of the cache, of which `cached` points to kTileWidth words, times words[kRows][kSteps].
template <KVFormat format, int kRows, bool kIsKeys>
FORERUN_INLINE void dot_rows(VecI32 (*sums)[2], const std::byte* cached, const int32_t* words, TwoStreams& ahead) {
  const int32_t* end = words + kSteps<format>;
  asm("" : "+r"(end));  // if GCC 12 knows the count, it unrolls this loop too, even against a pragma, and spills sums
  do {
    FORERUN_UNROLLED_FOR (int step = 0; step < 4; ++step, ++words, cached += kRowBytes) {
      if (step % kStepsForAPrefetch == 0) ahead.advance();
#if defined(FORERUN_NEON)
      if constexpr (format == KVFormat::int16) {  // Arm multiplies halves one by one, so the load parts them
        const int16x8x2_t parts = vld2q_s16(reinterpret_cast<const int16_t*>(cached));
        FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
          const int16x4_t word = vcreate_s16(read<uint32_t>(words + r * kSteps<format>));
          const int32x4_t low = vmlal_lane_s16(int32x4_t(sums[r][0]), vget_low_s16(parts.val[0]), word, 0);
          const int32x4_t high = vmlal_high_lane_s16(int32x4_t(sums[r][1]), parts.val[0], word, 0);
          sums[r][0] = VecI32(vmlal_lane_s16(low, vget_low_s16(parts.val[1]), word, 1));
          sums[r][1] = VecI32(vmlal_high_lane_s16(high, parts.val[1], word, 1));
        }
        continue;
      }
#endif
      const VecI32 vectors[2] = {read<VecI32>(cached), read<VecI32>(cached + sizeof(VecI32))};
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
        const VecI32 word = VecI32{} + read<int32_t>(words + r * kSteps<format>);
        FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v)
          sums[r][v] = kIsKeys ? dot_words<format>(sums[r][v], vectors[v], word)
                               : dot_words<format>(sums[r][v], word, vectors[v]);
      }
    }
  } while (words < end);
}

}  // namespace forerun::FORERUN_ISA
