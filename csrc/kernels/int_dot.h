// Exact dot products of small integers. In each lane, four weights meet four activations, which are within 127.
//
// A word of 8-bit weights takes kInt8Steps steps, with for_next_step in between. The bits of kWeightBias are flipped in
// the stored word, which makes those bytes unsigned, for an instruction that wants them so.
// Narrow weights are small and unsigned. As many words as fits_dot_narrow allows lead to one finish_dot_narrow.
#pragma once

#include "simd.h"

namespace forerun::FORERUN_ISA {

constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

using VecI16 = int16_t __attribute__((vector_size(4 * kLanes)));

// Each multiplies neighbours and adds the pair: bytes into halves, and halves into words.
#if defined(FORERUN_AVX512)
FORERUN_INLINE VecI16 madd_bytes(VecI32 a, VecI32 b) { return VecI16(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
FORERUN_INLINE VecI32 madd_halves(VecI32 a, VecI32 b) { return VecI32(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
#elif defined(FORERUN_AVX2)
FORERUN_INLINE VecI16 madd_bytes(VecI32 a, VecI32 b) { return VecI16(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
FORERUN_INLINE VecI32 madd_halves(VecI32 a, VecI32 b) { return VecI32(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
#endif

#if defined(FORERUN_MULTIPLIES_PAIRS)

// The byte multiplier would saturate, so 16-bit halves are multiplied. A half is 256 * odd + even, for two weights,
// so that even * a + odd * b is half * a + odd * (b - 256 * a). One shift a word is all the unpacking.
constexpr int kInt8Steps = 2;
constexpr uint32_t kWeightBias = 0x00800080;
FORERUN_INLINE VecI32 for_next_step(VecI32 weights) { return VecI32(VecI16(weights) >> 8); }

// The compiler computes these values in the order of the calls.
FORERUN_INLINE VecI32 in_order(VecI32 x) {
  asm volatile("" : "+v"(x));
  return x;
}

// sums[v] += a[v] times b[v], in halves of 16 bits if those are bytes. Left alone, the compiler computes all of a
// tile's products before any sum, and runs out of registers. Zen 3 is fastest with two products and then two sums.
template <bool kIsBytes> FORERUN_INLINE void add_two_products(VecI32* sums, const VecI32* a, const VecI32* b) {
  using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
  VecI32 products[2];
  FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v)
    products[v] = in_order(kIsBytes ? VecI32(madd_bytes(a[v], b[v])) : madd_halves(a[v], b[v]));
  FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v)
    sums[v] = in_order(kIsBytes ? VecI32(Halves(sums[v]) + Halves(products[v])) : sums[v] + products[v]);
}

// Each half of a lane adds up two of the four products. It may wrap on the way, if it ends within range.
constexpr bool fits_dot_narrow(int largest_level, int steps) { return 2 * steps * largest_level * 127 < 1 << 15; }
FORERUN_INLINE int32_t narrow_start(int low, int high) { return int32_t(uint16_t(low) | uint32_t(high) << 16); }
FORERUN_INLINE VecI32 finish_dot_narrow(VecI32 sums) { return madd_halves(sums, VecI32(VecI16{} + 1)); }

#else

constexpr int kInt8Steps = 1;
FORERUN_INLINE VecI32 for_next_step(VecI32 weights) { return weights; }

#if defined(FORERUN_AVX512) || defined(FORERUN_AVX_VNNI)
constexpr uint32_t kWeightBias = 0x80808080;
FORERUN_INLINE VecI32 dot_int8(VecI32 sums, VecI32 weights, VecI32 x) {
  // With the intrinsic, GCC 12 copies every sum to another register and back.
#if defined(FORERUN_AVX512)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
#endif
  return sums;
}
#else
constexpr uint32_t kWeightBias = 0;
FORERUN_INLINE VecI32 dot_int8(VecI32 sums, VecI32 weights, VecI32 x) {
#if defined(FORERUN_NEON_DOT)
  return VecI32(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(x)));
#elif defined(FORERUN_NEON)
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
  return VecI32(
      vpadalq_s16(int32x4_t(sums), vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
#else
  FORERUN_UNROLLED_FOR (int shift = 0; shift < 32; shift += 8)
    sums += (VecI32(VecU32(weights) << shift) >> 24) * (VecI32(VecU32(x) << shift) >> 24);
  return sums;
#endif
}
#endif

constexpr bool fits_dot_narrow(int largest_level, int) { return largest_level < 64; }
FORERUN_INLINE int32_t narrow_start(int low, int high) { return low + high; }
FORERUN_INLINE VecI32 finish_dot_narrow(VecI32 sums) { return sums; }

#endif

// sums[kRows][2] += a word of weights for each of two vectors, times the activations that words_of(row) points to.
template <bool kIsNarrow, int kRows, class Words>
FORERUN_INLINE void dot_word(VecI32 (*sums)[2], VecI32* weights, Words words_of) {
  FORERUN_UNROLLED_FOR (int step = 0; step < (kIsNarrow ? 1 : kInt8Steps); ++step) {
    FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const VecI32 x = VecI32{} + words_of(r)[step];
#if defined(FORERUN_MULTIPLIES_PAIRS)
      const VecI32 twice[2] = {x, x};
      add_two_products<kIsNarrow>(sums[r], weights, twice);
#else
      FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) sums[r][v] = dot_int8(sums[r][v], weights[v], x);
#endif
    }
    FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) weights[v] = for_next_step(weights[v]);
  }
}

// What the sums start from, to cancel the weights' bias. `x` is the sum of the activations in each byte of a word.
FORERUN_INLINE int32_t narrow_correction(Vec4 x, int bias) {
  return narrow_start(-bias * int(x[0] + x[1]), -bias * int(x[2] + x[3]));
}
FORERUN_INLINE int32_t int8_correction(Vec4 x) {
  return -int(kWeightBias & 0xff) * int(x[0] + x[2]) - int(kWeightBias >> 24) * int(x[1] + x[3]);
}

// Lays a group of activations out for 8-bit weights, in place. They start as bytes.
FORERUN_INLINE void spread_for_int8([[maybe_unused]] void* words) {
  if constexpr (kInt8Steps > 1) {
    using Halves = int16_t __attribute__((vector_size(16)));
    using UnsignedHalves = uint16_t __attribute__((vector_size(16)));
    using Words = int32_t __attribute__((vector_size(16)));
    auto* bytes = static_cast<std::byte*>(words);
    FORERUN_UNROLLED_FOR (int at = kQuantGroup - 16; at >= 0; at -= 16) {
      const Halves x = read<Halves>(bytes + at), raised = Halves(UnsignedHalves(x) << 8);
      const Words first = Words(raised >> 8), second = Words((x >> 8) - raised);
      write(bytes + 2 * at, Words{first[0], second[0], first[1], second[1]});
      write(bytes + 2 * at + 16, Words{first[2], second[2], first[3], second[3]});
    }
  }
}

// The compiler would do these a lane at a time.
FORERUN_INLINE VecI32 widen_bytes(const uint8_t* from) {
#if defined(FORERUN_AVX512)
  return VecI32(_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(from)));
#elif defined(FORERUN_AVX2)
  return VecI32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#elif defined(FORERUN_NEON)
  return VecI32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(from))))));
