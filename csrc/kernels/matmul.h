// Matmul for few rows: weights stream from memory once, while a tile of rows sits in registers.
#pragma once

#include "avx2_tile.h"

namespace forerun::FORERUN_ISA {

constexpr int kPrefetchDistance = 8192;  // bytes ahead in each panel, when there is one tile

// Rows are split into tiles of nearly equal height.
template <Format format> struct Tiling {
  int rows, tiles;

  explicit Tiling(int rows)
      : rows(rows), tiles(ceil_div(rows, is_quantised(format) ? kQuantisedTileRows : kTileRows)) {}
  int first_row(int tile) const { return int(int64_t(tile) * rows / tiles); }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
  int tile_of(int row) const { return int((int64_t(row + 1) * tiles - 1) / rows); }
};

// A tile's rows are interleaved block by block, so that one pointer walks them all.
template <Format format> void pack_activations(const MatmulArgs& args, int row, const float* x) {
  const Tiling<format> tiling(args.rows);
  const int inputs = args.weights.inputs, tile = tiling.tile_of(row);
  const int first_row = tiling.first_row(tile), height = tiling.height(tile);
  std::byte* packed_x = args.packed_x + first_row * activation_row_bytes<format>(inputs);
  if constexpr (is_quantised(format)) {
    auto* to = reinterpret_cast<ActivationGroup<format>*>(packed_x) + (row - first_row);
    for (int first = 0; first < inputs; first += kQuantGroup, to += height)
      QuantTraits<format>::pack_activations(Group(x, Format::float32, first, inputs), *to);
  } else {
    float* to = reinterpret_cast<float*>(packed_x) + (row - first_row) * kBlock;
    auto from = [&](int input) { return input < inputs ? load(x + input, inputs - input) : Vec{}; };
    for (int first = 0; first < activation_words(format, inputs); first += kBlock, to += height * kBlock)
      for (int k = 0; k < kBlock; k += kLanes)
        store(to + k, uses_bf16_pairs(format) ? to_bf16_pairs(from(2 * (first + k)), from(2 * (first + k) + kLanes))
                                              : from(first + k));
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
        prefetch(args.out + size_t(row) * args.out_stride + first_output + column);
  }

  // `results` is [rows, vectors]. Inlined in every tile, this would be most of the code.
  __attribute__((noinline)) void epilogue(const Vec* results, int rows, int vectors) const {
    const int columns = min(vectors * kLanes, args.weights.outputs - first_output);
    const float* bias = args.bias ? args.bias + first_output : nullptr;
    const bool accumulate = args.accumulate;
    for (int row = 0; row < rows && columns > 0; ++row, results += vectors) {
      float* out = args.out + size_t(first_row + row) * args.out_stride + first_output;
      for_vectors(columns, [&](int column, int count) {
        Vec sums = results[column / kLanes];
        if (bias) sums += load(bias + column, count);
        if (accumulate) sums += load(out + column, count);
        store(out + column, sums, count);
      });
    }
  }

  // Passes on a copy, so that the sums can stay in registers until now.
  template <int kRows, int kVectors> FORERUN_INLINE void finish(const Vec (&sums)[kRows][kVectors]) const {
    Vec results[kRows * kVectors];
    FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
      FORERUN_UNROLLED_FOR (int v = 0; v < kVectors; ++v) results[r * kVectors + v] = sums[r][v];
    epilogue(results, kRows, kVectors);
  }
};

template <Format format, int kRows, int kPanels> void matmul_float_tile(const Tile& tile) {
  constexpr Format kRead = uses_bf16_pairs(format) ? Format::float32 : format;
  constexpr int kStep = kTileWidth * kBytes<kRead>;  // a panel's bytes for one word of activations
  const int inputs = tile.args.weights.inputs, ahead_step = ceil_div(kStep, tile.passes);
  const size_t next_panel = panel_bytes<format>(inputs);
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
  tile.finish(sums);
}

// The groups are added up in order, as floats.
template <Format format, int kRows> void matmul_quantised_tile(const Tile& tile) {
  const auto* weights = reinterpret_cast<const WeightBlock<format>*>(tile.panel);
  const auto* x = reinterpret_cast<const ActivationGroup<format>*>(tile.packed_x);
  const std::byte* ahead = tile.ahead;
  constexpr int kGroups = QuantTraits<format>::kGroups, kGroupBytes = (sizeof(*weights) + kGroups - 1) / kGroups;
  const int ahead_step = ceil_div(kGroupBytes, tile.passes);
  const size_t next_panel = panel_bytes<format>(tile.args.weights.inputs);
  Vec totals[kRows][2] = {};
  tile.prefetch_outputs(kRows, kTileWidth);
  for (int left = blocks_of<format>(tile.args.weights.inputs); left > 0; --left, ++weights) {
#pragma GCC unroll 1
    for (int g = 0; g < kGroups; ++g, x += kRows, ahead += ahead_step) {
      FORERUN_UNROLLED_FOR (int line = 0; line < kGroupBytes / 2; line += kCacheLine)
        if (line < ahead_step) prefetch(ahead + line), prefetch(ahead + next_panel + line);
      QuantTraits<format>::template accumulate<kRows>(*weights, g, x, totals);
    }
  }
  tile.finish(totals);
}

// Runs every tile of rows over `panels` panels. With one tile, prefetching runs just ahead of it.
// With more, they find these panels in the cache, and each prefetches its share of the next ones.
template <Format format, class MatmulTile>
FORERUN_INLINE void for_tiles(const MatmulArgs& args, int first_panel, int panels, MatmulTile matmul_tile) {
  const Tiling<format> tiling(args.rows);
  const PackedMatrix& weights = args.weights;
  const size_t bytes = panel_bytes<format>(weights.inputs);
  const size_t row_bytes = activation_row_bytes<format>(weights.inputs);
  const std::byte* panel = weights.data + first_panel * bytes;
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const int row = tiling.first_row(tile);
    const size_t distance = tiling.tiles == 1 ? kPrefetchDistance : panels * bytes + bytes * tile / tiling.tiles;
    matmul_tile(Tile{args, panel, args.packed_x + row * row_bytes, row, first_panel * kTileWidth, panel + distance,
                     tiling.tiles},
                tiling.height(tile));
  }
}

