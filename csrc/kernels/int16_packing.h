// Weights and activations as 16-bit integers, with one scale for each block of inputs.
//
// A scale bounds its block's Euclidean norm, and so, by the Cauchy-Schwarz inequality, a dot product fits 32 bits. The
// weights' scale is a power of two. So a bfloat16 weight is rounded only if it is far smaller than its neighbours.
//
// A strip is a list of blocks. Each has 32 bfloat16 scales, and then rows as in row_dot.h, with two inputs in a word.
// Where weights have 8 significant bits, as bfloat16 has, int16_compressed holds the same integers in 12 bits: a byte,
// times a signed power of two that has a code of 4 bits. Four rows then take two of bytes and one of codes.
#pragma once

#include "row_dot.h"
#include "tiles.h"

namespace forerun::FORERUN_ISA {

constexpr int kInt16Outputs = kRowBytes / 4;  // of a strip
constexpr int kGroupWords = kQuantGroup / 2;
constexpr int kInt16Groups = 8;  // in a block. A row's last block may have fewer
constexpr int kInt16ScaleBytes = 2 * kInt16Outputs;
// The product of the norms is below 2^31, even after rounding has added 8 to each. A weight plus an activation fits
// 16 bits, for Winograd's inner product.
constexpr float kWeightNorm = 32768, kActivationNorm = 65000, kWeightLimit = 256 * 32,
                kActivationLimit = 32767 - kWeightLimit;
constexpr ByteTable kPowers = {{1, 2, 4, 8, 16, 32, 64, 0, 255, 254, 252, 248, 240, 224, 192, 0}};

template <Format format> constexpr int kInt16GroupBytes = (format == Format::int16 ? 16 : 12) * kRowBytes;
template <Format format> constexpr int kInt16BlockBytes = kInt16ScaleBytes + kInt16Groups * kInt16GroupBytes<format>;

template <Format format> size_t int16_strip_bytes(int inputs) {
  const size_t groups = ceil_div(inputs, kQuantGroup);
  return ceil_div(groups, kInt16Groups) * kInt16ScaleBytes + groups * kInt16GroupBytes<format>;
}

struct Int16Scale {
  float scale;
  uint32_t start;  // of the sums, if the row is one of Winograd's: its term, negated
};

// A tile has words [groups, rows, kGroupWords], and then scales [blocks, rows].
inline size_t int16_activation_bytes(int inputs) {
  const size_t groups = ceil_div(inputs, kQuantGroup);
  return 4 * groups * kGroupWords + ceil_div(groups, kInt16Groups) * sizeof(Int16Scale);
}

// One block of a row, as floats.
struct Int16Block {
  static constexpr int kGroupVectors = kQuantGroup / kLanes;

  Vec parts[kInt16Groups * kGroupVectors];
  int groups;

  FORERUN_INLINE Int16Block(const void* row, Format format, int first, int length)
      : groups(min(kInt16Groups, ceil_div(length - first, kQuantGroup))) {
    for (int g = 0; g < groups; ++g) {
      const Group group(row, format, first + g * kQuantGroup, length);
      FORERUN_UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v) parts[g * kGroupVectors + v] = group.parts[v];
    }
  }

  // The least scale that keeps each number within `limit`, and their norm within `norm`. NaN unless all are finite.
  FORERUN_INLINE float least_scale(float limit, float norm) const {
    Vec largest[2] = {}, squares[2] = {};
    for (int i = 0; i < groups * kGroupVectors; i += 2)
      FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) largest[v] = max(largest[v], abs(parts[i + v]));
    const float most = reduce_max(max(largest[0], largest[1])), unit = inverse(most);  // keeps the squares in range
    for (int i = 0; i < groups * kGroupVectors; i += 2)
      FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v)
        squares[v] = madd(parts[i + v] * unit, parts[i + v] * unit, squares[v]);
    return most * max(1 / limit, __builtin_sqrtf(reduce_sum(squares[0] + squares[1])) / norm);
  }

  // Writes half_of(multiples) for one group's nearest multiples of the scale. A scale of NaN spoils the sums by itself.
  template <class Half> FORERUN_INLINE void round(int g, float scale, void* out, Half half_of) const {
    FORERUN_UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v) {
      const Vec multiples = scale == scale ? round_nearest(parts[g * kGroupVectors + v] * inverse(scale)) : Vec{};
      write(static_cast<VecU16*>(out) + v, __builtin_convertvector(half_of(multiples), VecU16));
    }
  }
};

constexpr auto kAsInteger = [](Vec x) FORERUN_INLINE_LAMBDA { return __builtin_convertvector(x, VecI32); };

// The byte, and above it the code.
constexpr auto kAsByteAndCode = [](Vec x) FORERUN_INLINE_LAMBDA {
  const VecU32 power = (VecU32(max(abs(x), splat(128))) >> 23) - (127 + 7);
  return kAsInteger(Vec(VecU32(abs(x)) - (power << 23))) | VecI32((power | VecU32(x) >> 31 << 3) << 8);
};

inline void pack_int16_activations(const MatmulArgs& args, int row, const float* x, Columns columns) {
  static_assert(Columns::kStep == kInt16Groups * kQuantGroup);
  const Tiling<Format::int16> tiling(args.rows);
  const int inputs = args.weights.inputs, tile = tiling.tile_of(row);
  const int first_row = tiling.first_row(tile), height = tiling.height(tile);
  auto* words = reinterpret_cast<int32_t*>(args.packed_x + first_row * int16_activation_bytes(inputs));
  auto* scales = reinterpret_cast<Int16Scale*>(words + size_t(ceil_div(inputs, kQuantGroup)) * height * kGroupWords);
  scales += size_t(columns.first / Columns::kStep) * height + (row - first_row);
  words += (size_t(columns.first / kQuantGroup) * height + (row - first_row)) * kGroupWords;
  for (int first = columns.first; first < columns.end; first += Columns::kStep, scales += height) {
    const Int16Block block(x, Format::float32, first, inputs);
    const float scale = block.least_scale(kActivationLimit, kActivationNorm);
    VecU32 terms{};
    for (int g = 0; g < block.groups; ++g, words += height * kGroupWords) {
      block.round(g, scale, words, kAsInteger);
      if constexpr (kHasWinograd) terms += winograd_row_terms<KVFormat::int16>(read<VecI32>(words));
    }
    write(scales, Int16Scale{scale, 0 - sum_of_terms(terms)});
  }
}

