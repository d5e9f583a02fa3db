// A pair is two consecutive bfloat16 inputs in one 32-bit word. AVX512-BF16 multiplies both at once, so its kernels
// round the activations of a bfloat16 matmul, and then treat it as one of float32 with half as many inputs.
#pragma once

#include "simd.h"

namespace forerun::FORERUN_ISA {

#if defined(FORERUN_AVX512_BF16)

constexpr bool uses_bf16_pairs(Format format) { return format == Format::bfloat16; }
FORERUN_INLINE Vec to_bf16_pairs(Vec first, Vec second) { return Vec(_mm512_cvtne2ps_pbh(second, first)); }
FORERUN_INLINE Vec madd_bf16_pairs(Vec a, Vec b, Vec c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

#else

constexpr bool uses_bf16_pairs(Format) { return false; }
FORERUN_INLINE Vec to_bf16_pairs(Vec, Vec) { __builtin_unreachable(); }
FORERUN_INLINE Vec madd_bf16_pairs(Vec, Vec, Vec) { __builtin_unreachable(); }

#endif

// The 32-bit words in a row of activations, for weights in floating point.
FORERUN_INLINE int activation_words(Format format, int inputs) {
  return uses_bf16_pairs(format) ? ceil_div(inputs, 2) : inputs;
}

}  // namespace forerun::FORERUN_ISA
