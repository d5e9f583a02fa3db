// The formats of weights and of the KV cache.
//
// A new quantised format is an enumerator and a row here, and a QuantTraits in quant_traits.h.
// Its kernels, its sizes and its name in Python follow from those.
#pragma once

namespace forerun {

enum class Format { bfloat16, float16, float32, int8, int4 };

struct FormatInfo {
  const char* name;
  int element_bytes;  // before packing, when a quant has a byte to itself
  bool quantised;
};

// In the order of the enumerators.
// clang-format off
inline constexpr FormatInfo kFormats[] = {
    {"bfloat16", 2, false},
    {"float16", 2, false},
    {"float32", 4, false},
    {"int8", 1, true},
    {"int4", 1, true},
};
// clang-format on
constexpr int kFormatCount = sizeof kFormats / sizeof *kFormats;

constexpr int element_bytes(Format format) { return kFormats[int(format)].element_bytes; }
constexpr bool is_quantised(Format format) { return kFormats[int(format)].quantised; }

}  // namespace forerun
