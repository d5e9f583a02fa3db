// How weights and activations are laid out for matmul.
//
// A panel holds kTileWidth outputs, input by input, so a matmul reads memory sequentially and
// each output is one sequential sum. Both dimensions are padded with zeros. A quantised panel is a list of blocks.
#pragma once

#include "block_traits.h"

namespace forerun::FORERUN_ISA {

constexpr int kBlock = 16;  // float activations are packed in blocks of this many
// With narrow vectors, few rows make too few independent sums to keep up with memory, so they take several panels.
template <Format format> constexpr int kStripPanels = is_quantised(format) ? 2 : 16 / kLanes;

template <Format format> using WeightBlock = typename QuantTraits<format>::Weights;
template <Format format> using DotOf = typename QuantTraits<format>::Dot;
template <Format format> using ActivationGroup = typename DotOf<format>::Activations;

template <Format format> FORERUN_INLINE int blocks_of(int inputs) {
  return ceil_div(inputs, kQuantGroup * QuantTraits<format>::kGroups);
}

template <Format format> FORERUN_INLINE size_t panel_bytes(int inputs) {
  if constexpr (is_quantised(format)) return blocks_of<format>(inputs) * sizeof(WeightBlock<format>);
  else return size_t(ceil_div(inputs, kBlock)) * kBlock * kTileWidth * kBytes<format>;
}

template <Format format> size_t strip_bytes(int inputs) { return kStripPanels<format> * panel_bytes<format>(inputs); }

template <Format format> size_t activation_row_bytes(int inputs) {
  if constexpr (is_quantised(format)) return ceil_div(inputs, kQuantGroup) * sizeof(ActivationGroup<format>);
  else return size_t(ceil_div(inputs, kBlock)) * kBlock * sizeof(float);
}

template <Format format> FORERUN_INLINE std::byte* panel_of(const PackedMatrix& weights, int output) {
  return weights.data + output / kTileWidth * panel_bytes<format>(weights.inputs);
}

// Where a weight in floating point lies in its panel, in bytes.
template <Format format> FORERUN_INLINE size_t panel_offset(int column, size_t input) {
  return (input * kTileWidth + (format == Format::bfloat16 ? interleaved(column) : column)) * kBytes<format>;
}

template <Format format> void pack_float_row(const PackedMatrix& weights, int output, const void* source, Format) {
  std::byte* panel = panel_of<format>(weights, output);
  const auto* from = static_cast<const std::byte*>(source);
  for (size_t k = 0, inputs = weights.inputs; k < inputs; ++k, from += kBytes<format>)
    std::memcpy(panel + panel_offset<format>(output % kTileWidth, k), from, kBytes<format>);
}

template <Format format>
void quantise_row(const void* source, Format source_format, int inputs, const QuantisedRow& out) {
  for (int g = 0; g < ceil_div(inputs, kQuantGroup); ++g) {
    const Group group(source, source_format, g * kQuantGroup, inputs);
    QuantTraits<format>::quantise(group, out.quants + g * kQuantGroup, out.scales[g], out.zero_points[g]);
  }
}

template <Format format> void pack_quantised_row(const PackedMatrix& weights, int output, const QuantisedRow& row) {
  auto* groups = reinterpret_cast<WeightBlock<format>*>(panel_of<format>(weights, output));
  const int column = output % kTileWidth;
  for (int g = 0; g < ceil_div(weights.inputs, kQuantGroup); ++g)
    QuantTraits<format>::pack(row.quants + g * kQuantGroup, row.scales[g], row.zero_points[g], column, groups[g]);
}

template <Format format> void pack_block(const PackedMatrix& weights, int output, int index, const QuantBlock& block) {
  auto* blocks = reinterpret_cast<WeightBlock<format>*>(panel_of<format>(weights, output));
  QuantTraits<format>::pack(block, output % kTileWidth, blocks[index]);
}

// Reads one output's weights back, so that tied embeddings are stored once.
template <Format format> void unpack_row(const PackedMatrix& weights, int output, float* out) {
  const std::byte* panel = panel_of<format>(weights, output);
  const int column = output % kTileWidth;
  if constexpr (is_quantised(format)) {
    constexpr int kGroups = QuantTraits<format>::kGroups;
    const auto* blocks = reinterpret_cast<const WeightBlock<format>*>(panel);
    for (int g = 0; g < ceil_div(weights.inputs, kQuantGroup); ++g) {
      float group[kQuantGroup];
      QuantTraits<format>::unpack(blocks[g / kGroups], g % kGroups, column, group);
      std::memcpy(out + g * kQuantGroup, group, sizeof(float) * min(kQuantGroup, weights.inputs - g * kQuantGroup));
    }
  } else {
    for (int k = 0; k < weights.inputs; ++k) out[k] = widen_one<format>(panel + panel_offset<format>(column, k));
  }
}

}  // namespace forerun::FORERUN_ISA
