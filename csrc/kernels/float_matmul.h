// Matmul with weights in floating point. Each output is one sequential sum.
#pragma once

#include "avx2_tile.h"
#include "tiles.h"

namespace forerun::FORERUN_ISA {

constexpr int kPrefetchDistance = 8192;  // bytes ahead in each panel, when there is one tile

struct FloatTile {
  Outputs outputs;
  const std::byte* panel;
  const std::byte* packed_x;
  // The weights to prefetch. `passes` tiles share that work, so this advances at 1 / `passes` of the rate of reading.
  const std::byte* ahead;
  int passes;
};

template <Format format, int kRows, int kPanels> void matmul_float_tile(const FloatTile& tile) {
  constexpr Format kRead = uses_bf16_pairs(format) ? Format::float32 : format;
  constexpr int kStep = kTileWidth * kBytes<kRead>;  // a panel's bytes for one word of activations
  const int inputs = tile.outputs.args.weights.inputs, ahead_step = ceil_div(kStep, tile.passes);
  const size_t next_panel = panel_bytes<format>(inputs);
  const std::byte *weights = tile.panel, *ahead = tile.ahead;
  const float* x = reinterpret_cast<const float*>(tile.packed_x);
  Vec sums[kRows][2 * kPanels] = {};
  tile.outputs.prefetch_all(kRows, kPanels * kTileWidth);
  for (int block = ceil_div(activation_words(format, inputs), kBlock); block > 0; --block, x += (kRows - 1) * kBlock) {
    if constexpr (kIsAsmTile<format, kRows, kPanels>) {
      accumulate_block_asm(sums, weights, x, ahead, 2 * ahead_step);
      x += kBlock, weights += kBlock * kStep;
      continue;
    }
#pragma GCC unroll 1
    for (int pair = 0; pair < kBlock / 2; ++pair, ahead += 2 * ahead_step) {
      FORERUN_UNROLLED_FOR (int p = 0; p < kPanels; ++p)
        for (int line = 0; line < 2 * kStep; line += kCacheLine) prefetch(ahead + p * next_panel + line);
      FORERUN_UNROLLED_FOR (int k = 0; k < 2; ++k, ++x, weights += kStep) {
        Vec w[2 * kPanels];
        FORERUN_UNROLLED_FOR (int p = 0; p < kPanels; ++p)
          widen_two<kRead>(weights + p * next_panel, w[2 * p], w[2 * p + 1]);
        FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) {
          const Vec activation = splat(x[r * kBlock]);
          FORERUN_UNROLLED_FOR (int v = 0; v < 2 * kPanels; ++v)
            sums[r][v] = uses_bf16_pairs(format) ? madd_bf16_pairs(w[v], activation, sums[r][v])
                                                 : madd(w[v], activation, sums[r][v]);
        }
      }
    }
  }
  Vec results[kRows * 2 * kPanels];  // a copy, so that the sums can stay in registers until now
  FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
    FORERUN_UNROLLED_FOR (int v = 0; v < 2 * kPanels; ++v) results[r * 2 * kPanels + v] = sums[r][v];
  tile.outputs.write_all(results, kRows, 2 * kPanels);
}

// With one tile of rows, prefetching runs just ahead of it. With more, they find their panels in the cache, and each
// prefetches its share of the next ones.
template <Format format, int kPanels = kStripPanels<format>>
void matmul_float_strip(const MatmulArgs& args, const StripTask& task) {
  constexpr int kMaxRows = kPanels == 1 ? kTileRows : (kTileRows - 1) / kPanels;
  if constexpr (kPanels > 1)
    if (args.rows > kMaxRows || task.slices > 1) return matmul_float_strip<format, kPanels / 2>(args, task);
  const Tiling<format> tiling(args.rows);
  const PackedMatrix& weights = args.weights;
  const size_t bytes = panel_bytes<format>(weights.inputs), row_bytes = activation_row_bytes<format>(weights.inputs);
  const Passes passes(kStripPanels<format> / kPanels * tiling.tiles, task);
  for (int pass = passes.first; pass < passes.end; ++pass) {
    const int number = pass % tiling.tiles, row = tiling.first_row(number);
    const int first_panel = task.strip * kStripPanels<format> + pass / tiling.tiles * kPanels;
    const std::byte* panel = weights.data + first_panel * bytes;
    const size_t distance = tiling.tiles == 1 ? kPrefetchDistance : kPanels * bytes + bytes * number / tiling.tiles;
    const FloatTile tile{
        {args, row, first_panel * kTileWidth}, panel, args.packed_x + row * row_bytes, panel + distance, tiling.tiles};
    dispatch_count<kMaxRows>(tiling.height(number),
                             [&](auto rows) { matmul_float_tile<format, rows.value, kPanels>(tile); });
  }
}

}  // namespace forerun::FORERUN_ISA
