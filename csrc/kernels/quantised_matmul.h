// Matmul with quantised weights. The groups of an output are added up in order, as floats.
#pragma once

#include "tiles.h"

namespace forerun::FORERUN_ISA {

template <Format format> constexpr bool kSharesUnpacking = QuantTraits<format>::kUnpacks || kPairsSteps;

// Prefetches both panels of the next strip at an even pace: memory serves two streams faster than one.
struct Lookahead {
  const std::byte* at;
  size_t second_panel;
  int step;  // bytes of each panel, for one tile of one group

  template <int kMostBytes> FORERUN_INLINE void advance() {
    FORERUN_UNROLLED_FOR (int line = 0; line < kMostBytes; line += kCacheLine)
      if (line < step) prefetch(at + line), prefetch(at + second_panel + line);
    at += step;
  }
};

template <Format format>
constexpr int kGroupBytes =
    (sizeof(WeightBlock<format>) + QuantTraits<format>::kGroups - 1) / QuantTraits<format>::kGroups;

// One tile's work on some consecutive groups of a panel.
template <class Dot> struct QuantisedTile {
  const typename Dot::Activations* x;
  int rows, groups;
  Vec (*totals)[2];
  typename Dot::Expanded* expanded;
  Lookahead& ahead;

  // accumulate(x, totals) takes kGroups groups, and works on copies that can stay in registers.
  template <int kRows, int kGroups, class Accumulate> FORERUN_INLINE void run(Accumulate accumulate) const {
    Vec sums[kRows][2];
    Lookahead local = ahead;
    FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kRows; ++i) sums[i / 2][i % 2] = totals[i / 2][i % 2];
    for (auto *from = x, *end = x + groups * kRows; from < end; from += kGroups * kRows) accumulate(from, sums, local);
    FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kRows; ++i) totals[i / 2][i % 2] = sums[i / 2][i % 2];
    ahead.at = local.at;
  }
};

template <Format format, int kRows, bool kExpands>
void multiply_packed(const QuantisedTile<DotOf<format>>& tile, const WeightBlock<format>* weights) {
  using Traits = QuantTraits<format>;
  auto* expanded = tile.expanded;
  tile.template run<kRows, Traits::kGroups>([&](auto* x, Vec(*totals)[2], Lookahead& ahead) FORERUN_INLINE_LAMBDA {
#pragma GCC unroll 1
    for (int g = 0; g < Traits::kGroups; ++g, x += kRows, expanded += kExpands) {
      ahead.advance<kGroupBytes<format> / 2>();
      Traits::Dot::template accumulate<kRows>(
          [&](int step, int v) FORERUN_INLINE_LAMBDA {
            const VecI32 bytes = Traits::bytes_of(*weights, g, step, v);
            if constexpr (kExpands) expanded->bytes[step][v] = bytes;
            return bytes;
          },
          [&](int part, int v) FORERUN_INLINE_LAMBDA {
            const Scales scales = Traits::scales_of(*weights, g, part, v);
            if constexpr (kExpands) expanded->keep(part, v, scales);
            return scales;
          },
          x, totals);
    }
    ++weights;
  });
}

template <class Dot, int kRows> void multiply_expanded(const QuantisedTile<Dot>& tile) {
  const auto* group = tile.expanded;
  tile.template run<kRows, 1>([&](auto* x, Vec(*totals)[2], Lookahead& ahead) FORERUN_INLINE_LAMBDA {
    ahead.advance<sizeof group->bytes / 4 + kCacheLine>();
    Dot::template accumulate<kRows, kPairsSteps>(
        [&](int step, int v) FORERUN_INLINE_LAMBDA { return group->bytes[step][v]; },
        [&](int part, int v) FORERUN_INLINE_LAMBDA { return group->scales_of(part, v); }, x, totals);
    ++group;
  });
}

// Each of these three takes a tile of any height that can reach it.

template <Format format>
void multiply_alone(const QuantisedTile<DotOf<format>>& tile, const WeightBlock<format>* weights) {
  dispatch_count<kLoneQuantisedTileRows>(tile.rows,
                                         [&](auto rows) { multiply_packed<format, rows.value, false>(tile, weights); });
}

