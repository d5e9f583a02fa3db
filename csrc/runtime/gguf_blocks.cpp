#include "gguf_blocks.h"

#include <cmath>
#include <cstring>

#include "require.h"

namespace forerun {
namespace {

using Bytes = const uint8_t*;

template <class T> T read(Bytes from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// kCount fields of kBits. Each kRun bytes hold a run of fields in their lowest bits, the next run above those, and so
// on. With kShift, they are the high bits of what `out` already has.
template <int kCount, int kBits, int kRun, int kShift = 0, class T>
void unpack(Bytes __restrict from, T* __restrict out) {
  for (int first = 0; first < kCount; first += kRun) {
    Bytes bytes = from + first / kRun / (8 / kBits) * kRun;
    const int shift = first / kRun % (8 / kBits) * kBits;
    for (int i = 0; i < kRun; ++i)
      out[first + i] = T((kShift ? out[first + i] : 0) | (bytes[i] >> shift & ((1 << kBits) - 1)) << kShift);
  }
}

// Sets `bit` in each of eight codes whose flag is set.
void set_bits(uint8_t flags, int bit, uint8_t* codes) {
  const uint64_t own = flags * 0x0101010101010101u & 0x8040201008040201u;
  const uint64_t set = read<uint64_t>(codes) | ((own + 0x7f7f7f7f7f7f7f7fu) >> 7 & 0x0101010101010101u) << bit;
  std::memcpy(codes, &set, sizeof set);
}

void q8_0(Bytes from, Bytes, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  for (int i = 0; i < 32; i += 8) {
    const uint64_t codes = read<uint64_t>(from + 2 + i) ^ 0x8080808080808080u;
    std::memcpy(out.codes + i, &codes, sizeof codes);
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <int kBits, bool kHasMin> void nibbles(Bytes from, Bytes, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  if (kHasMin) out.min = read<uint16_t>(from += 2);
  unpack<32, 4, 16>(from + (kBits == 5 ? 6 : 2), out.codes);
  for (int i = 0; i < 4 * (kBits == 5); ++i) set_bits(from[2 + i], 4, out.codes + 8 * i);
}

// Q2_0 and Q1_0.
template <int kBits> void in_order(Bytes from, Bytes, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  unpack<128 / kBits, kBits, 1>(from + 2, out.codes);
}

void mxfp4(Bytes from, Bytes, QuantBlock& out) {
  out.d = from[0];
  unpack<32, 4, 16>(from + 1, out.codes);
}

// The K-quants subtract their minimum.
void scale_and_min(Bytes from, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  out.min = read<uint16_t>(from + 2) ^ 0x8000;
}

void q2_k(Bytes from, Bytes, QuantBlock& out) {
  for (int i = 0; i < 16; ++i) {
    out.scales[i] = from[i] & 15;
    out.mins[i] = from[i] >> 4;
  }
  unpack<256, 2, 32>(from + 16, out.codes);
  scale_and_min(from + 80, out);
}

void q3_k(Bytes from, Bytes, QuantBlock& out) {
  unpack<256, 2, 32>(from + 32, out.codes);
  unpack<256, 1, 32, 2>(from, out.codes);
  unpack<16, 4, 8>(from + 96, out.scales);
  unpack<16, 2, 4, 4>(from + 104, out.scales);
  for (int8_t& scale : out.scales) scale -= 32;
  out.d = read<uint16_t>(from + 108);
}

template <int kBits> void q4_or_5_k(Bytes from, Bytes, QuantBlock& out) {
  scale_and_min(from, out);
  for (int i = 0; i < 4; ++i) {  // the last four of each have their top two bits above the first four
    const uint8_t scale = from[4 + i], min = from[8 + i], later = from[12 + i];
    out.scales[i] = scale & 63;
    out.scales[4 + i] = (later & 15) | scale >> 6 << 4;
    out.mins[i] = min & 63;
    out.mins[4 + i] = later >> 4 | min >> 6 << 4;
  }
  unpack<256, 4, 32>(from + (kBits == 5 ? 48 : 16), out.codes);
  if (kBits == 5) unpack<256, 1, 32, 4>(from + 16, out.codes);
}

void q6_k(Bytes from, Bytes, QuantBlock& out) {
  unpack<256, 4, 64>(from, out.codes);
  unpack<256, 2, 32, 4>(from + 128, out.codes);
  std::memcpy(out.scales, from + 192, 16);
  out.d = read<uint16_t>(from + 208);
}

void iq4_xs(Bytes from, Bytes, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  unpack<8, 4, 1>(from + 4, out.scales);
  unpack<8, 2, 1, 4>(from + 2, out.scales);
  for (int i = 0; i < 8; ++i) out.scales[i] -= 32;
  unpack<256, 4, 16>(from + 8, out.codes);
}

// The rest look up points of 8 or 4 magnitudes. Their factors are odd, and stored as halves.

int8_t odd(uint32_t half) { return int8_t(2 * half + 1); }
uint8_t with_parity(uint32_t signs) { return uint8_t((signs & 127) | __builtin_parity(signs & 127) << 7); }

template <int kCount> void odd_nibbles(Bytes from, QuantBlock& out) {
  for (int i = 0; i < kCount; ++i) out.scales[i] = odd(from[i / 2] >> i % 2 * 4 & 15);
}

// For the i-th eight weights.
void point(Bytes codebook, int index, uint8_t signs, int i, QuantBlock& out) {
  std::memcpy(out.codes + 8 * i, codebook + 8 * index, 8);
  set_bits(signs, 2, out.codes + 8 * i);
}

void two_points(Bytes codebook, int first, int second, uint8_t signs, int i, QuantBlock& out) {
  std::memcpy(out.codes + 8 * i, codebook + 4 * first, 4);
  std::memcpy(out.codes + 8 * i + 4, codebook + 4 * second, 4);
  set_bits(signs, 3, out.codes + 8 * i);
}

void iq3_s(Bytes from, Bytes codebook, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  const auto index = [&](int n) { return from[2 + n] | (from[66 + n / 8] >> n % 8 & 1) << 8; };
  for (int i = 0; i < 32; ++i) two_points(codebook, index(2 * i), index(2 * i + 1), from[74 + i], i, out);
  odd_nibbles<8>(from + 106, out);
}

void iq3_xxs(Bytes from, Bytes codebook, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i) {
    const uint32_t word = read<uint32_t>(from + 66 + i / 4 * 4);
    two_points(codebook, from[2 + 2 * i], from[3 + 2 * i], with_parity(word >> i % 4 * 7), i, out);
    out.scales[i / 4] = odd(word >> 28);
  }
}

void iq2_s(Bytes from, Bytes codebook, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i)
    point(codebook, from[2 + i] | (from[66 + i / 4] >> i % 4 * 2 & 3) << 8, from[34 + i], i, out);
  odd_nibbles<16>(from + 74, out);
}

void iq2_xs(Bytes from, Bytes codebook, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i) {
    const uint16_t word = read<uint16_t>(from + 2 + 2 * i);
    point(codebook, word & 511, with_parity(word >> 9), i, out);
  }
  odd_nibbles<16>(from + 66, out);
}

void iq2_xxs(Bytes from, Bytes codebook, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i) {
    Bytes group = from + 2 + i / 4 * 8;
    const uint32_t word = read<uint32_t>(group + 4);
    point(codebook, group[i % 4], with_parity(word >> i % 4 * 7), i, out);
    out.scales[i / 4] = odd(word >> 28);
  }
}

void iq1_m(Bytes from, Bytes codebook, QuantBlock& out) {
  for (int i = 0; i < 32; ++i) {
    const int nibble = from[32 + i / 2] >> i % 2 * 4;
    point(codebook, from[i] | (nibble & 7) << 8, nibble & 8 ? 255 : 0, i, out);
  }
  out.d = 0;
  for (int i = 0; i < 4; ++i) {  // each word has four factors, and a nibble of `d`
    const uint16_t word = read<uint16_t>(from + 48 + 2 * i);
    for (int j = 0; j < 4; ++j) out.scales[4 * i + j] = odd(word >> 3 * j & 7);
    out.d |= word >> 12 << 4 * i;
  }
}

void iq1_s(Bytes from, Bytes codebook, QuantBlock& out) {
  out.d = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i) {
    const uint16_t word = read<uint16_t>(from + 34 + i / 4 * 2);
    point(codebook, from[2 + i] | (word >> i % 4 * 3 & 7) << 8, word >> 15 ? 255 : 0, i, out);
    out.scales[i / 4] = odd(word >> 12 & 7);
  }
}