#else
  return __builtin_convertvector(read<VecU8>(from), VecI32);
#endif
}

FORERUN_INLINE VecI32 widen_signed_bytes(const uint8_t* from) {
#if defined(FORERUN_AVX512)
  return VecI32(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)));
#elif defined(FORERUN_AVX2)
  return VecI32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return (widen_bytes(from) ^ 128) - 128;
#endif
}

// A signed byte for each lane, or else its low nibble, as times_factors wants them: as floats, or as integers in both
// halves. So nothing else may compute with the result.
template <bool kIsNarrow, bool kIsNibble> FORERUN_INLINE Vec load_factors(const uint8_t* from) {
#if defined(FORERUN_MULTIPLIES_PAIRS) && defined(FORERUN_AVX2)
  if constexpr (kIsNarrow) {
    const __m128i bytes = _mm_cvtsi64_si128(read<int64_t>(from));
    const VecI32 twice = VecI32(_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(bytes, bytes)));
    return Vec(kIsNibble ? twice & 0x000f000f : twice);
  }
#endif
  return to_floats(kIsNibble ? widen_bytes(from) & 15 : widen_signed_bytes(from));
}

// Finished sums times their factors, which is exact in float32. The instruction that adds the halves can multiply too.
template <bool kIsNarrow> FORERUN_INLINE Vec times_factors(VecI32 sums, Vec factors) {
#if defined(FORERUN_MULTIPLIES_PAIRS) && defined(FORERUN_AVX2)
  if constexpr (kIsNarrow) return to_floats(madd_halves(sums, VecI32(factors)));
#endif
  return to_floats(kIsNarrow ? finish_dot_narrow(sums) : sums) * factors;
}

struct ByteTable {
  uint8_t bytes[16];
};

// Replaces each byte, which is below 16.
FORERUN_INLINE VecU32 look_up(const ByteTable& table, VecU32 x) {
#if defined(FORERUN_AVX512)
  return VecU32(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(&table)), __m512i(x)));
#elif defined(FORERUN_AVX2)
  return VecU32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(&table)), __m256i(x)));
#elif defined(FORERUN_NEON)
  return VecU32(vqtbl1q_u8(read<uint8x16_t>(&table), uint8x16_t(x)));
#else
  uint8_t bytes[sizeof x];
  write(bytes, x);
#pragma GCC unroll 1
  for (uint8_t& byte : bytes) byte = table.bytes[byte];
  return read<VecU32>(bytes);
#endif
}

FORERUN_INLINE VecU8 low_bytes(VecI32 x) {
#if defined(FORERUN_AVX512)
  return VecU8(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x)));
#elif defined(FORERUN_AVX2)
  const __m256i fours = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  return VecU8(
      _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1))));
#else
  return __builtin_convertvector(x, VecU8);
#endif
}

}  // namespace forerun::FORERUN_ISA
