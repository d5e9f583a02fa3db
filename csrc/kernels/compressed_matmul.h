// Matmul with compressed bfloat16. A chunk of a panel is decompressed into the first cache, where the tiles of plain
// bfloat16 take it. So the sums are theirs.
#pragma once

#include "bf16_compression.h"
#include "float_matmul.h"

namespace forerun::FORERUN_ISA {

#if defined(FORERUN_COMPRESSES)

// Tiles [first, end) of rows over kPanels panels. The thread will probably read `following` next.
template <int kPanels>
void matmul_compressed_panels(const MatmulArgs& args, int panel, int first, int end, const std::byte* following) {
  constexpr Format format = Format::bfloat16;
  constexpr int kChunkBlocks = kTuning.compressed_chunk_blocks, kBlockBytes = kBlock * kStepBytes<format>,
                kVectors = 2 * kPanels;
  const Tiling<format> tiling(args.rows);
  const int blocks = ceil_div(activation_words(format, args.weights.inputs), kBlock), tiles = end - first;
  const int first_row = tiling.first_row(first), rows = tiling.first_row(end) - first_row;
  const int ahead_step = ceil_div(kStepBytes<format> / 4 * 3, tiles);
  const size_t bytes = compressed_panel_bytes(args.weights.inputs),
               distance = min<size_t>(kTuning.prefetch_bytes, bytes);
  const Outputs outputs{args, first_row, panel * kTileWidth};
  Decompressor panels[kPanels];
  for (int p = 0; p < kPanels; ++p) panels[p] = {args.weights, panel + p};
  VecBytes chunk[kPanels][kChunkBlocks * kBlockBytes / sizeof(Vec)];
  Vec totals[(kPanels == 1 ? kSharingTiles : 1) * kFloatTileRows<kPanels> * kVectors];
  int starts[kSharingTiles + 1];
  for (int tile = first; tile <= end; ++tile) starts[tile - first] = tiling.first_row(tile) - first_row;
  for (int i = 0; i < rows * kVectors; ++i) totals[i] = Vec{};
  outputs.prefetch_all(rows, kPanels * kTileWidth);
  for (int block = 0; block < blocks; block += kChunkBlocks) {
    const int count = min(kChunkBlocks, blocks - block);
    for (int p = 0; p < kPanels; ++p) panels[p].next(count * kBlockBytes / 2, chunk[p]);
    size_t offset = size_t(block) * kBlockBytes / 4 * 3 + distance;
    for (int number = 0; number < tiles; ++number, offset += count * kBlock * ahead_step) {
      const int row = starts[number], height = starts[number + 1] - row;
      const auto* x = reinterpret_cast<const float*>(args.packed_x);
      const FloatTile tile{x + (size_t(first_row + row) * blocks + block * height) * kBlock,
                           count,
                           totals + row * kVectors,
                           reinterpret_cast<const std::byte*>(chunk),
                           sizeof *chunk,
                           offset < bytes ? args.weights.data + panel * bytes + offset : following + (offset - bytes),
                           bytes,
                           ahead_step};
      dispatch_count<kFloatTileRows<kPanels>>(
          height, [&](auto count) { matmul_float_tile<format, count.value, kPanels>(tile); });
    }
  }
  outputs.write_all(totals, rows, kVectors);
}

template <int kPanels = kStripPanels<Format::bfloat16>>
void matmul_compressed_strip(const MatmulArgs& args, const StripTask& task) {
  constexpr int kInStrip = kStripPanels<Format::bfloat16>;
  if constexpr (kPanels > 1)
    if (args.rows > kFloatTileRows<kPanels> || task.slices > 1) return matmul_compressed_strip<kPanels / 2>(args, task);
  const int tiles = Tiling<Format::bfloat16>(args.rows).tiles;
  const Passes passes(kInStrip / kPanels * tiles, task);
  for (int pass = passes.first, count; pass < passes.end; pass += count) {
    const int panel = task.strip * kInStrip + pass / tiles * kPanels, first = pass % tiles;
    count = passes.sharing(pass, tiles);
    const std::byte* following = args.weights.data + (panel + kPanels) * compressed_panel_bytes(args.weights.inputs);
    matmul_compressed_panels<kPanels>(args, panel, first, first + count,
                                      (panel + kPanels) % kInStrip ? following : task.next);
  }
}

#endif

}  // namespace forerun::FORERUN_ISA
