// One vector type over every instruction set. Only what the compiler's vector extensions cannot
// express is written per set: fused multiply-add and float16 here, and int8 dot products in int_dot.h.
//
// Kernels use no standard-library templates: the linker keeps one copy of each, and it might keep
// the copy that was compiled for an instruction set the processor lacks.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(FORERUN_AVX_VNNI)
#define FORERUN_AVX2
#elif defined(FORERUN_AVX512_BW)
#define FORERUN_AVX512
#elif defined(FORERUN_NEON_DOT)
#define FORERUN_NEON
#elif defined(FORERUN_NEON_I8MM)
#define FORERUN_NEON_DOT
#define FORERUN_NEON
#endif

// Without VNNI, x86 multiplies neighbours and adds each pair, but has no sum to add them to.
#if defined(FORERUN_AVX512_BW) || (defined(FORERUN_AVX2) && !defined(FORERUN_AVX_VNNI))
#define FORERUN_MULTIPLIES_PAIRS
#endif

#if defined(FORERUN_AVX512) || defined(FORERUN_AVX2)
#include <immintrin.h>
#elif defined(FORERUN_NEON)
#include <arm_neon.h>
#endif

#include "tuning.h"  // after the sets are named

#define FORERUN_INLINE inline __attribute__((always_inline))
#define FORERUN_INLINE_LAMBDA __attribute__((always_inline))
#define FORERUN_UNROLLED_FOR \
  _Pragma("GCC unroll 16") for

