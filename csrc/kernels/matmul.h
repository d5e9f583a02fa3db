// Matmul for few rows: weights stream from memory once, while a tile of rows sits in registers.
#pragma once

#include "float_matmul.h"
#include "int16_matmul.h"
#include "quantised_matmul.h"

namespace forerun::FORERUN_ISA {

template <Format format> constexpr MatmulKernels make_matmul_kernels() {
  MatmulKernels kernels{};
  kernels.strip_outputs = kStripPanels<format> * kTileWidth;
  kernels.strip_bytes = strip_bytes<format>;
  kernels.activation_row_bytes = activation_row_bytes<format>;
  kernels.pack_activations = pack_activations<format>;
  kernels.most_slices = most_slices<format>;
  kernels.unpack_row = unpack_row<format>;
  if constexpr (is_quantised(format)) {
    kernels.matmul_strip = matmul_quantised_strip<format>;
    if constexpr (has_blocks(format)) {
      kernels.pack_block = pack_block<format>;
    } else {
      kernels.pack_quantised_row = pack_quantised_row<format>;
      kernels.quantise_row = quantise_row<format>;
    }
  } else {
    kernels.matmul_strip = matmul_float_strip<format>;
    kernels.pack_float_row = pack_float_row<format>;
  }
  return kernels;
}

template <Format format> constexpr MatmulKernels make_int16_kernels() {
  MatmulKernels kernels{};
  kernels.strip_outputs = kInt16Outputs;
  kernels.strip_bytes = int16_strip_bytes<format>;
  kernels.activation_row_bytes = int16_activation_bytes;
  kernels.pack_activations = pack_int16_activations;
  kernels.most_slices = int16_slices;
  kernels.matmul_strip = matmul_int16_strip<format>;
  kernels.unpack_row = unpack_int16_row<format>;
  kernels.pack_float_row = pack_int16_row<format>;
  if constexpr (format == Format::int16_compressed) kernels.can_compress_row = can_compress_row;
  return kernels;
}

template <> constexpr MatmulKernels make_matmul_kernels<Format::int16>() { return make_int16_kernels<Format::int16>(); }
template <> constexpr MatmulKernels make_matmul_kernels<Format::int16_compressed>() {
  return make_int16_kernels<Format::int16_compressed>();
}

// The one dispatch on a matrix's format. It tries each of kFormats, from number n on.
template <int n = 0> const MatmulKernels& matmul_kernels(Format format) {
  static constexpr MatmulKernels kernels = make_matmul_kernels<Format(n)>();
  if constexpr (n + 1 < kFormatCount)
    if (format != Format(n)) return matmul_kernels<n + 1>(format);
  return kernels;
}

}  // namespace forerun::FORERUN_ISA
