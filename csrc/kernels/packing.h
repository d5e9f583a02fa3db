// How weights and activations are laid out for the matrix products.
//
// A panel holds kPair outputs, input by input, so a product reads memory in a straight line and
// each output is one sequential sum. Both dimensions are padded with zeros.
#pragma once

#include "elementary.h"

namespace forerun::FORERUN_ISA {

constexpr int kBlock = 16;  // float activations are staged in blocks of this many inputs
// With narrow vectors, few rows make too few independent sums to keep up with memory, so they take several panels.
constexpr int kStripPanels = 16 / kLanes;

// An int8 panel is a list of these.
struct WeightGroup {
  int8_t values[kQuantGroup / 4][kPair][4];
  uint16_t scales[kPair];  // bfloat16, interleaved
};

struct ActivationGroup {
  int8_t values[kQuantGroup];
  float scale;
  int32_t correction;  // cancels kWeightBias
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
  if (format == Format::int8) return blocks_of(inputs, kQuantGroup) * sizeof(WeightGroup);
  return size_t(blocks_of(inputs, kBlock)) * kBlock * kPair * (format == Format::float32 ? 4 : 2);
}

inline int strip_panels(Format format) { return format == Format::int8 ? 1 : kStripPanels; }
inline int strip_outputs(Format format) { return strip_panels(format) * kPair; }
inline size_t strip_bytes(Format format, int inputs) { return strip_panels(format) * panel_bytes(format, inputs); }

inline size_t staged_row_bytes(Format format, int inputs) {
  if (format == Format::int8) return blocks_of(inputs, kQuantGroup) * sizeof(ActivationGroup);
  return size_t(blocks_of(inputs, kBlock)) * kBlock * sizeof(float);
}

inline std::byte* panel_of(const Packed& weights, int output) {
  return weights.data + output / kPair * panel_bytes(weights.format, weights.inputs);
}

// One group of a row, as floats.
struct Group {
  Vec parts[kQuantGroup / kLanes];

  FORERUN_INLINE Group(const void* row, Format format, int first, int length) {
    const size_t size = format == Format::float32 ? 4 : 2;
    const std::byte* from = static_cast<const std::byte*>(row) + first * size;
    std::byte padded[kQuantGroup * 4];
    if (length - first < kQuantGroup) {
      std::memset(padded, 0, sizeof padded);
      std::memcpy(padded, from, (length - first) * size);
      from = padded;
    }
    for (Vec& part : parts) {
      part = format == Format::float32   ? widen<Format::float32>(from)
             : format == Format::float16 ? widen<Format::float16>(from)
                                         : widen<Format::bfloat16>(from);
      from += kLanes * size;
    }
  }

  FORERUN_INLINE float scale() const {
    Vec largest{}, poison{};  // x * 0 is NaN unless x is finite: quantising must not hide a fault
    for (Vec part : parts) {
      largest = greater(largest, magnitude(part));
      poison += part * 0.f;
    }
    return lane_max(largest) / 127 + lane_sum(poison);
  }

  // Returns the sum of the bytes.
  FORERUN_INLINE int quantise(float scale, int8_t* out) const {
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    Vec sums{};
    for (Vec part : parts) {
      const Bytes bytes = __builtin_convertvector(Ints(Bits(part * inverse + kRounder)), Bytes);
      write(out, bytes);
      sums += to_floats(__builtin_convertvector(bytes, Ints));
      out += kLanes;
    }
    return int(lane_sum(sums));
  }
};

inline void pack_output(const Packed& weights, int output, const void* source, Format source_format) {
  std::byte* panel = panel_of(weights, output);
  const int column = output % kPair;
  if (weights.format == Format::int8) {
    for (int first = 0; first < weights.inputs; first += kQuantGroup) {
      const Group group(source, source_format, first, weights.inputs);
      const float exact_scale = group.scale();
      const uint32_t scale = (read<uint32_t>(&exact_scale) + 0xffffu) & 0xffff0000u;  // up, so 127 bounds all
      int8_t values[kQuantGroup];
      group.quantise(read<float>(&scale), values);
      WeightGroup& packed = reinterpret_cast<WeightGroup*>(panel)[first / kQuantGroup];
      packed.scales[interleaved(column)] = uint16_t(scale >> 16);
      for (int k = 0; k < kQuantGroup; k += 4)
        write(packed.values[k / 4][column], read<uint32_t>(values + k) ^ 0x01010101u * kWeightBias);
    }
    return;
  }
  auto scatter = [&](auto* to) {
    const std::byte* from = static_cast<const std::byte*>(source);
    for (size_t k = 0; k < size_t(weights.inputs); ++k) std::memcpy(to + k * kPair, from + k * sizeof *to, sizeof *to);
  };
  if (weights.format == Format::float32) scatter(reinterpret_cast<float*>(panel) + column);
  else scatter(reinterpret_cast<uint16_t*>(panel) + (weights.format == Format::bfloat16 ? interleaved(column) : column));
}

// Reads one output's weights back, so that tied embeddings are stored once.
inline void unpack_output(const Packed& weights, int output, float* out) {
  const std::byte* panel = panel_of(weights, output);
  const int column = output % kPair;
  const auto* halves = reinterpret_cast<const uint16_t*>(panel);
  auto from_bfloat16 = [](uint32_t bits) { return bits <<= 16, read<float>(&bits); };
  for (size_t k = 0; k < size_t(weights.inputs); ++k) {
    if (weights.format == Format::int8) {
      const WeightGroup& group = reinterpret_cast<const WeightGroup*>(panel)[k / kQuantGroup];
      const int8_t value = int8_t(group.values[k % kQuantGroup / 4][column][k % 4] ^ kWeightBias);
      out[k] = value * from_bfloat16(group.scales[interleaved(column)]);
    } else if (weights.format == Format::bfloat16) {
      out[k] = from_bfloat16(halves[k * kPair + interleaved(column)]);
    } else if (weights.format == Format::float16) {
      out[k] = from_halves(Shorts{halves[k * kPair + column]})[0];
    } else {
      out[k] = reinterpret_cast<const float*>(panel)[k * kPair + column];
    }
  }
}

}  // namespace forerun::FORERUN_ISA
