// What is tuned for each instruction set. `make kernel-bench` times a change. None of these changes a bit of any
// result.
#pragma once

namespace forerun::FORERUN_ISA {

struct Tuning {
  int tile_rows;                // of a product in floats or int16, or queries of attention. Each takes two registers
  int quantised_tile_rows = 6;  // each takes four
  int lone_quantised_tile_rows =
      6;                       // if it has all rows. A taller tile spills some totals, but may beat two short ones
  int sharing_tiles = 16;      // the most that take a panel together
  int chunk_groups = 16;       // of a quantised panel, which stay in the first cache for those tiles
  int prefetch_bytes = 8192;   // ahead of a product's reading, in plain order
  int winograd_tile_rows = 0;  // of int16 on AMD's processors, in place of tile_rows. 0 turns winograd.h off
};

#if defined(FORERUN_AVX512_BW)
constexpr Tuning kTuning = {14};
#elif defined(FORERUN_AVX512)
constexpr Tuning kTuning = {14, 6, 8, 16, 16, 8192, 12};
#elif defined(FORERUN_AVX_VNNI)
constexpr Tuning kTuning = {6};
#elif defined(FORERUN_AVX2)
constexpr Tuning kTuning = {6, 6, 6, 16, 32};
#elif defined(FORERUN_NEON)
constexpr Tuning kTuning = {12};
#else
constexpr Tuning kTuning = {5, 4, 4};
#endif

constexpr int kTileRows = kTuning.tile_rows, kSharingTiles = kTuning.sharing_tiles;
constexpr int kDecompressingTileRows = kTileRows < 10 ? kTileRows : 10;  // of int16, which takes eight registers more
constexpr int kQuantisedTileRows = kTuning.quantised_tile_rows;
constexpr int kLoneQuantisedTileRows = kTuning.lone_quantised_tile_rows;

}  // namespace forerun::FORERUN_ISA
