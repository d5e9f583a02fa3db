// What products in floating point and quantised ones share: how rows are cut into tiles, and how results are written.
#pragma once

#include "packing.h"
#include "winograd.h"

namespace forerun::FORERUN_ISA {

constexpr int kLeastSharingRows = (kQuantisedTileRows + 1) / 2;  // the height of a quantised tile that is not alone

// Rows are split into tiles of nearly equal height.
template <Format format> struct Tiling {
  int rows, tiles;

  explicit Tiling(int rows) : rows(rows), tiles(ceil_div(rows, tallest(rows))) {}
  static int tallest(int rows) {
    if (format == Format::int16 || format == Format::int16_compressed)
      if (prefers_winograd()) return kTuning.winograd_tile_rows;
    return !is_quantised(format)            ? kTileRows
           : rows <= kLoneQuantisedTileRows ? kLoneQuantisedTileRows
                                            : kQuantisedTileRows;
  }
  int first_row(int tile) const { return int(int64_t(tile) * rows / tiles); }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
  int tile_of(int row) const { return int((int64_t(row + 1) * tiles - 1) / rows); }
};

// A tile's rows are interleaved block by block, so that one pointer walks them all.
template <Format format> void pack_activations(const MatmulArgs& args, int row, const float* x, Columns columns) {
  const Tiling<format> tiling(args.rows);
  const int inputs = args.weights.inputs, tile = tiling.tile_of(row);
  const int first_row = tiling.first_row(tile), height = tiling.height(tile);
  std::byte* packed_x = args.packed_x + first_row * activation_row_bytes<format>(inputs);
  if constexpr (is_quantised(format)) {
    auto* to = reinterpret_cast<ActivationGroup<format>*>(packed_x) + (row - first_row);
    to += size_t(columns.first / kQuantGroup) * height;
    const bool is_winograd = uses_winograd<format>(args.rows);
    for (int first = columns.first; first < columns.end; first += kQuantGroup, to += height) {
      QuantTraits<format>::pack_activations(Group(x, Format::float32, first, inputs), *to);
      if constexpr (least_winograd_rows(format) > 0)
        if (is_winograd) DotOf<format>::correct_for_winograd(*to, row - first_row);
    }
  } else {
    float* to = reinterpret_cast<float*>(packed_x) + size_t(columns.first) * height + (row - first_row) * kBlock;
    auto from = [&](int input) { return input < inputs ? load(x + input, inputs - input) : Vec{}; };
    for (int first = columns.first; first < columns.end; first += kBlock, to += height * kBlock)
      for (int k = 0; k < kBlock; k += kLanes) store(to + k, from(first + k));
  }
}

// The passes of a strip that one task makes. A pass is a tile of rows over one or more panels.
struct Passes {
  int first, end;

  Passes(int count, const StripTask& task)
      : first(int(int64_t(count) * task.slice / task.slices)),
        end(int(int64_t(count) * (task.slice + 1) / task.slices)) {}

  // How many of them, from this one on, share the unpacking of their panel.
  int sharing(int pass, int tiles) const {
    const int left = min(end - pass, tiles - pass % tiles);
    return ceil_div(left, ceil_div(left, kSharingTiles));
  }
};

template <Format format> int most_slices(int rows) { return kStripPanels<format> * Tiling<format>(rows).tiles; }

// A block of a product's results.
struct Outputs {
  const MatmulArgs& args;
  int first_row, first_output;

  // Each row's outputs lie in cache lines of their own, which were evicted long ago, or read by another core.
  FORERUN_INLINE void prefetch_all(int rows, int columns) const {
    for (int row = first_row; row < first_row + rows; ++row)
      for (int column = 0; column < columns; column += kCacheLine / 4)
        prefetch_for_writing(args.out + size_t(row) * args.out_stride + first_output + column);
  }

  // `results` is [rows, vectors]. Inlined in every tile, this would be most of the code.
  __attribute__((noinline)) void write_all(const Vec* results, int rows, int vectors) const {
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
};

}  // namespace forerun::FORERUN_ISA
