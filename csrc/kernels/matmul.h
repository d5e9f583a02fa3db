// Matrix products for few rows: weights stream from memory once, while a tile of rows sits in registers.
#pragma once

#include "avx2_tile.h"

namespace forerun::FORERUN_ISA {

constexpr int kPrefetchDistance = 8192;  // bytes ahead in each panel, when there is one tile

// Rows are dealt into tiles of nearly equal height.
struct Tiling {
  int rows, tiles;

  explicit Tiling(const Product& product)
      : rows(product.rows),
        tiles(blocks_of(product.rows, is_quantised(product.weights.format) ? kQuantisedTileRows : kTileRows)) {}
  int first_row(int tile) const { return int(int64_t(tile) * rows / tiles); }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
  int tile_of(int row) const { return int((int64_t(row + 1) * tiles - 1) / rows); }
};

// A tile's rows are interleaved block by block, so that one pointer walks them all.
inline void stage_row(const Product& product, int row) {
  const Tiling tiling(product);
  const int inputs = product.weights.inputs, tile = tiling.tile_of(row);
  const int first_row = tiling.first_row(tile), height = tiling.height(tile);
  const float* x = product.x + size_t(row) * inputs;
  std::byte* staged = product.staged + first_row * staged_row_bytes(product.weights.format, inputs);
  int8_t bytes[kQuantGroup];
  if (product.weights.format == Format::int8) {
    auto* to = reinterpret_cast<ByteActivations*>(staged) + (row - first_row);
    for (int first = 0; first < inputs; first += kQuantGroup, to += height) {
      const Group group(x, Format::float32, first, inputs);
      group.round_to(to->scale = group.byte_scale(), 0, -127, 127, bytes);
      to->correction = spread_bytes(bytes, to->words);
    }
  } else if (product.weights.format == Format::int4) {
    auto* to = reinterpret_cast<NibbleActivations*>(staged) + (row - first_row);
    for (int first = 0; first < inputs; first += kQuantGroup, to += height) {
      const Group group(x, Format::float32, first, inputs);
      to->negated_sum = -group.round_to(to->scale = group.byte_scale(), 0, -127, 127, to->words);
    }
  } else {
    float* to = reinterpret_cast<float*>(staged) + (row - first_row) * kBlock;
    auto from = [&](int input) { return input < inputs ? load(x + input, inputs - input) : Vec{}; };
    for (int first = 0; first < words_of(product.weights.format, inputs); first += kBlock, to += height * kBlock)
      for (int k = 0; k < kBlock; k += kLanes)
        store(to + k, has_twins(product.weights.format) ? to_twins(from(2 * (first + k)), from(2 * (first + k) + kLanes)) : from(first + k));
  }
}

struct Tile {
  const Product& product;
  const std::byte* panel;
  const std::byte* staged;
  int first_row, first_output;
  // The weights to fetch meanwhile. They advance at 1 / `share` of the rate at which weights are read.
  const std::byte* ahead;
  int share;

  // Each row's outputs lie in lines of their own, which have long left the cache.
  FORERUN_INLINE void fetch_outputs(int rows, int columns) const {
    for (int row = first_row; row < first_row + rows; ++row)
      for (int column = 0; column < columns; column += kCacheLine / 4)
        prefetch(product.out + size_t(row) * product.weights.outputs + first_output + column);
  }

