// The formats of weights.
//
// A new type of GGUF's is an enumerator and a row here, and a decoder in runtime/gguf_blocks.cpp. A format that no
// BlockLayout describes needs a QuantTraits too. Its kernels and its packed size follow from those.
#pragma once

#include <cstdint>

namespace forerun {

// clang-format off
enum class Format {
  bfloat16, float16, float32, int16, int16_compressed, int8, int4,
  q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4,
  iq3_s, iq3_xxs, iq2_s, iq2_xs, iq2_xxs, iq1_m, iq1_s, q2_0, q1_0,
};
// clang-format on

// The level of each code. No table is all zeros.
struct Levels {
  int8_t of[16];

  constexpr explicit operator bool() const { return of[1] != 0; }
};

// A block of inputs has a float16 scale `d` and perhaps a float16 `min`. A group within it has an integer factor for
// each, unless the group is the whole block. A weight is d * unit * factor * level + min * factor.
struct BlockLayout {
  int block, group;  // inputs
  int bits;          // of a code
  int zero_point;    // a code's level is the code less this, unless there is a table
  bool has_min = false;
  Levels table = {};
  float unit = 1;
  bool power_of_two = false;  // `d` is one byte of exponent
};

inline constexpr Levels kIq4Levels = {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
inline constexpr Levels kFp4Levels = {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
inline constexpr Levels kSigns = {{-1, 1}};
// In these, a code is the rank of a codebook's magnitude, with a sign in its top bit.
inline constexpr Levels kIq3SLevels = {{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
inline constexpr Levels kIq3XxsLevels = {{4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}};
inline constexpr Levels kIq2Levels = {{8, 25, 43, 0, -8, -25, -43, 0}};
inline constexpr Levels kIq1Levels = {{-7, 1, 9, 0, -9, -1, 7, 0}};  // -1, 0 or 1, plus or minus an eighth

struct FormatInfo {
  const char* name;
  int element_bytes;        // before packing, when a quant has a byte to itself
  bool quantised;           // and its activations are in int8
  BlockLayout layout = {};  // of GGUF's types
};

// In the order of the enumerators.
// clang-format off
inline constexpr FormatInfo kFormats[] = {
    {"bfloat16", 2, false},
    {"float16", 2, false},
    {"float32", 4, false},
    {"int16", 2, false},
    {"int16_compressed", 2, false},
    {"int8", 1, true},
    {"int4", 1, true},
    {"Q8_0",    1, true, { 32, 32, 8, 128}},
    {"Q4_0",    1, true, { 32, 32, 4, 8}},
    {"Q4_1",    1, true, { 32, 32, 4, 0, true}},
    {"Q5_0",    1, true, { 32, 32, 5, 16}},
    {"Q5_1",    1, true, { 32, 32, 5, 0, true}},
    {"Q2_K",    1, true, {256, 16, 2, 0, true}},
    {"Q3_K",    1, true, {256, 16, 3, 4}},
    {"Q4_K",    1, true, {256, 32, 4, 0, true}},
    {"Q5_K",    1, true, {256, 32, 5, 0, true}},
    {"Q6_K",    1, true, {256, 16, 6, 32}},
    {"IQ4_NL",  1, true, { 32, 32, 4, 0, false, kIq4Levels}},
    {"IQ4_XS",  1, true, {256, 32, 4, 0, false, kIq4Levels}},
    {"MXFP4",   1, true, { 32, 32, 4, 0, false, kFp4Levels, 1, true}},
    {"IQ3_S",   1, true, {256, 32, 4, 0, false, kIq3SLevels}},
    {"IQ3_XXS", 1, true, {256, 32, 4, 0, false, kIq3XxsLevels, 0.25f}},
    {"IQ2_S",   1, true, {256, 16, 3, 0, false, kIq2Levels, 0.125f}},
    {"IQ2_XS",  1, true, {256, 16, 3, 0, false, kIq2Levels, 0.125f}},
    {"IQ2_XXS", 1, true, {256, 32, 3, 0, false, kIq2Levels, 0.125f}},
    {"IQ1_M",   1, true, {256, 16, 3, 0, false, kIq1Levels, 0.125f}},
    {"IQ1_S",   1, true, {256, 32, 3, 0, false, kIq1Levels, 0.125f}},
    {"Q2_0",    1, true, { 64, 64, 2, 1}},
    {"Q1_0",    1, true, {128, 128, 1, 0, false, kSigns}},
};
// clang-format on
constexpr int kFormatCount = sizeof kFormats / sizeof *kFormats;

constexpr int element_bytes(Format format) { return kFormats[int(format)].element_bytes; }
constexpr bool is_float(Format format) { return format <= Format::float32; }
constexpr bool is_quantised(Format format) { return kFormats[int(format)].quantised; }
constexpr const BlockLayout& layout_of(Format format) { return kFormats[int(format)].layout; }
constexpr bool has_blocks(Format format) { return layout_of(format).block > 0; }

// One block of one output, between a file's layout and a kernel's. A smaller block uses the start of each array.
struct QuantBlock {
  uint8_t codes[256];
  int8_t scales[16];  // the groups' factors of `d`
  uint8_t mins[16];   // and of `min`
  uint16_t d, min;
};

}  // namespace forerun
