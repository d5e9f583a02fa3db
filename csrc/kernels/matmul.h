// Matmul for few rows: weights stream from memory once, while a tile of rows sits in registers.
#pragma once

#include "avx2_tile.h"

namespace forerun::FORERUN_ISA {

constexpr int kPrefetchDistance = 8192;  // bytes ahead in each panel, when there is one tile

// Rows are split into tiles of nearly equal height.
struct Tiling {
  int rows, tiles;

  explicit Tiling(const MatmulArgs& args)
      : rows(args.rows),
        tiles(ceil_div(args.rows, is_quantised(args.weights.format) ? kQuantisedTileRows : kTileRows)) {}
  int first_row(int tile) const { return int(int64_t(tile) * rows / tiles); }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
  int tile_of(int row) const { return int((int64_t(row + 1) * tiles - 1) / rows); }
};

// A tile's rows are interleaved block by block, so that one pointer walks them all.
inline void pack_activations(const MatmulArgs& args, int row) {
  const Tiling tiling(args);
  const int inputs = args.weights.inputs, tile = tiling.tile_of(row);
  const int first_row = tiling.first_row(tile), height = tiling.height(tile);
  const float* x = args.x + size_t(row) * inputs;
  std::byte* packed_x = args.packed_x + first_row * activation_row_bytes(args.weights.format, inputs);
  int8_t bytes[kQuantGroup];
  if (args.weights.format == Format::int8) {
    auto* to = reinterpret_cast<Int8Activations*>(packed_x) + (row - first_row);
    for (int first = 0; first < inputs; first += kQuantGroup, to += height) {
      const Group group(x, Format::float32, first, inputs);
      group.quantise(to->scale = group.absmax_scale(), 0, -127, 127, bytes);
      to->correction = pack_for_dot_int8(bytes, to->words);
    }
  } else if (args.weights.format == Format::int4) {
    auto* to = reinterpret_cast<Int4Activations*>(packed_x) + (row - first_row);
    for (int first = 0; first < inputs; first += kQuantGroup, to += height) {
      const Group group(x, Format::float32, first, inputs);
      to->negated_sum = -group.quantise(to->scale = group.absmax_scale(), 0, -127, 127, to->words);
    }
  } else {
    float* to = reinterpret_cast<float*>(packed_x) + (row - first_row) * kBlock;
    auto from = [&](int input) { return input < inputs ? load(x + input, inputs - input) : Vec{}; };
    for (int first = 0; first < activation_words(args.weights.format, inputs); first += kBlock, to += height * kBlock)
      for (int k = 0; k < kBlock; k += kLanes)
        store(to + k, uses_bf16_pairs(args.weights.format) ? to_bf16_pairs(from(2 * (first + k)), from(2 * (first + k) + kLanes)) : from(first + k));
  }
}

struct Tile {
  const MatmulArgs& args;
  const std::byte* panel;
  const std::byte* packed_x;
  int first_row, first_output;
  // The weights to prefetch. `passes` tiles share that work, so this advances at 1 / `passes` of the rate of reading.
  const std::byte* ahead;
  int passes;

  // Each row's outputs lie in cache lines of their own, which were evicted long ago.
  FORERUN_INLINE void prefetch_outputs(int rows, int columns) const {
    for (int row = first_row; row < first_row + rows; ++row)
      for (int column = 0; column < columns; column += kCacheLine / 4)
        prefetch(args.out + size_t(row) * args.weights.outputs + first_output + column);
  }

