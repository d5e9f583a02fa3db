// Matmul for few rows: weights stream from memory once, while a tile of rows sits in registers.
#pragma once

#include "compressed_matmul.h"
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

template <> constexpr MatmulKernels make_matmul_kernels<Format::bfloat16_compressed>() {
  MatmulKernels kernels = make_matmul_kernels<Format::bfloat16>();
  kernels.pack_float_row = nullptr;
#if defined(FORERUN_COMPRESSES)
  kernels.strip_bytes = compressed_strip_bytes;
  kernels.matmul_strip = matmul_compressed_strip<>;
  kernels.unpack_row = unpack_compressed_row;
  kernels.compress_panel = compress_panel;
#endif
  return kernels;
}

// The one dispatch on a matrix's format. It tries each of kFormats, from number n on.
template <int n = 0> const MatmulKernels& matmul_kernels(Format format) {
  static constexpr MatmulKernels kernels = make_matmul_kernels<Format(n)>();
  if constexpr (n + 1 < kFormatCount)
    if (format != Format(n)) return matmul_kernels<n + 1>(format);
  return kernels;
}

}  // namespace forerun::FORERUN_ISA