// It also leaves the weights in `tile.expanded`, for the other tiles.
template <Format format>
void multiply_and_expand(const QuantisedTile<DotOf<format>>& tile, const WeightBlock<format>* weights) {
  dispatch_count<kQuantisedTileRows>(tile.rows, [&](auto rows) {
    if constexpr (rows.value > kLeastSharingRows) multiply_packed<format, rows.value, true>(tile, weights);
  });
  if constexpr (kPairsSteps)
    for (int g = 0; g < tile.groups; ++g)
      for (int step = 0; step < kQuantGroup / 4; step += 2)
        for (int v = 0; v < 2; ++v) pair_steps(tile.expanded[g].bytes[step][v], tile.expanded[g].bytes[step + 1][v]);
}

template <class Dot> void multiply_what_was_expanded(const QuantisedTile<Dot>& tile) {
  dispatch_count<kQuantisedTileRows>(tile.rows, [&](auto rows) {
    if constexpr (rows.value >= kLeastSharingRows) multiply_expanded<Dot, rows.value>(tile);
  });
}

// Tiles [first, end) of rows over one panel, a chunk of groups at a time.
template <Format format>
void matmul_quantised_panel(const MatmulArgs& args, int panel, int first, int end, Lookahead& ahead) {
  using Dot = DotOf<format>;
  const Tiling<format> tiling(args.rows);
  const int tiles = end - first, first_row = tiling.first_row(first), rows = tiling.first_row(end) - first_row;
  int starts[kSharingTiles + 1];  // of each tile, counted from first_row
  for (int tile = 0; tile <= tiles; ++tile) starts[tile] = tiling.first_row(first + tile) - first_row;

  const int groups = ceil_div(args.weights.inputs, kQuantGroup), chunk = tiles > 1 ? kTuning.chunk_groups : groups;
  const auto* x = reinterpret_cast<const typename Dot::Activations*>(args.packed_x) + size_t(first_row) * groups;
  const auto* weights =
      reinterpret_cast<const WeightBlock<format>*>(panel_of<format>(args.weights, panel * kTileWidth));
  const Outputs outputs{args, first_row, panel * kTileWidth};
  typename Dot::Expanded expanded[kTuning.chunk_groups];
  Vec totals[kSharingTiles * kQuantisedTileRows][2];
  for (int row = 0; row < rows; ++row) totals[row][0] = totals[row][1] = Vec{};
  outputs.prefetch_all(rows, kTileWidth);

  // The first tile to run unpacks the chunk for the others, unless it is short. The last tile is never the shorter one.
  for (int group = 0; group < groups; group += chunk, weights += chunk / QuantTraits<format>::kGroups) {
    bool is_expanded = false;
    for (int number = tiles - 1; number >= 0; --number) {
      const int row = starts[number], height = starts[number + 1] - row;
      const QuantisedTile<Dot> tile{
          x + size_t(row) * groups + group * height, height, min(chunk, groups - group), totals + row, expanded, ahead};
      if constexpr (kSharesUnpacking<format>) {
        if (is_expanded) {
          multiply_what_was_expanded(tile);
          continue;
        }
        if (number > 0 && height > kLeastSharingRows) {
          multiply_and_expand<format>(tile, weights);
          is_expanded = true;
          continue;
        }
      }
      multiply_alone<format>(tile, weights);
    }
  }
  outputs.write_all(totals[0], rows, 2);
}

template <Format format> void matmul_quantised_strip(const MatmulArgs& args, const StripTask& task) {
  const int tiles = Tiling<format>(args.rows).tiles;
  const Passes passes(2 * tiles, task);
  // Other threads take the slices that follow, so there is nothing to fetch for them.
  Lookahead ahead{task.next, panel_bytes<format>(args.weights.inputs),
                  task.slices == 1 ? ceil_div(kGroupBytes<format>, 2 * tiles) : 0};
  for (int pass = passes.first, count = 1; pass < passes.end; pass += count) {
    int panel = pass / tiles, first = pass % tiles;
    if constexpr (kSharesUnpacking<format>) {
      count = passes.sharing(pass, tiles);
    } else if (task.slices == 1) {  // the second panel then finds the tile's activations in the cache
      panel = pass % 2;
      first = pass / 2;
    }
    matmul_quantised_panel<format>(args, 2 * task.strip + panel, first, first + count, ahead);
  }
}

}  // namespace forerun::FORERUN_ISA