  FORERUN_INLINE void epilogue(int row, int column, Vec sums) const {
    const int output = first_output + column, count = args.weights.outputs - output;
    if (count <= 0) return;
    float* out = args.out + size_t(first_row + row) * args.weights.outputs + output;
    if (args.bias) sums += load(args.bias + output, count);
    if (args.accumulate) sums += load(out, count);
    store(out, sums, count);
  }
};

template <Format format, int kRows, int kPanels> void matmul_float_tile(const Tile& tile) {
  constexpr Format kRead = uses_bf16_pairs(format) ? Format::float32 : format;
  constexpr int kStep = kTileWidth * kBytes<kRead>;  // a panel's bytes for one word of activations
  const int inputs = tile.args.weights.inputs, ahead_step = ceil_div(kStep, tile.passes);
  const size_t next_panel = panel_bytes(format, inputs);
  const std::byte *weights = tile.panel, *ahead = tile.ahead;
  const float* x = reinterpret_cast<const float*>(tile.packed_x);
  Vec sums[kRows][2 * kPanels] = {};
  tile.prefetch_outputs(kRows, kPanels * kTileWidth);
  for (int block = ceil_div(activation_words(format, inputs), kBlock); block > 0; --block, x += (kRows - 1) * kBlock) {
    if constexpr (kIsAsmTile<format, kRows, kPanels>) {
      accumulate_block_asm(sums, weights, x, ahead, 2 * ahead_step);
      x += kBlock, weights += kBlock * kStep;
      continue;
    }
    _Pragma("GCC unroll 1") for (int pair = 0; pair < kBlock / 2; ++pair, ahead += 2 * ahead_step) {
      FORERUN_UNROLL for (int p = 0; p < kPanels; ++p)
        for (int line = 0; line < 2 * kStep; line += kCacheLine) prefetch(ahead + p * next_panel + line);
      FORERUN_UNROLL for (int k = 0; k < 2; ++k, ++x, weights += kStep) {
        Vec w[2 * kPanels];
        FORERUN_UNROLL for (int p = 0; p < kPanels; ++p) widen_two<kRead>(weights + p * next_panel, w[2 * p], w[2 * p + 1]);
        FORERUN_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec activation = splat(x[r * kBlock]);
          FORERUN_UNROLL for (int v = 0; v < 2 * kPanels; ++v)
            sums[r][v] = uses_bf16_pairs(format) ? madd_bf16_pairs(w[v], activation, sums[r][v]) : madd(w[v], activation, sums[r][v]);
        }
      }
    }
  }
  Vec results[kRows][2 * kPanels];  // a copy that may be indexed, so that `sums` stays in registers
  FORERUN_UNROLL for (int r = 0; r < kRows; ++r)
    FORERUN_UNROLL for (int v = 0; v < 2 * kPanels; ++v) results[r][v] = sums[r][v];
  _Pragma("GCC unroll 1") for (int i = 0; i < kRows * 2 * kPanels; ++i)
    tile.epilogue(i / (2 * kPanels), i % (2 * kPanels) * kLanes, results[i / (2 * kPanels)][i % (2 * kPanels)]);
}

// A group's sum is an exact integer. The groups are added up in order, as floats.
template <int kRows> FORERUN_INLINE void accumulate_group(const Int8Weights& weights, const Int8Activations* x, Vec (*totals)[2]) {
  VecI32 sums[kRows][2];
  FORERUN_UNROLL for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = VecI32{} + x[r].correction;
  FORERUN_UNROLL for (int k = 0; k < kQuantGroup / 4; ++k) {
    VecI32 w[2] = {read<VecI32>(weights.words[k]), read<VecI32>(weights.words[k] + kLanes)};
    FORERUN_UNROLL for (int step = 0; step < kInt8Steps; ++step) {
      FORERUN_UNROLL for (int r = 0; r < kRows; ++r) {
        const VecI32 activations = VecI32{} + x[r].words[k][step];
        FORERUN_UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = dot_int8(sums[r][v], w[v], activations);
      }
      FORERUN_UNROLL for (int v = 0; v < 2; ++v) w[v] = for_next_step(w[v]);
    }
  }
  Vec scales[2];
  widen_two<Format::bfloat16>(weights.scales, scales[0], scales[1]);
  FORERUN_UNROLL for (int r = 0; r < kRows; ++r)
    FORERUN_UNROLL for (int v = 0; v < 2; ++v) totals[r][v] = madd(to_floats(sums[r][v]), scales[v] * x[r].scale, totals[r][v]);
}

template <int kRows> FORERUN_INLINE void accumulate_group(const Int4Weights& weights, const Int4Activations* x, Vec (*totals)[2]) {
  VecI32 sums[kRows][2] = {};
  FORERUN_UNROLL for (int k = 0; k < kQuantGroup / 4; ++k) {
    VecI32 w[2];
    FORERUN_UNROLL for (int v = 0; v < 2; ++v) w[v] = VecI32(read<VecU32>(weights.words[k / 2] + v * kLanes) >> k % 2 * 4 & kLowNibbles);
    FORERUN_UNROLL for (int r = 0; r < kRows; ++r) {
      const VecI32 activations = VecI32{} + x[r].words[k];
      FORERUN_UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = dot_int4(sums[r][v], w[v], activations);
    }
  }
  FORERUN_UNROLL for (int v = 0; v < 2; ++v) {
    const Vec scales = widen<Format::float16>(weights.scales + v * kLanes), zero_points = to_floats(widen_bytes(weights.zero_points + v * kLanes));
    FORERUN_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec sum = madd(zero_points, splat(x[r].negated_sum), to_floats(finish_dot_int4(sums[r][v])));
      totals[r][v] = madd(sum, scales * x[r].scale, totals[r][v]);
    }
  }
}