namespace forerun::FORERUN_ISA {

#if defined(FORERUN_AVX512)
constexpr int kLanes = 16;
#elif defined(FORERUN_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int kTileWidth = 2 * kLanes;  // a tile is two vectors wide
constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using VecI32 = int32_t __attribute__((vector_size(4 * kLanes)));
using VecU32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using VecU16 = uint16_t __attribute__((vector_size(2 * kLanes)));
using VecU8 = uint8_t __attribute__((vector_size(kLanes)));

template <class T> FORERUN_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> FORERUN_INLINE T max(T a, T b) { return a > b ? a : b; }
// The same results, NaN included. Beside a constant, GCC would compare and blend.
#if defined(FORERUN_AVX512)
FORERUN_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
FORERUN_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(FORERUN_AVX2)
FORERUN_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
FORERUN_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
#endif
FORERUN_INLINE int ceil_div(int n, int divisor) { return (n + divisor - 1) / divisor; }

template <class T> FORERUN_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T> FORERUN_INLINE void write(void* to, T value) { std::memcpy(to, &value, sizeof value); }

FORERUN_INLINE Vec splat(float x) { return x - Vec{}; }
FORERUN_INLINE Vec to_floats(VecI32 x) { return __builtin_convertvector(x, Vec); }
FORERUN_INLINE Vec abs(Vec x) { return Vec(VecU32(x) & 0x7fffffffu); }
FORERUN_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
FORERUN_INLINE void prefetch_for_writing(const void* address) { __builtin_prefetch(address, 1); }

// The same vector, of which the compiler then knows nothing.
FORERUN_INLINE Vec opaque(Vec x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

FORERUN_INLINE VecI32 iota() {
  VecI32 indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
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

// Calls body(offset, count) for each vector of n elements.
template <class Body> FORERUN_INLINE void for_vectors(int n, Body body) {
  int offset = 0;
  for (; offset + kLanes <= n; offset += kLanes) body(offset, kLanes);
  if (offset < n) body(offset, n - offset);
}

template <int kCount> struct Floats {
  typedef float Type __attribute__((vector_size(4 * kCount)));
};

using Vec4 = Floats<4>::Type;

// Combines the low half with the high half, until four lanes are left.
template <class Lanes, class Combine> FORERUN_INLINE Vec4 reduce_to_four(Lanes x, Combine combine) {
  using Half = typename Floats<sizeof x / 8>::Type;
  const auto* bytes = reinterpret_cast<const std::byte*>(&x);
  if constexpr (sizeof x == sizeof(Vec4)) return x;
  else return reduce_to_four(combine(read<Half>(bytes), read<Half>(bytes + sizeof(Half))), combine);
}
template <class Lanes, class Combine> FORERUN_INLINE float reduce(Lanes x, Combine combine) {
  const Vec4 four = reduce_to_four(x, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}
constexpr auto kAdd = [](auto a, auto b) { return a + b; };
template <class Lanes> FORERUN_INLINE float reduce_sum(Lanes x) { return reduce(x, kAdd); }
FORERUN_INLINE float reduce_max(Vec x) {
  return reduce(x, [](auto a, auto b) { return max(a, b); });
}

// madd(a, b, c) is a * b + c.
#if defined(FORERUN_AVX512)

// With the intrinsic, GCC 12 moves a tile's sums from register to register, and spills those of the tallest.
FORERUN_INLINE Vec madd(Vec a, Vec b, Vec c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
FORERUN_INLINE Vec fp16_to_fp32(VecU16 x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
FORERUN_INLINE VecU16 fp32_to_fp16(Vec x) {
  return VecU16(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(FORERUN_AVX2)

FORERUN_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FORERUN_INLINE Vec fp16_to_fp32(VecU16 x) { return _mm256_cvtph_ps(__m128i(x)); }
FORERUN_INLINE VecU16 fp32_to_fp16(Vec x) { return VecU16(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(FORERUN_NEON)

FORERUN_INLINE Vec madd(Vec a, Vec b, Vec c) { return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
FORERUN_INLINE Vec fp16_to_fp32(VecU16 x) { return Vec(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(x)))); }
FORERUN_INLINE VecU16 fp32_to_fp16(Vec x) { return VecU16(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(x)))); }

#else

FORERUN_INLINE Vec madd(Vec a, Vec b, Vec c) { return a * b + c; }

FORERUN_INLINE Vec fp16_to_fp32(VecU16 halves) {
  const VecU32 bits = __builtin_convertvector(halves, VecU32), shifted = (bits & 0x7fffu) << 13;
  const VecU32 finite = VecU32(Vec(shifted) * 0x1p112f);  // corrects the exponent, of subnormals too
  return Vec((shifted >= 0x0f800000u ? shifted | 0x7f800000u : finite) | (bits & 0x8000u) << 16);
}

FORERUN_INLINE VecU16 fp32_to_fp16(Vec x) {
  const VecU32 magnitude = VecU32(abs(x));
  const VecU32 normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;  // ties to even
  const VecU32 subnormal = VecU32(abs(x) + 0.5f) - 0x3f000000u;  // the addition does the rounding
  const VecU32 special = magnitude > 0x7f800000u ? VecU32{} + 0x7e00u : VecU32{} + 0x7c00u;
  const VecU32 half = magnitude >= (143u << 23) ? special : magnitude < (113u << 23) ? subnormal : normal;
  return __builtin_convertvector(half | (VecU32(x) >> 16 & 0x8000u), VecU16);
}

#endif

template <Format format> constexpr int kBytes = element_bytes(format);

// kLanes consecutive elements, widened exactly.
template <Format format> FORERUN_INLINE Vec widen(const void* from) {
  if constexpr (format == Format::float32) return read<Vec>(from);
  else if constexpr (format == Format::float16) return fp16_to_fp32(read<VecU16>(from));
  else return Vec(__builtin_convertvector(read<VecU16>(from), VecU32) << 16);
}

template <Format format> FORERUN_INLINE float widen_one(const void* from) {
  if constexpr (format == Format::float32) return read<float>(from);
  if constexpr (format == Format::float16) return fp16_to_fp32(VecU16{read<uint16_t>(from)})[0];
  const uint32_t bits = uint32_t(read<uint16_t>(from)) << 16;
  return read<float>(&bits);
}

// bfloat16 outputs n and n + kLanes share a 32-bit word, so a shift and a mask widen them.
FORERUN_INLINE int interleaved(int column) { return column % kLanes * 2 + column / kLanes; }

// kTileWidth elements of a panel, widened exactly.
template <Format format> FORERUN_INLINE void widen_two(const void* from, Vec& low, Vec& high) {
  if constexpr (format == Format::bfloat16) {
    const VecU32 words = read<VecU32>(from);
    low = Vec(words << 16);
    high = Vec(words & 0xffff0000u);
  } else {
    low = widen<format>(from);
    high = widen<format>(static_cast<const std::byte*>(from) + kLanes * kBytes<format>);
  }
}

template <int n> struct Constant {
  static constexpr int value = n;
};

// Calls body(Constant<n>{}), which makes a size known at run time into a template argument.
template <int kMax, class Body> FORERUN_INLINE void dispatch_count(int n, Body body) {
  if (n == kMax) body(Constant<kMax>{});
  else if constexpr (kMax > 1) dispatch_count<kMax - 1>(n, body);
}

}  // namespace forerun::FORERUN_ISA
