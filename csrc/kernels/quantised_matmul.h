// Matmul with quantised weights. The blocks of an output are added up in order, as floats.
#pragma once

#include "prefetcher.h"
#include "tiles.h"

namespace forerun::FORERUN_ISA {

template <Format format> constexpr bool kSharesUnpacking = QuantTraits<format>::kUnpacks || kPairsSteps;

template <Format format>
constexpr int kGroupBytes =
    (sizeof(WeightBlock<format>) + QuantTraits<format>::kGroups - 1) / QuantTraits<format>::kGroups;

// One tile's work on some consecutive blocks of a panel.
template <class Dot> struct QuantisedTile {
  const typename Dot::Activations* x;
  int rows, groups;
  Vec (*totals)[2];
  typename Dot::Expanded* expanded;
  Prefetcher& ahead;
  int prefetched;  // bytes, for each group

  // Calls accumulate(x, totals, ahead) for each block. Small blocks work on copies, which can stay in registers.
  template <int kRows, class Accumulate> FORERUN_INLINE void run(Accumulate accumulate) const {
    constexpr int kCopied = Dot::kGroups == 1 ? 2 * kRows : 0;
    Vec copies[kRows][2];
    Prefetcher local = ahead;
    FORERUN_UNROLLED_FOR (int i = 0; i < kCopied; ++i) copies[i / 2][i % 2] = totals[i / 2][i % 2];
    for (auto *from = x, *end = x + groups * kRows; from < end; from += Dot::kGroups * kRows) {
      local.skip_to_next();
      accumulate(from, kCopied ? copies : totals, local);
    }
    FORERUN_UNROLLED_FOR (int i = 0; i < kCopied; ++i) totals[i / 2][i % 2] = copies[i / 2][i % 2];
    ahead = local;
  }
};

// Unpacks a block as it is read. If kExpands, all that is read is also left in `expanded`.
template <Format format, bool kExpands, bool kIsWinograd> struct PackedBlock {
  using Traits = QuantTraits<format>;
  const WeightBlock<format>* weights;
  typename Traits::Dot::Expanded* expanded;

  FORERUN_INLINE VecI32 bytes_of(int g, int step, int v) const {
    const uint32_t bias = kIsWinograd && step % 2 == 0 ? kWinogradBias : 0;
    return keep(VecI32(VecU32(Traits::bytes_of(*weights, g, step, v)) | bias), expanded->groups[g].bytes[step][v]);
  }
  FORERUN_INLINE Vec factor_of(int g, int part, int v) const {
    return keep(Traits::factor_of(*weights, g, part, v), expanded->groups[g].factors[part][v]);
  }
  FORERUN_INLINE Vec offset_of(int g, int part, int v) const {
    return keep(Traits::offset_of(*weights, g, part, v), expanded->groups[g].offsets[part][v]);
  }
  FORERUN_INLINE Vec scale_of(int v) const { return keep(Traits::scale_of(*weights, v), expanded->scales[v]); }
  FORERUN_INLINE VecI32 term_of(int g, int v, VecI32 made) const { return keep(made, expanded->groups[g].terms[v]); }

  template <class T> static FORERUN_INLINE T keep(T value, T& place) {
    if constexpr (kExpands) place = value;
    return value;
  }
};

template <Format format, int kRows, bool kExpands, bool kIsWinograd>
void multiply_packed(const QuantisedTile<DotOf<format>>& tile, const WeightBlock<format>* weights) {
  PackedBlock<format, kExpands, kIsWinograd> block{weights, tile.expanded};
  const int bytes = tile.prefetched;
  tile.template run<kRows>([&](auto* x, Vec(*totals)[2], Prefetcher& ahead) FORERUN_INLINE_LAMBDA {
    const auto prefetch = [&]() FORERUN_INLINE_LAMBDA { ahead.fetch<kGroupBytes<format>>(bytes); };
    DotOf<format>::template accumulate<kRows, kIsWinograd ? Steps::winograd : Steps::single>(block, x, totals,
                                                                                             prefetch);
    ++block.weights;
    block.expanded += kExpands;
  });
}

template <class Dot, int kRows, bool kIsWinograd> void multiply_expanded(const QuantisedTile<Dot>& tile) {
  constexpr Steps kHow = kIsWinograd ? Steps::winograd : kPairsSteps ? Steps::paired : Steps::single;
  const auto* block = tile.expanded;
  const int bytes = tile.prefetched;
  tile.template run<kRows>([&](auto* x, Vec(*totals)[2], Prefetcher& ahead) FORERUN_INLINE_LAMBDA {
    const auto prefetch = [&]() FORERUN_INLINE_LAMBDA { ahead.fetch<kQuantGroup * kTileWidth / 2>(bytes); };
    Dot::template accumulate<kRows, kHow>(*block++, x, totals, prefetch);
  });
}

// Each of these three takes a tile of any height that can reach it.

template <Format format, bool kIsWinograd>
void multiply_alone(const QuantisedTile<DotOf<format>>& tile, const WeightBlock<format>* weights) {
  dispatch_count<kIsWinograd ? kQuantisedTileRows : kLoneQuantisedTileRows>(tile.rows, [&](auto rows) {
    if constexpr (!kIsWinograd || rows.value >= kLeastSharingRows)
      multiply_packed<format, rows.value, false, kIsWinograd>(tile, weights);
  });
}

// It also leaves the weights in `tile.expanded`, for the other tiles.
template <Format format, bool kIsWinograd>
void multiply_and_expand(const QuantisedTile<DotOf<format>>& tile, const WeightBlock<format>* weights) {
  dispatch_count<kQuantisedTileRows>(tile.rows, [&](auto rows) {
    if constexpr (rows.value > kLeastSharingRows) multiply_packed<format, rows.value, true, kIsWinograd>(tile, weights);
  });
  if constexpr (kPairsSteps)
    for (int block = 0; block < tile.groups / QuantTraits<format>::kGroups; ++block)
      for (auto& group : tile.expanded[block].groups)
        for (int step = 0; step < kQuantGroup / 4; step += 2)
          for (int v = 0; v < 2; ++v) pair_steps(group.bytes[step][v], group.bytes[step + 1][v]);
}

template <bool kIsWinograd, class Dot> void multiply_what_was_expanded(const QuantisedTile<Dot>& tile) {
  dispatch_count<kQuantisedTileRows>(tile.rows, [&](auto rows) {
    if constexpr (rows.value >= kLeastSharingRows) multiply_expanded<Dot, rows.value, kIsWinograd>(tile);
  });
}

// Tiles [first, end) of rows over one panel, a chunk of groups at a time.
template <Format format, bool kIsWinograd>
void matmul_quantised_panel(const MatmulArgs& args, int panel, int first, int end, const std::byte* next) {
  using Dot = DotOf<format>;
  static_assert(kTuning.chunk_groups % Dot::kGroups == 0);
  const Tiling<format> tiling(args.rows);
  const int tiles = end - first, first_row = tiling.first_row(first), rows = tiling.first_row(end) - first_row;
  int starts[kSharingTiles + 1];  // of each tile, counted from first_row
  for (int tile = 0; tile <= tiles; ++tile) starts[tile] = tiling.first_row(first + tile) - first_row;

  // Many tiles with nothing to unpack are faster if each reads its activations in one run.
  const bool is_chunked = tiles > 1 && (kSharesUnpacking<format> || tiles <= 4);
  const int groups = ceil_div(args.weights.inputs, kQuantGroup), chunk = is_chunked ? kTuning.chunk_groups : groups;
  const auto* x = reinterpret_cast<const typename Dot::Activations*>(args.packed_x) + size_t(first_row) * groups;
  const auto* weights =
      reinterpret_cast<const WeightBlock<format>*>(panel_of<format>(args.weights, panel * kTileWidth));
  Prefetcher ahead(weights, panel_bytes<format>(args.weights.inputs), next, chunk * kGroupBytes<format>, tiles);
  const int prefetched = ceil_div(kGroupBytes<format>, tiles);
  const Outputs outputs{args, first_row, panel * kTileWidth};
  typename Dot::Expanded expanded[kTuning.chunk_groups / Dot::kGroups];
  Vec totals[kSharingTiles * kQuantisedTileRows][2];
  for (int row = 0; row < rows; ++row) totals[row][0] = totals[row][1] = Vec{};
  outputs.prefetch_all(rows, kTileWidth);

  // The first tile to run unpacks the chunk for the others, unless it is short. The last tile is never the shorter one.
  for (int group = 0; group < groups; group += chunk, weights += chunk / Dot::kGroups) {
    bool is_expanded = false;
    for (int number = tiles - 1; number >= 0; --number) {
      const int row = starts[number], height = starts[number + 1] - row;
      const QuantisedTile<Dot> tile{x + size_t(row) * groups + group * height,
                                    height,
                                    min(chunk, groups - group),
                                    totals + row,
                                    expanded,
                                    ahead,
                                    prefetched};
      if constexpr (kSharesUnpacking<format>) {
        if (is_expanded) {
          multiply_what_was_expanded<kIsWinograd>(tile);
          continue;
        }
        if (number > 0 && height > kLeastSharingRows) {
          multiply_and_expand<format, kIsWinograd>(tile, weights);
          is_expanded = true;
          continue;
        }
      }
      multiply_alone<format, kIsWinograd>(tile, weights);
    }
  }
  outputs.write_all(totals[0], rows, 2);
}

template <Format format> void matmul_quantised_strip(const MatmulArgs& args, const StripTask& task) {
  const int tiles = Tiling<format>(args.rows).tiles;
  const Passes passes(2 * tiles, task);
  const auto panel = [&](int pass) { return 2 * task.strip + pass / tiles; };
  const auto multiply = uses_winograd<format>(args.rows)
                            ? matmul_quantised_panel<format, least_winograd_rows(format) != 0>
                            : matmul_quantised_panel<format, false>;
  for (int pass = passes.first, count; pass < passes.end; pass += count) {
    count = passes.sharing(pass, tiles);
    // Other threads take the slices that follow, so the last pass of a slice fetches nothing new.
    const std::byte* next = panel_of<format>(args.weights, panel(min(pass + count, passes.end - 1)) * kTileWidth);
    if (pass + count == passes.end && task.slices == 1) next = task.next;
    multiply(args, panel(pass), pass % tiles, pass % tiles + count, next);
  }
}

}  // namespace forerun::FORERUN_ISA