template <class Weights, class Activations, int kRows> void matmul_quantised_tile(const Tile& tile) {
  const auto* weights = reinterpret_cast<const Weights*>(tile.panel);
  const auto* x = reinterpret_cast<const Activations*>(tile.packed_x);
  const std::byte* ahead = tile.ahead;
  const int ahead_step = ceil_div(sizeof(Weights), tile.passes);
  const size_t next_panel = panel_bytes(tile.args.weights.format, tile.args.weights.inputs);
  Vec totals[kRows][2] = {};
  tile.prefetch_outputs(kRows, kTileWidth);
  for (int left = ceil_div(tile.args.weights.inputs, kQuantGroup); left > 0; --left, ++weights, x += kRows, ahead += ahead_step) {
    FORERUN_UNROLL for (int line = 0; line < int(sizeof(Weights)) / 2; line += kCacheLine)
      if (line < ahead_step) prefetch(ahead + line), prefetch(ahead + next_panel + line);
    accumulate_group<kRows>(*weights, x, totals);
  }
  FORERUN_UNROLL for (int r = 0; r < kRows; ++r)
    FORERUN_UNROLL for (int v = 0; v < 2; ++v) tile.epilogue(r, v * kLanes, totals[r][v]);
}

// Runs every tile of rows over `panels` panels. With one tile, prefetching runs just ahead of it.
// With more, they find these panels in the cache, and each prefetches its share of the next ones.
template <class MatmulTile> FORERUN_INLINE void for_tiles(const MatmulArgs& args, int first_panel, int panels, MatmulTile matmul_tile) {
  const Tiling tiling(args);
  const PackedMatrix& weights = args.weights;
  const size_t bytes = panel_bytes(weights.format, weights.inputs);
  const size_t row_bytes = activation_row_bytes(weights.format, weights.inputs);
  const std::byte* panel = weights.data + first_panel * bytes;
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const int row = tiling.first_row(tile);
    const size_t distance = tiling.tiles == 1 ? kPrefetchDistance : panels * bytes + bytes * tile / tiling.tiles;
    matmul_tile(Tile{args, panel, args.packed_x + row * row_bytes, row, first_panel * kTileWidth, panel + distance, tiling.tiles},
             tiling.height(tile));
  }
}

template <Format format, int kPanels = kStripPanels> void matmul_float_strip(const MatmulArgs& args, int strip) {
  constexpr int kMaxRows = kPanels == 1 ? kTileRows : (kTileRows - 1) / kPanels;
  if constexpr (kPanels > 1)
    if (args.rows > kMaxRows) return matmul_float_strip<format, kPanels / 2>(args, strip);
  for (int panel = 0; panel < kStripPanels; panel += kPanels)
    for_tiles(args, strip * kStripPanels + panel, kPanels, [](const Tile& tile, int height) {
      dispatch_count<kMaxRows>(height, [&](auto rows) { matmul_float_tile<format, rows.value, kPanels>(tile); });
    });
}

// Each tile of each panel prefetches its share of both panels of the next strip: memory serves two streams faster than one.
template <class Weights, class Activations> void matmul_quantised_strip(const MatmulArgs& args, int strip) {
  const Tiling tiling(args);
  const PackedMatrix& weights = args.weights;
  const size_t bytes = panel_bytes(weights.format, weights.inputs), row_bytes = activation_row_bytes(weights.format, weights.inputs);
  const std::byte* panels = weights.data + strip * 2 * bytes;
  for (int pass = 0, passes = 2 * tiling.tiles; pass < passes; ++pass) {
    const int row = tiling.first_row(pass / 2), panel = pass % 2;
    const std::byte* ahead = panels + 2 * bytes + bytes * pass / passes;
    const Tile tile{args, panels + panel * bytes, args.packed_x + row * row_bytes, row, (2 * strip + panel) * kTileWidth, ahead, passes};
    dispatch_count<kQuantisedTileRows>(tiling.height(pass / 2), [&](auto rows) { matmul_quantised_tile<Weights, Activations, rows.value>(tile); });
  }
}

inline void matmul_strip(const MatmulArgs& args, int strip) {
  switch (args.weights.format) {
    case Format::bfloat16: return matmul_float_strip<Format::bfloat16>(args, strip);
    case Format::float16: return matmul_float_strip<Format::float16>(args, strip);
    case Format::float32: return matmul_float_strip<Format::float32>(args, strip);
    case Format::int8: return matmul_quantised_strip<Int8Weights, Int8Activations>(args, strip);
    case Format::int4: return matmul_quantised_strip<Int4Weights, Int4Activations>(args, strip);
  }
}

}  // namespace forerun::FORERUN_ISA
