// Matmul in 16-bit integers. A block's dot product is exact, and the blocks of an output are added in order, as floats.
#pragma once

#include "int16_packing.h"

namespace forerun::FORERUN_ISA {

constexpr int kStripVectors = kInt16Outputs / kLanes;

// One tile's work on one block of a strip.
struct Int16Tile {
  const std::byte *weights, *weight_scales;
  const int32_t* x;
  const float* x_scales;
  int groups;
  Vec (*totals)[kStripVectors];
};

template <int kRows> void multiply_int16(const Int16Tile& tile, TwoStreams& streams) {
  TwoStreams ahead = streams;  // a copy that can stay in registers
#pragma GCC unroll 1
  for (int first = 0; first < kStripVectors; first += 2) {
    const std::byte* weights = tile.weights + first * sizeof(Vec);
    VecI32 sums[kRows][2];
    FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = VecI32{};
    const int32_t *x = tile.x, *end = x + tile.groups * kRows * kGroupWords;
    do {
      dot_rows<KVFormat::int16, kRows, true>(sums, weights, x, ahead);
      weights += kGroupWords * kRowBytes;
    } while ((x += kRows * kGroupWords) < end);
    FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
      const Vec scale = widen<Format::bfloat16>(tile.weight_scales + (first + v) * sizeof(VecU16));
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
        Vec& total = tile.totals[r][first + v];
        total = madd(to_floats(sums[r][v]) * scale, splat(tile.x_scales[r]), total);
      }
    }
  }
  streams.at = ahead.at;
}

inline void decompress_block(const std::byte* from, int groups, VecI32 (*out)[kStripVectors], TwoStreams& ahead) {
  for (auto* end = out + groups * kGroupWords; out < end; out += 4, from += 3 * kRowBytes) {
    FORERUN_UNROLLED_FOR (int v = 0; v < kStripVectors; ++v) {
      if (v % (kStripVectors / 2) == 0) ahead.advance();
      VecI32 rows[4];
      decompress_four(from + v * sizeof(Vec), rows);
      FORERUN_UNROLLED_FOR (int row = 0; row < 4; ++row) out[row][v] = rows[row];
    }
  }
}

// Tiles [first, end) of rows over a strip. Each block stays in the first cache for all of them.
template <Format format> void matmul_int16_tiles(const MatmulArgs& args, const StripTask& task, int first, int end) {
  constexpr bool kIsCompressed = format == Format::int16_compressed;
  constexpr int kBlockBytes = kInt16BlockBytes<format>, kAdvances = kInt16Groups * kGroupWords;  // of a tile
  const Tiling<format> tiling(args.rows);
  const int tiles = end - first, first_row = tiling.first_row(first), rows = tiling.first_row(end) - first_row;
  int starts[kSharingTiles + 1];  // of each tile, counted from first_row
  for (int tile = 0; tile <= tiles; ++tile) starts[tile] = tiling.first_row(first + tile) - first_row;
  const int groups = ceil_div(args.weights.inputs, kQuantGroup), blocks = ceil_div(groups, kInt16Groups);
  const size_t row_bytes = int16_activation_bytes(args.weights.inputs);
  const std::byte* strip = int16_strip_of<format>(args.weights, task.strip * kInt16Outputs);
  const Outputs outputs{args, first_row, task.strip * kInt16Outputs};
  VecI32 decompressed[kIsCompressed ? kInt16Groups * kGroupWords : 1][kStripVectors];
  Vec totals[kSharingTiles * kTileRows][kStripVectors];
  std::memset(totals, 0, rows * sizeof *totals);
  outputs.prefetch_all(rows, kInt16Outputs);

  // Prefetching keeps an even pace, for which decompressing counts as two rows.
  const int decompressing_step = kIsCompressed ? kBlockBytes * 2 / (rows + 2) / kAdvances : 0;
  const int tile_step = ceil_div(kBlockBytes / 2 - decompressing_step * kAdvances / 2, tiles * kAdvances);
  for (int block = 0; block < blocks; ++block) {
    const int count = min(kInt16Groups, groups - block * kInt16Groups), later = block + min(2, blocks);
    const std::byte *scales = strip + size_t(block) * kBlockBytes, *weights = scales + kInt16ScaleBytes;
    TwoStreams ahead{later < blocks ? strip + size_t(later) * kBlockBytes : task.next + (later - blocks) * kBlockBytes,
                     kBlockBytes / 2, decompressing_step};
    if constexpr (kIsCompressed) {
      decompress_block(weights, count, decompressed, ahead);
      weights = reinterpret_cast<const std::byte*>(decompressed);
    }
    ahead.step = tile_step;
    for (int number = 0; number < tiles; ++number) {
      const int row = starts[number], height = starts[number + 1] - row;
      const auto* x = reinterpret_cast<const int32_t*>(args.packed_x + (first_row + row) * row_bytes);
      const auto* x_scales = reinterpret_cast<const float*>(x + size_t(groups) * height * kGroupWords);
      const Int16Tile tile{
          weights, scales,      x + size_t(block) * kInt16Groups * height * kGroupWords, x_scales + block * height,
          count,   totals + row};
      dispatch_count<kTileRows>(height, [&](auto rows) { multiply_int16<rows.value>(tile, ahead); });
    }
  }
  outputs.write_all(totals[0], rows, kStripVectors);
}

inline int int16_slices(int rows) { return Tiling<Format::int16>(rows).tiles; }

template <Format format> void matmul_int16_strip(const MatmulArgs& args, const StripTask& task) {
  const int tiles = int16_slices(args.rows);
  const Passes passes(tiles, task);
  for (int first = passes.first, count; first < passes.end; first += count) {
    count = passes.sharing(first, tiles);
    matmul_int16_tiles<format>(args, task, first, first + count);
  }
}

}  // namespace forerun::FORERUN_ISA