  FORERUN_INLINE void finish(int row, int column, Vec sums) const {
    const int output = first_output + column, count = product.weights.outputs - output;
    if (count <= 0) return;
    float* out = product.out + size_t(first_row + row) * product.weights.outputs + output;
    if (product.bias) sums += load(product.bias + output, count);
    if (product.accumulate) sums += load(out, count);
    store(out, sums, count);
  }
};

template <Format format, int kRows, int kPanels> void multiply_floats(const Tile& tile) {
  constexpr Format kRead = has_twins(format) ? Format::float32 : format;
  constexpr int kStep = kPair * kBytes<kRead>;  // a panel's bytes for one word of activations
  const int inputs = tile.product.weights.inputs, ahead_step = blocks_of(kStep, tile.share);
  const size_t next_panel = panel_bytes(format, inputs);
  const std::byte *weights = tile.panel, *ahead = tile.ahead;
  const float* x = reinterpret_cast<const float*>(tile.staged);
  Vec sums[kRows][2 * kPanels] = {};
  tile.fetch_outputs(kRows, kPanels * kPair);
  for (int block = blocks_of(words_of(format, inputs), kBlock); block > 0; --block, x += (kRows - 1) * kBlock) {
    if constexpr (kIsFullTile<format, kRows, kPanels>) {
      add_full_block(sums, weights, x, ahead, 2 * ahead_step);
      x += kBlock, weights += kBlock * kStep;
      continue;
    }
    _Pragma("GCC unroll 1") for (int pair = 0; pair < kBlock / 2; ++pair, ahead += 2 * ahead_step) {
      FORERUN_UNROLL for (int p = 0; p < kPanels; ++p)
        for (int line = 0; line < 2 * kStep; line += kCacheLine) prefetch(ahead + p * next_panel + line);
      FORERUN_UNROLL for (int k = 0; k < 2; ++k, ++x, weights += kStep) {
        Vec w[2 * kPanels];
        FORERUN_UNROLL for (int p = 0; p < kPanels; ++p) widen_pair<kRead>(weights + p * next_panel, w[2 * p], w[2 * p + 1]);
        FORERUN_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec activation = splat(x[r * kBlock]);
          FORERUN_UNROLL for (int v = 0; v < 2 * kPanels; ++v)
            sums[r][v] = has_twins(format) ? madd_twins(w[v], activation, sums[r][v]) : madd(w[v], activation, sums[r][v]);
        }
      }
    }
  }
  Vec results[kRows][2 * kPanels];  // a copy that may be indexed, so that `sums` stays in registers
  FORERUN_UNROLL for (int r = 0; r < kRows; ++r)
    FORERUN_UNROLL for (int v = 0; v < 2 * kPanels; ++v) results[r][v] = sums[r][v];
  _Pragma("GCC unroll 1") for (int i = 0; i < kRows * 2 * kPanels; ++i)
    tile.finish(i / (2 * kPanels), i % (2 * kPanels) * kLanes, results[i / (2 * kPanels)][i % (2 * kPanels)]);
}

// A group's sum is an exact integer. The groups are added up in order, as floats.
template <int kRows> FORERUN_INLINE void add_group(const ByteWeights& weights, const ByteActivations* x, Vec (*totals)[2]) {
  Ints sums[kRows][2];
  FORERUN_UNROLL for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = Ints{} + x[r].correction;
  FORERUN_UNROLL for (int k = 0; k < kQuantGroup / 4; ++k) {
    Ints w[2] = {read<Ints>(weights.words[k]), read<Ints>(weights.words[k] + kLanes)};
    FORERUN_UNROLL for (int step = 0; step < kByteSteps; ++step) {
      FORERUN_UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints activations = Ints{} + x[r].words[k][step];
        FORERUN_UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = dot_bytes(sums[r][v], w[v], activations);
      }
      FORERUN_UNROLL for (int v = 0; v < 2; ++v) w[v] = for_next_step(w[v]);
    }
  }
  Vec scales[2];
  widen_pair<Format::bfloat16>(weights.scales, scales[0], scales[1]);
  FORERUN_UNROLL for (int r = 0; r < kRows; ++r)
    FORERUN_UNROLL for (int v = 0; v < 2; ++v) totals[r][v] = madd(to_floats(sums[r][v]), scales[v] * x[r].scale, totals[r][v]);
}

template <int kRows> FORERUN_INLINE void add_group(const NibbleWeights& weights, const NibbleActivations* x, Vec (*totals)[2]) {
  Ints sums[kRows][2] = {};
  FORERUN_UNROLL for (int k = 0; k < kQuantGroup / 4; ++k) {
    Ints w[2];
    FORERUN_UNROLL for (int v = 0; v < 2; ++v) w[v] = Ints(read<Bits>(weights.words[k / 2] + v * kLanes) >> k % 2 * 4 & kNibbles);
    FORERUN_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints activations = Ints{} + x[r].words[k];
      FORERUN_UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = dot_nibbles(sums[r][v], w[v], activations);
    }
  }
  FORERUN_UNROLL for (int v = 0; v < 2; ++v) {
    const Vec scales = widen<Format::float16>(weights.scales + v * kLanes), zeros = to_floats(widen_bytes(weights.zeros + v * kLanes));
    FORERUN_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec sum = madd(zeros, splat(x[r].negated_sum), to_floats(nibble_totals(sums[r][v])));
      totals[r][v] = madd(sum, scales * x[r].scale, totals[r][v]);
    }
  }
}

