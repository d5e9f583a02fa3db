// The inner loop of integer attention, for scores and for values alike, and of products with 16-bit weights.
//
// The cache or the weights give rows of 32 words, and each query gives one word for each row. A lane multiplies the two
// or four numbers of its word by the query's, and adds them to its sum. Rounding keeps every sum within 32 bits.
#pragma once

#include "int_dot.h"

namespace forerun::FORERUN_ISA {

constexpr int kRowBytes = 32 * 4;
static_assert(kPageSlots == 32 && kDimBlock == 32);

template <KVFormat format> constexpr int kPerWord = format == KVFormat::int16 ? 2 : 4;
// The rows for one block of a key's dimensions, and equally for one page of values.
template <KVFormat format> constexpr int kSteps = 32 / kPerWord<format>;

// x86 multiplies unsigned bytes by signed ones, so keys get a bias there. Without VNNI, products of bytes are summed in
// halves of 16 bits: each takes two neighbours from every word of a block or a page, and rounding bounds that sum.
#if defined(FORERUN_MULTIPLIES_PAIRS)
constexpr int kKeyBias = 128, kLargestByteWeight = 127;
template <KVFormat format> constexpr bool kSumsHalves = format == KVFormat::int8;
#elif defined(FORERUN_AVX512) || defined(FORERUN_AVX2)
constexpr int kKeyBias = 128, kLargestByteWeight = 255;
template <KVFormat format> constexpr bool kSumsHalves = false;
#else
constexpr int kKeyBias = 0, kLargestByteWeight = 127;
template <KVFormat format> constexpr bool kSumsHalves = false;
#endif

// sums[v] += a[v] . b[v], for two vectors. Of bytes, those of `a` are the unsigned ones.
template <KVFormat format> FORERUN_INLINE void dot_words(VecI32* sums, const VecI32* a, const VecI32* b) {
#if defined(FORERUN_MULTIPLIES_PAIRS)
  add_two_products<format == KVFormat::int8>(sums, a, b);
#else
  FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
    if constexpr (format == KVFormat::int8) {
      sums[v] = dot_int8(sums[v], a[v], b[v]);
    } else {
#if defined(FORERUN_AVX512)
      asm("vpdpwssd %2, %1, %0" : "+v"(sums[v]) : "v"(a[v]), "v"(b[v]));
#elif defined(FORERUN_AVX_VNNI)
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums[v]) : "x"(a[v]), "x"(b[v]));
#else
      const auto low = [](VecI32 x) { return VecI32(VecU32(x) << 16) >> 16; };
      sums[v] += low(a[v]) * low(b[v]) + (a[v] >> 16) * (b[v] >> 16);
#endif
    }
  }
#endif
}

// Prefetches two streams at an even pace, since memory serves two faster than one.
struct TwoStreams {
  static constexpr int kBytes = 2 * kCacheLine;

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

// sums[kRows][2] += one row of the cache, of which `cached` points to kTileWidth words, times words[kRows][0].
template <KVFormat format, int kRows, bool kIsKeys>
FORERUN_INLINE void dot_row(VecI32 (*sums)[2], const std::byte* cached, const int32_t* words) {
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
    return;
  }
#endif
  const VecI32 vectors[2] = {read<VecI32>(cached), read<VecI32>(cached + sizeof(VecI32))};
  FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
    const VecI32 word = VecI32{} + read<int32_t>(words + r * kSteps<format>), twice[2] = {word, word};
    dot_words<format>(sums[r], kIsKeys ? vectors : twice, kIsKeys ? twice : vectors);
  }
}

// The same for kSteps rows and words[kRows][kSteps], straight into the sums.
template <KVFormat format, int kRows, bool kIsKeys, class Ahead>
FORERUN_INLINE void dot_rows(VecI32 (*sums)[2], const std::byte* cached, const int32_t* words, Ahead& ahead) {
  const int32_t* end = words + kSteps<format>;
  asm("" : "+r"(end));  // if GCC 12 knows the count, it unrolls this loop too, even against a pragma, and spills sums
  do {
    FORERUN_UNROLLED_FOR (int step = 0; step < 4; ++step, ++words, cached += kRowBytes) {
      if (step * 2 * sizeof(VecI32) % Ahead::kBytes == 0) ahead.advance();
      dot_row<format, kRows, kIsKeys>(sums, cached, words);
    }
  } while (words < end);
}

// The same for kCount rows, by way of halves that start from starts[kRows], which only keys have.
template <int kRows, bool kIsKeys, int kCount = kSteps<KVFormat::int8>>
FORERUN_INLINE void dot_rows_in_halves(VecI32 (*sums)[2], const std::byte* cached, const int32_t* words,
                                       const int32_t* starts, TwoStreams& ahead) {
  VecI32 halves[kRows][2];
  FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) halves[r][0] = halves[r][1] = VecI32{} + (kIsKeys ? starts[r] : 0);
  FORERUN_UNROLLED_FOR (int step = 0; step < kCount; ++step) {
    if (step % kStepsForAPrefetch == kStepsForAPrefetch - 1) ahead.advance();
    dot_row<KVFormat::int8, kRows, kIsKeys>(halves, cached + step * kRowBytes, words + step);
  }
  FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kRows; ++i) {
    VecI32& sum = sums[i / 2][i % 2];
    sum += finish_dot_narrow(halves[i / 2][i % 2]);
    if constexpr (2 * kRows > kTileRows) asm volatile("" : "+m"(sum));  // the halves need the registers
  }
}

}  // namespace forerun::FORERUN_ISA