template <Format format> FORERUN_INLINE std::byte* int16_strip_of(const PackedMatrix& weights, int output) {
  return weights.data + output / kInt16Outputs * int16_strip_bytes<format>(weights.inputs);
}

template <Format format>
void pack_int16_row(const PackedMatrix& weights, int output, const void* source, Format source_format) {
  std::byte* at = int16_strip_of<format>(weights, output);
  const int column = output % kInt16Outputs;
  for (int first = 0; first < weights.inputs; first += kInt16Groups * kQuantGroup, at += kInt16BlockBytes<format>) {
    const Int16Block block(source, source_format, first, weights.inputs);
    const float least = block.least_scale(kWeightLimit, kWeightNorm);
    const uint32_t next_power = least == least ? (read<uint32_t>(&least) & 0x7f800000u) + 0x800000u : 0x7fc00000u;
    write(at + 2 * column, uint16_t(next_power >> 16));
    std::byte* to = at + kInt16ScaleBytes + 4 * column;
    for (int g = 0; g < block.groups; ++g) {
      uint32_t words[kGroupWords];
      if constexpr (format == Format::int16) {
        block.round(g, read<float>(&next_power), words, kAsInteger);
        FORERUN_UNROLLED_FOR (int row = 0; row < kGroupWords; ++row, to += kRowBytes) write(to, words[row]);
      } else {
        block.round(g, read<float>(&next_power), words, kAsByteAndCode);
        FORERUN_UNROLLED_FOR (const uint32_t* four = words; four < words + kGroupWords;
                              four += 4, to += 3 * kRowBytes) {
          constexpr uint32_t kLow = 0x00ff00ff;
          const auto codes = [&](int i) { return (four[i] >> 8 & kLow) | (four[i + 1] & ~kLow); };
          write(to, (four[0] & kLow) | (four[1] & kLow) << 8);
          write(to + kRowBytes, (four[2] & kLow) | (four[3] & kLow) << 8);
          write(to + 2 * kRowBytes, codes(0) | codes(2) << 4);
        }
      }
    }
  }
}

// Each half of a word has a byte for two rows, and so has `codes`.
FORERUN_INLINE void decompress_two(VecU32 bytes, VecU32 codes, VecI32& first, VecI32& second) {
  const VecU32 powers = look_up(kPowers, codes & kLowNibbles);
#if defined(FORERUN_AVX512) || defined(FORERUN_AVX2)
  first = VecI32(madd_bytes(VecI32(bytes), VecI32(powers & 0x00ff00ffu)));
  second = VecI32(madd_bytes(VecI32(bytes), VecI32(powers & 0xff00ff00u)));
#else
  first = VecI32(VecI16(bytes & 0x00ff00ffu) * (VecI16(powers << 8 & 0xff00ff00u) >> 8));
  second = VecI32(VecI16(bytes >> 8 & 0x00ff00ffu) * (VecI16(powers) >> 8));
#endif
}

// Four rows from three, for one vector of outputs.
FORERUN_INLINE void decompress_four(const std::byte* from, VecI32* rows) {
  const VecU32 codes = read<VecU32>(from + 2 * kRowBytes);
  decompress_two(read<VecU32>(from), codes, rows[0], rows[1]);
  decompress_two(read<VecU32>(from + kRowBytes), codes >> 4, rows[2], rows[3]);
}

template <Format format> FORERUN_INLINE void read_four(const std::byte* from, VecI32* rows) {
  if constexpr (format == Format::int16_compressed) decompress_four(from, rows);
  else
    FORERUN_UNROLLED_FOR (int row = 0; row < 4; ++row) rows[row] = read<VecI32>(from + row * kRowBytes);
}

template <Format format> void unpack_int16_row(const PackedMatrix& weights, int output, float* out) {
  const std::byte* strip = int16_strip_of<format>(weights, output);
  const int column = output % kInt16Outputs, lane = column % kLanes;
  for (int first = 0; first < weights.inputs; first += 8) {
    const std::byte* block = strip + size_t(first / (kInt16Groups * kQuantGroup)) * kInt16BlockBytes<format>;
    const std::byte* from = block + kInt16ScaleBytes + 4 * (column - lane) +
                            first % (kInt16Groups * kQuantGroup) * kInt16GroupBytes<format> / kQuantGroup;
    VecI32 rows[4];
    read_four<format>(from, rows);
    const float scale = widen_one<Format::bfloat16>(block + 2 * column);
    for (int k = 0; k < min(8, weights.inputs - first); ++k)
      out[first + k] = int16_t(rows[k / 2][lane] >> k % 2 * 16) * scale;
  }
}

// Whether each weight of a row is a bfloat16, whatever it is stored in.
inline bool can_compress_row(const void* source, Format source_format, int inputs) {
  VecU32 bits{};
  for (int first = 0; first < inputs; first += kQuantGroup)
    for (Vec part : Group(source, source_format, first, inputs).parts) bits |= VecU32(part);
  return reduce_max(to_floats(VecI32(bits & 0xffffu))) == 0;
}

}  // namespace forerun::FORERUN_ISA
