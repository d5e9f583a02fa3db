// Twins are two consecutive bfloat16 inputs in one 32-bit word. AVX512-BF16 multiplies both at once, so its kernels
// round the activations of a bfloat16 product, and then treat it as one of float32 with half as many inputs.
#pragma once

#include "simd.h"

namespace forerun::FORERUN_ISA {

#if defined(FORERUN_AVX512_BF16)

constexpr bool has_twins(Format format) { return format == Format::bfloat16; }
FORERUN_INLINE Vec to_twins(Vec first, Vec second) { return Vec(_mm512_cvtne2ps_pbh(second, first)); }
FORERUN_INLINE Vec madd_twins(Vec a, Vec b, Vec c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

#else

constexpr bool has_twins(Format) { return false; }
FORERUN_INLINE Vec to_twins(Vec, Vec) { __builtin_unreachable(); }
FORERUN_INLINE Vec madd_twins(Vec, Vec, Vec) { __builtin_unreachable(); }

#endif

// The words of a row of activations, for weights in floating point.
FORERUN_INLINE int words_of(Format format, int inputs) { return has_twins(format) ? blocks_of(inputs, 2) : inputs; }

}  // namespace forerun::FORERUN_ISA
