// Matmul in 16-bit integers. A block's dot product is exact, and the blocks of an output are added in order, as floats.
#pragma once

#include "int16_packing.h"
#include "prefetcher.h"

namespace forerun::FORERUN_ISA {

constexpr int kStripVectors = kInt16Outputs / kLanes;

// One tile's work on one block of a strip.
struct Int16Tile {
  const std::byte *weights, *weight_scales;
  const int32_t* x;
  const Int16Scale* x_scales;
  int groups;
  Vec (*totals)[kStripVectors];
  const VecI32* weight_terms;  // [kStripVectors], for Winograd's inner product
};

// sums[kRows][2] += one group of compressed weights, times words[kRows][kGroupWords].
template <int kRows>
FORERUN_INLINE void dot_compressed(VecI32 (*sums)[2], const std::byte* from, const int32_t* words, FourLines& ahead) {
  const int32_t* end = words + kGroupWords;
  asm("" : "+r"(end));  // as in dot_rows
  do {
    VecI32 rows[2][4];
    FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) decompress_four(from + v * sizeof(Vec), rows[v]);
    FORERUN_UNROLLED_FOR (int step = 0; step < 4; ++step, ++words) {
      if (step * 2 * sizeof(Vec) % FourLines::kBytes == 0) ahead.advance();
      const VecI32 vectors[2] = {rows[0][step], rows[1][step]};
      dot_row<KVFormat::int16, kRows, true>(sums, reinterpret_cast<const std::byte*>(vectors), words);
    }
    from += 3 * kRowBytes;
  } while (words < end);
}

// The same for plain weights, by Winograd's inner product.
template <int kRows>
FORERUN_INLINE void dot_by_winograd(VecI32 (*sums)[2], const std::byte* from, const int32_t* words, FourLines& ahead) {
  const int32_t* end = words + kGroupWords;
  asm("" : "+r"(end));  // as in dot_rows
  do {
    ahead.advance();
    VecI32 w[2][2];
    FORERUN_UNROLLED_FOR (int i = 0; i < 4; ++i)
      w[i / 2][i % 2] = read<VecI32>(from + i / 2 * kRowBytes + i % 2 * sizeof(Vec));
    dot_two_words<KVFormat::int16, kRows>(sums, w,
                                          [&](int r) FORERUN_INLINE_LAMBDA { return words + r * kGroupWords; });
    from += 2 * kRowBytes;
  } while ((words += 2) < end);
}

// How often a tile prefetches, in its work on two vectors of one group.
constexpr int kGroupAdvances = sizeof(Vec) == 64 ? 8 : 4;

template <int kRows, Format format, bool kIsWinograd = false>
void multiply_int16(const Int16Tile& tile, Prefetcher& prefetcher, int step) {
  Prefetcher ahead = prefetcher;  // a copy that can stay in registers
#pragma GCC unroll 1
  for (int first = 0; first < kStripVectors; first += 2) {
    const std::byte* weights = tile.weights + first * sizeof(Vec);
    VecI32 sums[kRows][2];
    FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
      sums[r][0] = sums[r][1] = VecI32(VecU32{} + (kIsWinograd && is_winograd_row(r) ? tile.x_scales[r].start : 0));
    const int32_t *x = tile.x, *end = x + tile.groups * kRows * kGroupWords;
    do {
      ahead.skip_to_next();
      FourLines lines = ahead.take(kGroupAdvances * step, step);
      if constexpr (kIsWinograd) dot_by_winograd<kRows>(sums, weights, x, lines);
      else if constexpr (format == Format::int16) dot_rows<KVFormat::int16, kRows, true>(sums, weights, x, lines);
      else dot_compressed<kRows>(sums, weights, x, lines);
      weights += kInt16GroupBytes<format>;
    } while ((x += kRows * kGroupWords) < end);
    FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
      const Vec scale = widen<Format::bfloat16>(tile.weight_scales + (first + v) * sizeof(VecU16));
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
        Vec& total = tile.totals[r][first + v];
        if (kIsWinograd && is_winograd_row(r))
          sums[r][v] = VecI32(VecU32(sums[r][v]) - VecU32(tile.weight_terms[first + v]));
        total = madd(to_floats(sums[r][v]) * scale, splat(tile.x_scales[r].scale), total);
      }
    }
  }
  prefetcher = ahead;
}