template <class Weights, class Activations, int kRows> void multiply_groups(const Tile& tile) {
  const auto* weights = reinterpret_cast<const Weights*>(tile.panel);
  const auto* x = reinterpret_cast<const Activations*>(tile.staged);
  const std::byte* ahead = tile.ahead;
  const int ahead_step = blocks_of(sizeof(Weights), tile.share);
  const size_t next_panel = panel_bytes(tile.product.weights.format, tile.product.weights.inputs);
  Vec totals[kRows][2] = {};
  tile.fetch_outputs(kRows, kPair);
  for (int left = blocks_of(tile.product.weights.inputs, kQuantGroup); left > 0; --left, ++weights, x += kRows, ahead += ahead_step) {
    FORERUN_UNROLL for (int line = 0; line < int(sizeof(Weights)) / 2; line += kCacheLine)
      if (line < ahead_step) prefetch(ahead + line), prefetch(ahead + next_panel + line);
    add_group<kRows>(*weights, x, totals);
  }
  FORERUN_UNROLL for (int r = 0; r < kRows; ++r)
    FORERUN_UNROLL for (int v = 0; v < 2; ++v) tile.finish(r, v * kLanes, totals[r][v]);
}

// Runs every tile of rows over `panels` panels. With one tile, prefetching runs just ahead of it.
// With more, they find these panels in the cache, and each fetches its share of the next ones.
template <class Multiply> FORERUN_INLINE void for_tiles(const Product& product, int first_panel, int panels, Multiply multiply) {
  const Tiling tiling(product);
  const Packed& weights = product.weights;
  const size_t bytes = panel_bytes(weights.format, weights.inputs);
  const size_t row_bytes = staged_row_bytes(weights.format, weights.inputs);
  const std::byte* panel = weights.data + first_panel * bytes;
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const int row = tiling.first_row(tile);
    const size_t lead = tiling.tiles == 1 ? kPrefetchDistance : panels * bytes + bytes * tile / tiling.tiles;
    multiply(Tile{product, panel, product.staged + row * row_bytes, row, first_panel * kPair, panel + lead, tiling.tiles},
             tiling.height(tile));
  }
}

template <Format format, int kPanels = kStripPanels> void multiply_float_strip(const Product& product, int strip) {
  constexpr int kMostRows = kPanels == 1 ? kTileRows : (kTileRows - 1) / kPanels;
  if constexpr (kPanels > 1)
    if (product.rows > kMostRows) return multiply_float_strip<format, kPanels / 2>(product, strip);
  for (int panel = 0; panel < kStripPanels; panel += kPanels)
    for_tiles(product, strip * kStripPanels + panel, kPanels, [](const Tile& tile, int height) {
      with_count<kMostRows>(height, [&](auto rows) { multiply_floats<format, rows.value, kPanels>(tile); });
    });
}

// Each tile of each panel fetches its share of both panels of the next strip: memory serves two streams faster than one.
template <class Weights, class Activations> void multiply_quantised_strip(const Product& product, int strip) {
  const Tiling tiling(product);
  const Packed& weights = product.weights;
  const size_t bytes = panel_bytes(weights.format, weights.inputs), row_bytes = staged_row_bytes(weights.format, weights.inputs);
  const std::byte* panels = weights.data + strip * 2 * bytes;
  for (int turn = 0, turns = 2 * tiling.tiles; turn < turns; ++turn) {
    const int row = tiling.first_row(turn / 2), panel = turn % 2;
    const std::byte* ahead = panels + 2 * bytes + bytes * turn / turns;
    const Tile tile{product, panels + panel * bytes, product.staged + row * row_bytes, row, (2 * strip + panel) * kPair, ahead, turns};
    with_count<kQuantisedTileRows>(tiling.height(turn / 2), [&](auto rows) { multiply_groups<Weights, Activations, rows.value>(tile); });
  }
}

inline void multiply_strip(const Product& product, int strip) {
  switch (product.weights.format) {
    case Format::bfloat16: return multiply_float_strip<Format::bfloat16>(product, strip);
    case Format::float16: return multiply_float_strip<Format::float16>(product, strip);
    case Format::float32: return multiply_float_strip<Format::float32>(product, strip);
    case Format::int8: return multiply_quantised_strip<ByteWeights, ByteActivations>(product, strip);
    case Format::int4: return multiply_quantised_strip<NibbleWeights, NibbleActivations>(product, strip);
  }
}

}  // namespace forerun::FORERUN_ISA