template <Format format, int kPanels = kStripPanels<format>>
void matmul_float_strip(const MatmulArgs& args, int strip) {
  constexpr int kMaxRows = kPanels == 1 ? kTileRows : (kTileRows - 1) / kPanels;
  if constexpr (kPanels > 1)
    if (args.rows > kMaxRows) return matmul_float_strip<format, kPanels / 2>(args, strip);
  for (int panel = 0; panel < kStripPanels<format>; panel += kPanels)
    for_tiles<format>(args, strip * kStripPanels<format> + panel, kPanels, [](const Tile& tile, int height) {
      dispatch_count<kMaxRows>(height, [&](auto rows) { matmul_float_tile<format, rows.value, kPanels>(tile); });
    });
}

// Each pass prefetches its share of both panels of the next strip: memory serves two streams faster than one.
template <Format format> void matmul_quantised_strip(const MatmulArgs& args, int strip) {
  const Tiling<format> tiling(args.rows);
  const PackedMatrix& weights = args.weights;
  const size_t bytes = panel_bytes<format>(weights.inputs), row_bytes = activation_row_bytes<format>(weights.inputs);
  const std::byte* panels = weights.data + strip * 2 * bytes;
  const bool is_last = (strip + 1) * 2 * kTileWidth >= weights.outputs;
  const std::byte* next = is_last && args.next ? args.next : panels + 2 * bytes;
  for (int pass = 0, passes = 2 * tiling.tiles; pass < passes; ++pass) {
    const int row = tiling.first_row(pass / 2), panel = pass % 2;
    const std::byte* ahead = next + bytes * pass / passes;
    const int first_output = (2 * strip + panel) * kTileWidth;
    const Tile tile{args, panels + panel * bytes, args.packed_x + row * row_bytes, row, first_output, ahead, passes};
    dispatch_count<kQuantisedTileRows>(tiling.height(pass / 2),
                                       [&](auto rows) { matmul_quantised_tile<format, rows.value>(tile); });
  }
}

template <Format format> constexpr MatmulKernels make_matmul_kernels() {
  MatmulKernels kernels{};
  kernels.strip_outputs = kStripPanels<format> * kTileWidth;
  kernels.strip_bytes = strip_bytes<format>;
  kernels.activation_row_bytes = activation_row_bytes<format>;
  kernels.pack_activations = pack_activations<format>;
  kernels.unpack_row = unpack_row<format>;
  if constexpr (is_quantised(format)) {
    kernels.matmul_strip = matmul_quantised_strip<format>;
    if constexpr (has_blocks(format)) kernels.pack_block = pack_block<format>;
    else kernels.pack_quantised_row = pack_quantised_row<format>, kernels.quantise_row = quantise_row<format>;
  } else {
    kernels.matmul_strip = matmul_float_strip<format>;
    kernels.pack_float_row = pack_float_row<format>;
  }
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