// What the tiles share of a block.
template <Format format> struct PreparedBlock {
  static constexpr bool kIsCompressed = format == Format::int16_compressed;
  static constexpr int kFourRowBytes = kInt16GroupBytes<format> / 4;

  VecI32 decompressed[kIsCompressed ? kInt16Groups * kGroupWords : 1][kStripVectors];
  VecI32 weight_terms[kStripVectors];

  // Returns the block's weights as plain int16.
  template <bool kIsWinograd>
  const std::byte* prepare(const std::byte* weights, int groups, Prefetcher& prefetcher, int step) {
    Prefetcher ahead = prefetcher;
    VecI32 terms[2][kStripVectors] = {};
    const std::byte* from = weights;
    for (int first = 0; first < groups * kGroupWords; first += 4, from += kFourRowBytes) {
      ahead.skip_to_next();
      ahead.fetch<kFourRowBytes>(step);
      FORERUN_UNROLLED_FOR (int pair = 0; pair < kStripVectors; pair += 2) {
        VecI32 rows[4][2];
        FORERUN_UNROLLED_FOR (int v = pair; v < pair + 2; ++v) {
          VecI32 four[4];
          read_four<format>(from + v * sizeof(Vec), four);
          FORERUN_UNROLLED_FOR (int row = 0; row < 4; ++row) {
            rows[row][v - pair] = four[row];
            if constexpr (kIsCompressed) decompressed[first + row][v] = four[row];
          }
        }
        if constexpr (kIsWinograd)
          FORERUN_UNROLLED_FOR (int i = 0; i < 2; ++i)
            dot_words<KVFormat::int16>(terms[i] + pair, rows[2 * i], rows[2 * i + 1]);
      }
    }
    for (int v = 0; v < kStripVectors; ++v) weight_terms[v] = VecI32(VecU32(terms[0][v]) + VecU32(terms[1][v]));
    prefetcher = ahead;
    return kIsCompressed ? reinterpret_cast<const std::byte*>(decompressed) : weights;
  }
};

// Tiles [first, end) of rows over a strip. Each block stays in the first cache for all of them.
template <Format format> void matmul_int16_tiles(const MatmulArgs& args, const StripTask& task, int first, int end) {
  constexpr bool kIsCompressed = format == Format::int16_compressed;
  constexpr int kBlockBytes = kInt16BlockBytes<format>,
                kAdvances = kInt16Groups * kGroupAdvances * kStripVectors / 2;  // of a tile
  const Tiling<format> tiling(args.rows);
  const int tiles = end - first, first_row = tiling.first_row(first), rows = tiling.first_row(end) - first_row;
  int starts[kSharingTiles + 1];  // of each tile, counted from first_row
  for (int tile = 0; tile <= tiles; ++tile) starts[tile] = tiling.first_row(first + tile) - first_row;
  const int groups = ceil_div(args.weights.inputs, kQuantGroup), blocks = ceil_div(groups, kInt16Groups);
  const size_t row_bytes = int16_activation_bytes(args.weights.inputs);
  const std::byte* strip = int16_strip_of<format>(args.weights, task.strip * kInt16Outputs);
  const Outputs outputs{args, first_row, task.strip * kInt16Outputs};
  PreparedBlock<format> prepared;
  Vec totals[kSharingTiles * kTileRows][kStripVectors];
  std::memset(totals, 0, rows * sizeof *totals);
  outputs.prefetch_all(rows, kInt16Outputs);

  // Many rows share the decompressing of a block, and its terms in Winograd's inner product. Preparing those counts as
  // two rows in the pace of prefetching.
  const bool is_winograd = uses_winograd<format>(rows);
  const bool prepares = is_winograd || (kIsCompressed && rows > kDecompressingTileRows);
  const int preparing_step = prepares ? prepared.kFourRowBytes * 2 / (rows + 2) : 0;
  const int tile_step = ceil_div(kBlockBytes - preparing_step * kInt16Groups * kGroupWords / 4, tiles * kAdvances);
  const int readers = prepares ? (rows + 2) / 2 : tiles * kStripVectors / 2;
  for (int block = 0; block < blocks; ++block) {
    const int count = min(kInt16Groups, groups - block * kInt16Groups);
    const std::byte *scales = strip + size_t(block) * kBlockBytes, *weights = scales + kInt16ScaleBytes;
    Prefetcher ahead(scales, int16_strip_bytes<format>(args.weights.inputs) - (scales - strip), task.next, kBlockBytes,
                     readers);
    if (is_winograd) weights = prepared.template prepare<kHasWinograd>(weights, count, ahead, preparing_step);
    else if (prepares) weights = prepared.template prepare<false>(weights, count, ahead, preparing_step);
    for (int number = 0; number < tiles; ++number) {
      const int row = starts[number], height = starts[number + 1] - row;
      const auto* x = reinterpret_cast<const int32_t*>(args.packed_x + (first_row + row) * row_bytes);
      const auto* x_scales = reinterpret_cast<const Int16Scale*>(x + size_t(groups) * height * kGroupWords);
      const Int16Tile tile{weights,
                           scales,
                           x + size_t(block) * kInt16Groups * height * kGroupWords,
                           x_scales + block * height,
                           count,
                           totals + row,
                           prepared.weight_terms};
      if (is_winograd)
        dispatch_count<kTuning.winograd_tile_rows>(height, [&](auto rows) {
          if constexpr (kHasWinograd) multiply_int16<rows.value, Format::int16, true>(tile, ahead, tile_step);
        });
      else if (kIsCompressed && !prepares)
        dispatch_count<kDecompressingTileRows>(
            height, [&](auto rows) { multiply_int16<rows.value, format>(tile, ahead, tile_step); });
      else
        dispatch_count<kTileRows>(
            height, [&](auto rows) { multiply_int16<rows.value, Format::int16>(tile, ahead, tile_step); });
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
