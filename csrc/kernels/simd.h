// One vector type over every instruction set. Only what the compiler's vector extensions cannot
// express is written per set: fused multiply-add and half floats here, and byte dot products in int_dot.h.
//
// Kernels use no standard-library templates: the linker keeps one copy of each, and it might keep
// the copy that was compiled for an instruction set the processor lacks.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(FORERUN_AVX_VNNI)
#define FORERUN_AVX2
#elif defined(FORERUN_AVX512_BF16)
#define FORERUN_AVX512
#elif defined(FORERUN_NEON_DOT)
#define FORERUN_NEON
#endif

#if defined(FORERUN_AVX512) || defined(FORERUN_AVX2)
#include <immintrin.h>
#elif defined(FORERUN_NEON)
#include <arm_neon.h>
#endif

#define FORERUN_INLINE inline __attribute__((always_inline))
#define FORERUN_UNROLL _Pragma("GCC unroll 16")

namespace forerun::FORERUN_ISA {

#if defined(FORERUN_AVX512)
constexpr int kLanes = 16, kTileRows = 14;
#elif defined(FORERUN_AVX2)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(FORERUN_NEON)
constexpr int kLanes = 4, kTileRows = 12;
#else
constexpr int kLanes = 4, kTileRows = 5;
#endif

constexpr int kPair = 2 * kLanes;  // a tile is two vectors wide
constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class T> FORERUN_INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> FORERUN_INLINE T greater(T a, T b) { return a > b ? a : b; }
FORERUN_INLINE int blocks_of(int n, int block) { return (n + block - 1) / block; }

template <class T> FORERUN_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T> FORERUN_INLINE void write(void* to, T value) { std::memcpy(to, &value, sizeof value); }

FORERUN_INLINE Vec splat(float x) { return x - Vec{}; }
FORERUN_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }
FORERUN_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }
FORERUN_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

FORERUN_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// A tail is padded to a whole vector, so that it gets the same arithmetic as the rest.
FORERUN_INLINE Vec load(const float* from, int count = kLanes, float padding = 0) {
  if (count >= kLanes) return read<Vec>(from);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? from[lane] : padding;
  return read<Vec>(lanes);
}

FORERUN_INLINE void store(float* to, Vec x, int count = kLanes) {
  if (count >= kLanes) return write(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// Calls body(offset, count) for each vector of n numbers.
template <class Body> FORERUN_INLINE void for_vectors(int n, Body body) {
  int offset = 0;
  for (; offset + kLanes <= n; offset += kLanes) body(offset, kLanes);
  if (offset < n) body(offset, n - offset);
}

template <class Combine> FORERUN_INLINE float fold_lanes(Vec x, Combine combine) {
  float lanes[kLanes];
  write(lanes, x);
  FORERUN_UNROLL for (int half = kLanes / 2; half > 0; half /= 2)
    FORERUN_UNROLL for (int lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  return lanes[0];
}
FORERUN_INLINE float lane_sum(Vec x) { return fold_lanes(x, [](float a, float b) { return a + b; }); }
FORERUN_INLINE float lane_max(Vec x) { return fold_lanes(x, [](float a, float b) { return greater(a, b); }); }

// madd(a, b, c) is a * b + c.
#if defined(FORERUN_AVX512)

// With the intrinsic, GCC 12 moves a tile's sums from register to register, and spills those of the tallest.
FORERUN_INLINE Vec madd(Vec a, Vec b, Vec c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
FORERUN_INLINE Vec from_halves(Shorts x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
FORERUN_INLINE Shorts to_halves(Vec x) { return Shorts(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(FORERUN_AVX2)

FORERUN_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FORERUN_INLINE Vec from_halves(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
FORERUN_INLINE Shorts to_halves(Vec x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(FORERUN_NEON)

FORERUN_INLINE Vec madd(Vec a, Vec b, Vec c) { return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
FORERUN_INLINE Vec from_halves(Shorts x) { return Vec(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(x)))); }
FORERUN_INLINE Shorts to_halves(Vec x) { return Shorts(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(x)))); }

#else

FORERUN_INLINE Vec madd(Vec a, Vec b, Vec c) { return a * b + c; }

FORERUN_INLINE Vec from_halves(Shorts halves) {
  const Bits bits = __builtin_convertvector(halves, Bits), shifted = (bits & 0x7fffu) << 13;
  const Bits finite = Bits(Vec(shifted) * 0x1p112f);  // corrects the exponent, of subnormals too
  return Vec((shifted >= 0x0f800000u ? shifted | 0x7f800000u : finite) | (bits & 0x8000u) << 16);
}

FORERUN_INLINE Shorts to_halves(Vec x) {
  const Bits size = Bits(magnitude(x));
  const Bits normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;  // ties to even
  const Bits subnormal = Bits(magnitude(x) + 0.5f) - 0x3f000000u;  // the addition does the rounding
  const Bits special = size > 0x7f800000u ? Bits{} + 0x7e00u : Bits{} + 0x7c00u;
  const Bits half = size >= (143u << 23) ? special : size < (113u << 23) ? subnormal : normal;
  return __builtin_convertvector(half | (Bits(x) >> 16 & 0x8000u), Shorts);
}

#endif

template <Format format> constexpr int kBytes = format == Format::float32 ? 4 : 2;

// kLanes consecutive numbers, widened exactly.
template <Format format> FORERUN_INLINE Vec widen(const void* from) {
  if constexpr (format == Format::float32) return read<Vec>(from);
  else if constexpr (format == Format::float16) return from_halves(read<Shorts>(from));
  else return Vec(__builtin_convertvector(read<Shorts>(from), Bits) << 16);
}

template <int n> struct Count { static constexpr int value = n; };

// Calls body(Count<n>{}), which makes a size known at run time into a template argument.
template <int most, class Body> FORERUN_INLINE void with_count(int n, Body body) {
  if (n == most) body(Count<most>{});
  else if constexpr (most > 1) with_count<most - 1>(n, body);
}

}  // namespace forerun::FORERUN_ISA
