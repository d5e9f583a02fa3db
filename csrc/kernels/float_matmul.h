// Matmul with weights in floating point. Each output is one sequential sum.
#pragma once

#include "avx2_tile.h"
#include "tiles.h"

namespace forerun::FORERUN_ISA {

// One tile's work on some consecutive blocks of inputs.
struct FloatTile {
  const float* x;
  int blocks;
  Vec* totals;  // [rows, panels, 2]
  const std::byte* weights;
  size_t next_panel;
  const std::byte* ahead;  // what to prefetch
  size_t next_ahead;
  int ahead_step;  // for each input
};

// A panel's bytes for one input.
template <Format format> constexpr int kStepBytes = kTileWidth * kBytes<format>;

template <Format format, int kRows, int kPanels> void matmul_float_tile(const FloatTile& tile) {
  constexpr int kStep = kStepBytes<format>, kVectors = 2 * kPanels;
  const size_t next_panel = tile.next_panel, next_ahead = tile.next_ahead, ahead_step = 2 * tile.ahead_step;
  const std::byte *weights = tile.weights, *ahead = tile.ahead;
  const float* x = tile.x;
  Vec sums[kIsAsmTile<format, kPanels> ? kTileRows : kRows][kVectors] = {};  // a copy that can stay in registers
  FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
    FORERUN_UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[r][v] = tile.totals[r * kVectors + v];
  for (int block = tile.blocks; block > 0; --block, x += (kRows - 1) * kBlock) {
    if constexpr (kIsAsmTile<format, kPanels>) {
      FORERUN_UNROLLED_FOR (int k = 0; k < kBlock; k += 4, x += 4, weights += 4 * kStep, ahead += 2 * ahead_step) {
        prefetch(ahead);
        prefetch(ahead + ahead_step);
        accumulate_asm<kRows>(sums, weights, x);
      }
      continue;
    }
#pragma GCC unroll 1
    for (int pair = 0; pair < kBlock / 2; ++pair, ahead += ahead_step) {
      FORERUN_UNROLLED_FOR (int p = 0; p < kPanels; ++p)
        for (int line = 0; line < 2 * kStep; line += kCacheLine) prefetch(ahead + p * next_ahead + line);
      FORERUN_UNROLLED_FOR (int k = 0; k < 2; ++k, ++x, weights += kStep) {
        Vec w[kVectors];
        FORERUN_UNROLLED_FOR (int p = 0; p < kPanels; ++p)
          widen_two<format>(weights + p * next_panel, w[2 * p], w[2 * p + 1]);
        FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
          const Vec activation = splat(x[r * kBlock]);
          FORERUN_UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[r][v] = madd(w[v], activation, sums[r][v]);
        }
      }
    }
  }
  FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
    FORERUN_UNROLLED_FOR (int v = 0; v < kVectors; ++v) tile.totals[r * kVectors + v] = sums[r][v];
}

// The tallest tile over this many panels at once.
template <int kPanels> constexpr int kFloatTileRows = kPanels == 1 ? kTileRows : (kTileRows - 1) / kPanels;

// With one tile of rows, prefetching runs just ahead of it. With more, they find their panels in the cache, and each
// prefetches its share of the next ones.
template <Format format, int kPanels = kStripPanels<format>>
void matmul_float_strip(const MatmulArgs& args, const StripTask& task) {
  if constexpr (kPanels > 1)
    if (args.rows > kFloatTileRows<kPanels> || task.slices > 1)
      return matmul_float_strip<format, kPanels / 2>(args, task);
  const Tiling<format> tiling(args.rows);
  const PackedMatrix& weights = args.weights;
  const int blocks = ceil_div(weights.inputs, kBlock);
  const size_t bytes = panel_bytes<format>(weights.inputs);
  const Passes passes(kStripPanels<format> / kPanels * tiling.tiles, task);
  for (int pass = passes.first; pass < passes.end; ++pass) {
    const int number = pass % tiling.tiles, row = tiling.first_row(number), height = tiling.height(number);
    const int first_panel = task.strip * kStripPanels<format> + pass / tiling.tiles * kPanels;
    const std::byte* panel = weights.data + first_panel * bytes;
    const size_t distance =
        tiling.tiles == 1 ? kTuning.prefetch_bytes : kPanels * bytes + bytes * number / tiling.tiles;
    const Outputs outputs{args, row, first_panel * kTileWidth};
    outputs.prefetch_all(height, kPanels * kTileWidth);
    dispatch_count<kFloatTileRows<kPanels>>(height, [&](auto rows) {
      Vec totals[rows.value * 2 * kPanels] = {};
      matmul_float_tile<format, rows.value, kPanels>(
          {reinterpret_cast<const float*>(args.packed_x) + size_t(row) * blocks * kBlock, blocks, totals, panel, bytes,
           panel + distance, bytes, ceil_div(kStepBytes<format>, tiling.tiles)});
      outputs.write_all(totals, rows.value, 2 * kPanels);
    });
  }
}

}  // namespace forerun::FORERUN_ISA