// In the order of the formats, from Q8_0 on.
// clang-format off
constexpr BlockDecoder kDecoders[] = {
    {34, q8_0}, {18, nibbles<4, false>}, {20, nibbles<4, true>}, {22, nibbles<5, false>}, {24, nibbles<5, true>},
    {84, q2_k}, {110, q3_k}, {144, q4_or_5_k<4>}, {176, q4_or_5_k<5>}, {210, q6_k},
    {18, nibbles<4, false>}, {136, iq4_xs}, {17, mxfp4},
    {110, iq3_s, 512 * 4}, {98, iq3_xxs, 256 * 4},
    {82, iq2_s, 1024 * 8}, {74, iq2_xs, 512 * 8}, {66, iq2_xxs, 256 * 8},
    {56, iq1_m, 2048 * 8}, {50, iq1_s, 2048 * 8}, {18, in_order<2>}, {18, in_order<1>},
};
// clang-format on
static_assert(int(Format::q8_0) + sizeof kDecoders / sizeof *kDecoders == kFormatCount);

float from_half(uint16_t half) {
  const int exponent = half >> 10 & 31, mantissa = half & 1023;
  const float size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                     : exponent     ? std::ldexp(float(1024 + mantissa), exponent - 25)
                                    : std::ldexp(float(mantissa), -24);
  return half >> 15 ? -size : size;
}

}  // namespace

const BlockDecoder& block_decoder(Format format) {
  require(has_blocks(format), "the format is none of GGUF's quantised types");
  return kDecoders[int(format) - int(Format::q8_0)];
}

void dequantise(const QuantBlock& block, const BlockLayout& layout, float* out) {
  const float d = layout.power_of_two ? std::ldexp(1.f, block.d - 128) : from_half(block.d) * layout.unit;
  const float block_min = layout.has_min ? from_half(block.min) : 0;
  const bool has_factors = layout.group < layout.block;
  for (int group = 0; group < layout.block / layout.group; ++group) {
    const float scale = has_factors ? d * block.scales[group] : d;
    const float min = has_factors && layout.has_min ? block_min * block.mins[group] : block_min;
    for (int i = group * layout.group; i < (group + 1) * layout.group; ++i) {
      const int level = layout.table ? layout.table.of[block.codes[i] & 15] : block.codes[i] - layout.zero_point;
      out[i] = layout.has_min ? scale * level + min : scale * level;
    }
  }
}

}  // namespace forerun
