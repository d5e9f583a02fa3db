// How weights and activations are laid out for the matrix products.
//
// A panel holds kPair outputs, input by input, so a product reads memory in a straight line and
// each output is one sequential sum. Both dimensions are padded with zeros.
#pragma once

#include "quantise.h"
#include "bf16_pairs.h"

namespace forerun::FORERUN_ISA {

constexpr int kBlock = 16;  // float activations are staged in blocks of this many words
// With narrow vectors, few rows make too few independent sums to keep up with memory, so they take several panels.
constexpr int kStripPanels = 16 / kLanes;

// A quantised panel is a list of groups. Each word holds several inputs of one output.
struct ByteWeights {
  uint32_t words[kQuantGroup / 4][kPair];  // four signed bytes, with kWeightBias flipped
  uint16_t scales[kPair];                  // bfloat16, interleaved
};

struct NibbleWeights {
  uint32_t words[kQuantGroup / 8][kPair];  // four inputs in the low halves of the bytes, and the next four in the high
  uint16_t scales[kPair];                  // float16
  uint8_t zeros[kPair];
};

struct ByteActivations {
  int32_t words[kQuantGroup / 4][kByteSteps];
  float scale;
  int32_t correction;  // cancels kWeightBias
};

struct NibbleActivations {
  int32_t words[kQuantGroup / 4];
  float scale;
  float negated_sum;  // cancels the weights' zero
};

// bfloat16 outputs n and n + kLanes share a 32-bit word, so a shift and a mask widen them.
FORERUN_INLINE int interleaved(int column) { return column % kLanes * 2 + column / kLanes; }

template <Format format> FORERUN_INLINE void widen_pair(const void* from, Vec& low, Vec& high) {
  if constexpr (format == Format::bfloat16) {
    const Bits words = read<Bits>(from);
    low = Vec(words << 16);
    high = Vec(words & 0xffff0000u);
  } else {
    low = widen<format>(from);
    high = widen<format>(static_cast<const std::byte*>(from) + kLanes * kBytes<format>);
  }
}

inline size_t panel_bytes(Format format, int inputs) {
  if (is_quantised(format)) return blocks_of(inputs, kQuantGroup) * (format == Format::int8 ? sizeof(ByteWeights) : sizeof(NibbleWeights));
  return size_t(blocks_of(words_of(format, inputs), kBlock)) * kBlock * kPair * (format == Format::float32 || has_twins(format) ? 4 : 2);
}

inline int strip_panels(Format format) { return is_quantised(format) ? 2 : kStripPanels; }
inline int strip_outputs(Format format) { return strip_panels(format) * kPair; }
inline size_t strip_bytes(Format format, int inputs) { return strip_panels(format) * panel_bytes(format, inputs); }

inline size_t staged_row_bytes(Format format, int inputs) {
  if (is_quantised(format)) return blocks_of(inputs, kQuantGroup) * (format == Format::int8 ? sizeof(ByteActivations) : sizeof(NibbleActivations));
  return size_t(blocks_of(words_of(format, inputs), kBlock)) * kBlock * sizeof(float);
}

inline std::byte* panel_of(const Packed& weights, int output) {
  return weights.data + output / kPair * panel_bytes(weights.format, weights.inputs);
}

// Where a weight in floating point lies in its panel, in numbers.
FORERUN_INLINE size_t place_of(Format format, int column, size_t input) {
  if (has_twins(format)) return (input / 2 * kPair + column) * 2 + input % 2;
  return input * kPair + (format == Format::bfloat16 ? interleaved(column) : column);
}

inline void pack_codes(const Packed& weights, int output, const Codes& given) {
  const int column = output % kPair;
  for (int group = 0; group < blocks_of(weights.inputs, kQuantGroup); ++group) {
    auto word = [&](int index) { return read<uint32_t>(given.codes + group * kQuantGroup + 4 * index); };
    if (weights.format == Format::int8) {
      ByteWeights& packed = reinterpret_cast<ByteWeights*>(panel_of(weights, output))[group];
      packed.scales[interleaved(column)] = uint16_t(read<uint32_t>(given.scales + group) >> 16);
      for (int k = 0; k < kQuantGroup / 4; ++k) packed.words[k][column] = word(k) ^ 0x80808080u ^ kWeightBias;
    } else {
      NibbleWeights& packed = reinterpret_cast<NibbleWeights*>(panel_of(weights, output))[group];
      packed.scales[column] = to_halves(splat(given.scales[group]))[0], packed.zeros[column] = given.zeros[group];
      for (int k = 0; k < kQuantGroup / 8; ++k) packed.words[k][column] = (word(2 * k) & kNibbles) | (word(2 * k + 1) & kNibbles) << 4;
    }
  }
}

inline void pack_output(const Packed& weights, int output, const void* source) {
  std::byte* panel = panel_of(weights, output);
  const int column = output % kPair;
  auto scatter = [=](auto* to) {
    const std::byte* from = static_cast<const std::byte*>(source);
    for (size_t k = 0; k < size_t(weights.inputs); ++k) std::memcpy(to + place_of(weights.format, column, k), from + k * sizeof *to, sizeof *to);
  };
  if (weights.format == Format::float32) scatter(reinterpret_cast<float*>(panel));
  else scatter(reinterpret_cast<uint16_t*>(panel));
}

// Reads one output's weights back, so that tied embeddings are stored once.
inline void unpack_output(const Packed& weights, int output, float* out) {
  const std::byte* panel = panel_of(weights, output);
  const int column = output % kPair;
  const auto* halves = reinterpret_cast<const uint16_t*>(panel);
  auto from_bfloat16 = [](uint32_t bits) { return bits <<= 16, read<float>(&bits); };
  for (size_t k = 0; k < size_t(weights.inputs); ++k) {
    if (weights.format == Format::int8) {
      const ByteWeights& group = reinterpret_cast<const ByteWeights*>(panel)[k / kQuantGroup];
      const int8_t value = int8_t((group.words[k % kQuantGroup / 4][column] ^ kWeightBias) >> k % 4 * 8);
      out[k] = value * from_bfloat16(group.scales[interleaved(column)]);
    } else if (weights.format == Format::int4) {
      const NibbleWeights& group = reinterpret_cast<const NibbleWeights*>(panel)[k / kQuantGroup];
      const int code = group.words[k % kQuantGroup / 8][column] >> (k % 4 * 8 + k % 8 / 4 * 4) & 15;
      out[k] = (code - group.zeros[column]) * from_halves(Shorts{group.scales[column]})[0];
    } else if (weights.format == Format::bfloat16) {
      out[k] = from_bfloat16(halves[place_of(Format::bfloat16, column, k)]);
    } else if (weights.format == Format::float16) {
      out[k] = from_halves(Shorts{halves[place_of(Format::float16, column, k)]})[0];
    } else {
      out[k] = reinterpret_cast<const float*>(panel)[place_of(Format::float32, column, k)];
    }
  }
}

}  // namespace forerun::FORERUN_ISA
