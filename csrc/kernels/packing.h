// How weights and activations are laid out for matmul.
//
// A panel holds kTileWidth outputs, input by input, so a matmul reads memory sequentially and
// each output is one sequential sum. Both dimensions are padded with zeros.
#pragma once

#include "quantise.h"
#include "bf16_pairs.h"

namespace forerun::FORERUN_ISA {

constexpr int kBlock = 16;  // float activations are packed in blocks of this many words
// With narrow vectors, few rows make too few independent sums to keep up with memory, so they take several panels.
constexpr int kStripPanels = 16 / kLanes;

// A quantised panel is a list of groups. Each word holds several inputs of one output.
struct Int8Weights {
  uint32_t words[kQuantGroup / 4][kTileWidth];  // four signed bytes, with kWeightBias flipped
  uint16_t scales[kTileWidth];                  // bfloat16, interleaved
};

struct Int4Weights {
  uint32_t words[kQuantGroup / 8][kTileWidth];  // four inputs in the low halves of the bytes, and the next four in the high
  uint16_t scales[kTileWidth];                  // float16
  uint8_t zero_points[kTileWidth];
};

struct Int8Activations {
  int32_t words[kQuantGroup / 4][kInt8Steps];
  float scale;
  int32_t correction;  // cancels kWeightBias
};

struct Int4Activations {
  int32_t words[kQuantGroup / 4];
  float scale;
  float negated_sum;  // cancels the weights' zero point
};

// bfloat16 outputs n and n + kLanes share a 32-bit word, so a shift and a mask widen them.
FORERUN_INLINE int interleaved(int column) { return column % kLanes * 2 + column / kLanes; }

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

inline size_t panel_bytes(Format format, int inputs) {
  if (is_quantised(format)) return ceil_div(inputs, kQuantGroup) * (format == Format::int8 ? sizeof(Int8Weights) : sizeof(Int4Weights));
  return size_t(ceil_div(activation_words(format, inputs), kBlock)) * kBlock * kTileWidth * (format == Format::float32 || uses_bf16_pairs(format) ? 4 : 2);
}

inline int strip_panels(Format format) { return is_quantised(format) ? 2 : kStripPanels; }
inline int strip_outputs(Format format) { return strip_panels(format) * kTileWidth; }
inline size_t strip_bytes(Format format, int inputs) { return strip_panels(format) * panel_bytes(format, inputs); }

inline size_t activation_row_bytes(Format format, int inputs) {
  if (is_quantised(format)) return ceil_div(inputs, kQuantGroup) * (format == Format::int8 ? sizeof(Int8Activations) : sizeof(Int4Activations));
  return size_t(ceil_div(activation_words(format, inputs), kBlock)) * kBlock * sizeof(float);
}

inline std::byte* panel_of(const PackedMatrix& weights, int output) {
  return weights.data + output / kTileWidth * panel_bytes(weights.format, weights.inputs);
}

// Where a weight in floating point lies in its panel, in elements.
FORERUN_INLINE size_t panel_index(Format format, int column, size_t input) {
  if (uses_bf16_pairs(format)) return (input / 2 * kTileWidth + column) * 2 + input % 2;
  return input * kTileWidth + (format == Format::bfloat16 ? interleaved(column) : column);
}

inline void pack_quantised_row(const PackedMatrix& weights, int output, const QuantisedRow& row) {
  const int column = output % kTileWidth;
  for (int group = 0; group < ceil_div(weights.inputs, kQuantGroup); ++group) {
    auto word = [&](int index) { return read<uint32_t>(row.quants + group * kQuantGroup + 4 * index); };
    if (weights.format == Format::int8) {
      Int8Weights& packed = reinterpret_cast<Int8Weights*>(panel_of(weights, output))[group];
      packed.scales[interleaved(column)] = uint16_t(read<uint32_t>(row.scales + group) >> 16);
      for (int k = 0; k < kQuantGroup / 4; ++k) packed.words[k][column] = word(k) ^ 0x80808080u ^ kWeightBias;
    } else {
      Int4Weights& packed = reinterpret_cast<Int4Weights*>(panel_of(weights, output))[group];
      packed.scales[column] = fp32_to_fp16(splat(row.scales[group]))[0], packed.zero_points[column] = row.zero_points[group];
      for (int k = 0; k < kQuantGroup / 8; ++k) packed.words[k][column] = (word(2 * k) & kLowNibbles) | (word(2 * k + 1) & kLowNibbles) << 4;
    }
  }
}

inline void pack_float_row(const PackedMatrix& weights, int output, const void* source) {
  std::byte* panel = panel_of(weights, output);
  const int column = output % kTileWidth;
  auto scatter = [=](auto* to) {
    const std::byte* from = static_cast<const std::byte*>(source);
    for (size_t k = 0; k < size_t(weights.inputs); ++k) std::memcpy(to + panel_index(weights.format, column, k), from + k * sizeof *to, sizeof *to);
  };
  if (weights.format == Format::float32) scatter(reinterpret_cast<float*>(panel));
  else scatter(reinterpret_cast<uint16_t*>(panel));
}

// Reads one output's weights back, so that tied embeddings are stored once.
inline void unpack_row(const PackedMatrix& weights, int output, float* out) {
  const std::byte* panel = panel_of(weights, output);
  const int column = output % kTileWidth;
  const auto* halves = reinterpret_cast<const uint16_t*>(panel);
  auto from_bfloat16 = [](uint32_t bits) { return bits <<= 16, read<float>(&bits); };
  for (size_t k = 0; k < size_t(weights.inputs); ++k) {
    if (weights.format == Format::int8) {
      const Int8Weights& group = reinterpret_cast<const Int8Weights*>(panel)[k / kQuantGroup];
      const int8_t value = int8_t((group.words[k % kQuantGroup / 4][column] ^ kWeightBias) >> k % 4 * 8);
      out[k] = value * from_bfloat16(group.scales[interleaved(column)]);
    } else if (weights.format == Format::int4) {
      const Int4Weights& group = reinterpret_cast<const Int4Weights*>(panel)[k / kQuantGroup];
      const int quant = group.words[k % kQuantGroup / 8][column] >> (k % 4 * 8 + k % 8 / 4 * 4) & 15;
      out[k] = (quant - group.zero_points[column]) * fp16_to_fp32(VecU16{group.scales[column]})[0];
    } else if (weights.format == Format::bfloat16) {
      out[k] = from_bfloat16(halves[panel_index(Format::bfloat16, column, k)]);
    } else if (weights.format == Format::float16) {
      out[k] = fp16_to_fp32(VecU16{halves[panel_index(Format::float16, column, k)]})[0];
    } else {
      out[k] = reinterpret_cast<const float*>(panel)[panel_index(Format::float32, column, k)];
    }
  }
}

}  // namespace forerun::FORERUN_ISA
