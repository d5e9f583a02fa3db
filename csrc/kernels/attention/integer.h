// Tree attention in integers.
//
// The context is cut into chunks by position. Within a chunk, scores and weighted values are exact integer sums, so
// they are the same in any order and wherever the keys are stored. The chunks are added in order, as floats.
// So a tree node gets the bits that it would get if its path were decoded one token at a time.
#pragma once

#include "extent.h"
#include "softmax.h"

namespace forerun::FORERUN_ISA {

template <KVFormat format> struct WeightOf {
  using Type = uint16_t;
};
template <> struct WeightOf<KVFormat::int8> {
  using Type = uint8_t;
};

// One block of queries on one thread.
template <KVFormat format> class BlockAttention {
 public:
  static size_t scratch_bytes(int dim, int count, int nodes) { return Scratch(dim, count, nodes).bytes; }

  static void attend(const QueryBlock& block, int nodes, std::byte* scratch) {
    BlockAttention self(block, nodes, scratch);
    self.round_queries();
    self.start();
    for (int chunk = self.first_chunk(); chunk < self.end_chunk(); ++chunk) self.add_chunk(chunk, nullptr);
    self.finish();
  }

  static void attend_slice(const QueryBlock& block, int nodes, int slice, int slices, float* partials,
                           std::byte* scratch) {
    BlockAttention self(block, nodes, scratch);
    const int chunks = self.end_chunk() - self.first_chunk();
    const int first = int(int64_t(chunks) * slice / slices), end = int(int64_t(chunks) * (slice + 1) / slices);
    if (first < end) self.round_queries();
    for (int chunk = first; chunk < end; ++chunk) {
      float* own = partials + size_t(chunk) * block.count * self.partial_floats();
      std::memset(own, 0, sizeof(float) * block.count * self.partial_floats());
      for (int q = 0; q < block.count; ++q) write(own + q * self.partial_floats() + self.dim_, kNoWeights);
      self.add_chunk(self.first_chunk() + chunk, own);
    }
  }

  static void merge_slices(const QueryBlock& block, const float* partials, std::byte* scratch) {
    BlockAttention self(block, 0, scratch);
    self.start();
    for (int chunk = self.first_chunk(); chunk < self.end_chunk(); ++chunk)
      for (int q = 0; q < block.count; ++q, partials += self.partial_floats()) {
        float* totals = self.totals_ + q * self.dim_;
        const Vec factor = splat(self.softmaxes_[q].add(read<ChunkWeights>(partials + self.dim_), totals, self.dim_));
        for (int d = 0; d < self.dim_; d += kLanes)
          store(totals + d, madd(load(partials + d), factor, load(totals + d)));
      }
    self.finish();
  }

 private:
  using Weight = typename WeightOf<format>::Type;
  static constexpr int kMostQueries = kMostBlockTiles * kTileRows;
  // Of a tile's queries, for a block of dimensions. If sums are in halves, what those start from comes last.
  static constexpr int kStartsAt = kTileRows * kSteps<format>,
                       kBlockWords = kStartsAt + kSumsHalves<format> * kTileRows;
  static constexpr ChunkWeights kNoWeights = {kLowestScore, 0, 0};

  // Offsets. The scores and weights also have room for a tree's slots, which may lie beyond its positions' chunk.
  struct Scratch {
    size_t totals, scores, weights, value_scales, bytes;

    Scratch(int dim, int count, int nodes) {
      const size_t pages = kChunkPages + ceil_div(nodes, kPageSlots), slots = pages * ByPage<float>::kPageStride;
      totals = size_t(ceil_div(count, kTileRows)) * (padded_dim(dim) / kDimBlock) * kBlockWords * 4;
      totals = (totals + kCacheLine - 1) / kCacheLine * kCacheLine;
      scores = totals + size_t(count) * padded_dim(dim) * 4;
      weights = scores + slots * 4;
      value_scales = weights + slots * 2;
      bytes = value_scales + pages * kPageSlots * 4;
    }
  };

  // The part of a chunk that a tile sees, in whole pages.
  struct Part {
    int first_page;
    int pages;       // of positions
    int slot_pages;  // of the slots that hold them
  };

  BlockAttention(const QueryBlock& block, int nodes, std::byte* scratch)
      : block_(block),
        layout_(format, block.cache.dim),
        dim_(padded_dim(block.cache.dim)),
        tiles_(ceil_div(block.count, kTileRows)),
        prefetch_step_(ceil_div(kCacheLine, tiles_)),
        extent_(block.queries, block.count, block.params) {
    const Scratch offsets(dim_, block.count, nodes);
    words_ = reinterpret_cast<int32_t*>(scratch);
    totals_ = reinterpret_cast<float*>(scratch + offsets.totals);
    scores_ = {reinterpret_cast<float*>(scratch + offsets.scores)};
    weights_ = {reinterpret_cast<Weight*>(scratch + offsets.weights)};
    value_scales_ = reinterpret_cast<float*>(scratch + offsets.value_scales);
    for (int tile = 0; tile < tiles_; ++tile)
      extents_[tile] = Extent(block.queries + first_of(tile), height_of(tile), block.params);
  }

  int first_of(int tile) const { return block_.count * tile / tiles_; }
  int height_of(int tile) const { return first_of(tile + 1) - first_of(tile); }
  int first_chunk() const { return extent_.oldest / kChunkPositions; }
  int end_chunk() const { return ceil_div(extent_.end_of_positions, kChunkPositions); }
  int partial_floats() const { return dim_ + IntegerAttention::kPartialHeader; }
  int32_t* words_of(int tile) const { return words_ + tile * (dim_ / kDimBlock) * kBlockWords; }
  const std::byte* page_at(int page) const {
    return block_.cache.data + block_.queries[0].mask->page_table[page] * block_.cache.page_bytes;
  }
  const float* scales_at(const std::byte* page) const {
    return reinterpret_cast<const float*>(page + layout_.key_bytes + layout_.value_bytes);
  }

  // A chunk further on. After the last page come the first ones of the next head, which this thread probably takes.
  const std::byte* page_ahead_of(int page) const {
    const int first = extent_.oldest / kPageSlots, end = ceil_div(extent_.end_of_slots, kPageSlots);
    const int ahead = page + min(kChunkPages, end - first);
    return ahead < end ? page_at(ahead) : page_at(ahead - (end - first)) + layout_.bytes();
  }

  // What to prefetch while a tile reads the keys of one page of its part. All tiles together take two pages' keys while
  // they read two. The values follow them, and are taken likewise.
  TwoStreams prefetcher(int tile, const Part& part, int page) const {
    const int half = layout_.key_bytes / 2, step = prefetch_step_, share = half / kCacheLine * step;
    const std::byte* first = page_ahead_of(part.first_page + (page & ~1)) + tile * share;
    if ((page | 1) == part.slot_pages) return {first, half, step};  // it has no partner
    return {first + page % 2 * half, page_ahead_of(part.first_page + (page | 1)) + tile * share - first, step};
  }

  void round_queries() {
    const float* channel_scales = block_.cache.channel_scales;
    for (int tile = 0; tile < tiles_; ++tile)
      for (int q = first_of(tile); q < first_of(tile + 1); ++q) {
        const float* x = block_.queries[q].x;
        HeadVector query(block_.cache.dim,
                         [&](int d, int count) { return load(x + d, count) * load(channel_scales + d); });
        if constexpr (format == KVFormat::int8) query.rotate();
        const float scale = query.scale_for_scores<format, false>();
        const int r = q - first_of(tile);
        int32_t* words = words_of(tile);
        corrections_[q] = 0;
        for (int d = 0; d < dim_; d += kDimBlock, words += kBlockWords) {
          VecI32 sums{};
          for (int offset = 0; offset < kDimBlock; offset += kLanes) {
            const VecI32 integers = query.integers(d + offset, inverse(scale));
            write_narrow<format>(reinterpret_cast<Weight*>(words + r * kSteps<format>) + offset, integers);
            sums += integers;
          }
          const int32_t correction = narrow_correction(reduce_to_four(to_floats(sums), kAdd), kKeyBias);
          if constexpr (kSumsHalves<format>) words[kStartsAt + r] = correction;
          else if constexpr (format == KVFormat::int8) corrections_[q] += correction;
        }
        scales_[q] = max(1e-30f, scale * block_.params.scale);  // never 0, which would meet a masked score
      }
  }

  void start() {
    std::memset(totals_, 0, sizeof(float) * block_.count * dim_);
    for (int q = 0; q < block_.count; ++q) softmaxes_[q].start(block_.queries[q].sink);
  }

  void finish() {
    const float* channel_scales = block_.cache.channel_scales + dim_;
    for (int q = 0; q < block_.count; ++q) {
      const float share = 1 / softmaxes_[q].sum;
      // A chunk that the query does not see may still turn -0 into 0.
      HeadVector result(dim_, [&](int d, int) { return load(totals_ + q * dim_ + d) * share + 0.f; });
      if constexpr (format == KVFormat::int8) result.rotate_back();
      for_vectors(block_.cache.dim, [&](int d, int count) {
        store(block_.queries[q].out + d, load(result.x + d) * load(channel_scales + d), count);
      });
    }
  }

  // To the totals, or else as it is to `partials`, which hold zeros.
  void add_chunk(int chunk, float* partials) {
    const int start = chunk * kChunkPositions, end = start + kChunkPositions;
    for (int tile = 0; tile < tiles_; ++tile) {
      const Extent& extent = extents_[tile];
      if (extent.oldest >= end || extent.end_of_positions <= start) continue;
      const int first_page = max(start, extent.oldest) / kPageSlots, first = first_of(tile), height = height_of(tile);
      const int pages = ceil_div(min(end, extent.end_of_positions), kPageSlots) - first_page;
      const bool has_nodes = extent.has_tree && extent.shared < end;
      const Part part{first_page, pages, has_nodes ? ceil_div(extent.end_of_slots, kPageSlots) - first_page : pages};

      dispatch_count<kTileRows>(height, [&](auto rows) { this->template score<rows.value>(tile, part); });
      ChunkWeights chunks[kTileRows];
      softmax(tile, part, chunks);
      const int stride = partials ? partial_floats() : dim_;
      float* sums = (partials ? partials : totals_) + first * stride;
      float factors[kTileRows];
      for (int r = 0; r < height; ++r) {
        if (partials) write(sums + r * stride + dim_, chunks[r]);
        factors[r] = partials ? 1 : softmaxes_[first + r].add(chunks[r], sums + r * stride, dim_);
      }
      dispatch_count<kTileRows>(
          height, [&](auto rows) { this->template weigh_values<rows.value>(tile, part, factors, sums, stride); });
    }
  }

  template <int kRows> __attribute__((noinline)) void score(int tile, const Part& part) {
    const int32_t *words = words_of(tile), *corrections = corrections_ + first_of(tile);
    const int blocks = dim_ / kDimBlock;
    for (int page = 0; page < part.slot_pages; ++page) {
      const std::byte *keys = page_at(part.first_page + page), *next = page_ahead_of(part.first_page + page);
      const float* scales = scales_at(keys);
      for (int slot = 0; slot < kPageSlots; slot += kLanes) {
        store(value_scales_ + page * kPageSlots + slot, load(scales + kPageSlots + slot));
        if (tile == 0 && slot * 4 % kCacheLine == 0) {
          prefetch(scales_at(next) + slot);
          prefetch(scales_at(next) + kPageSlots + slot);
        }
      }
      TwoStreams ahead = prefetcher(tile, part, page);
#pragma GCC unroll 1
      for (int slot = 0; slot < kPageSlots; slot += kTileWidth) {
        VecI32 sums[kRows][2];
        FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
          sums[r][0] = sums[r][1] = VecI32{} + (format == KVFormat::int8 && kKeyBias ? corrections[r] : 0);
        for (int block = 0; block < blocks; ++block) {
          const std::byte* cached = keys + block * kSteps<format> * kRowBytes + slot * 4;
          const int32_t* own = words + block * kBlockWords;
          if constexpr (kSumsHalves<format>) dot_rows_in_halves<kRows, true>(sums, cached, own, own + kStartsAt, ahead);
          else dot_rows<format, kRows, true>(sums, cached, own, ahead);
        }
        float* out = scores_.at(0, page * kPageSlots + slot);
        FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v) {
          const Vec scale = load(scales + slot + v * kLanes);
          FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r)
            store(out + r * kPageSlots + v * kLanes, to_floats(sums[r][v]) * scale);
        }
      }
    }
  }

  // Each step is done for all queries before the next, so that one's reductions run beside another's loop.
  __attribute__((noinline)) void softmax(int tile, const Part& part, ChunkWeights* chunks) {
    const Extent& extent = extents_[tile];
    const Query* queries = block_.queries + first_of(tile);
    const int height = height_of(tile), start = part.first_page * kPageSlots, end = start + part.pages * kPageSlots;
    const bool is_edge = extent.newest_start > start || extent.shared < end;
    const float cap = block_.params.soft_cap;
    float scales[kTileRows];
    for (int r = 0; r < height; ++r) {
      scales[r] = cap > 0 ? kLog2E : scales_[first_of(tile) + r] * kLog2E;
      for (int page = 0; cap > 0 && page < part.slot_pages; ++page)
        soft_cap(scores_.at(r, page * kPageSlots), kPageSlots, scales_[first_of(tile) + r], cap);
      if (is_edge) order_and_mask(r, *queries[r].mask, start, end);
      chunks[r].shift = shift_of(scores_.at(r, 0), part.pages, scales[r]);
    }
    for (int r = 0; r < height; ++r) {
      const float* value_scales = value_scales_;
      float own[kChunkPositions];
      if (is_edge && queries[r].mask->path_length) {
        std::memcpy(own, value_scales_, sizeof(float) * (end - start));
        for_path(*queries[r].mask, start, end, [&](int position, int slot) { own[position] = value_scales_[slot]; });
        value_scales = own;
      }
      chunks[r] = weigh<format>(scores_.at(r, 0), part.pages, scales[r], chunks[r].shift, value_scales);
    }
    for (int r = 0; r < height; ++r) round_weights<format>(scores_.at(r, 0), part.pages, chunks[r], weights_.at(r, 0));
    for (int r = 0; is_edge && r < height; ++r) move_weights_to_slots(r, *queries[r].mask, part);
  }

  // Calls body(position, slot) for the nodes that a query sees within [start, end), counted from `start`.
  template <bool kBackwards = false, class Body>
  void for_path(const MaskRow& mask, int start, int end, Body body) const {
    const int first = max(start, mask.prefix_length), last = min(end, end_position(mask)) - 1;
    for (int i = 0; i <= last - first; ++i) {
      const int position = kBackwards ? last - i : first + i;
      body(position - start, mask.path[position - mask.prefix_length] - start);
    }
  }

  // A node's slot is never below its position, so this can be done in place.
  void order_and_mask(int r, const MaskRow& mask, int start, int end) {
    for_path(mask, start, end, [&](int position, int slot) { *scores_.at(r, position) = *scores_.at(r, slot); });
    const int first = first_position(mask, block_.params) - start, stop = end_position(mask) - start;
    for (int position = 0; position < end - start; position += kLanes) {
      if (position >= first && position + kLanes <= stop) continue;
      const VecI32 lanes = iota() + position;
      float* scores = scores_.at(r, position);
      store(scores, ((lanes >= first) & (lanes < stop)) ? load(scores) : splat(-kInfinity));
    }
  }

  void move_weights_to_slots(int r, const MaskRow& mask, const Part& part) {
    for (int page = part.pages; page < part.slot_pages; ++page)
      std::memset(weights_.at(r, page * kPageSlots), 0, sizeof(Weight) * kPageSlots);
    const int start = part.first_page * kPageSlots;
    for_path<true>(mask, start, start + part.pages * kPageSlots, [&](int position, int slot) {
      const Weight weight = *weights_.at(r, position);
      *weights_.at(r, position) = 0;
      *weights_.at(r, slot) = weight;
    });
  }

  // out[kRows][stride] += factors[kRows] * the weighted values.
  template <int kRows>
  __attribute__((noinline)) void weigh_values(int tile, const Part& part, const float* factors, float* out,
                                              int stride) {
    const std::byte* values[kChunkPages];
    for (int page = 0; page < min(part.slot_pages, kChunkPages); ++page)
      values[page] = page_at(part.first_page + page) + layout_.key_bytes;
    // Halves are bounded by position. In a tree's slots other weights may come together, so those go a word at a time.
    const Extent& extent = extents_[tile];
    const int plain_pages = extent.has_tree ? extent.shared / kPageSlots - part.first_page : part.slot_pages;
    // The pages are read a tile of dimensions at a time, but prefetched one after another.
    TwoStreams ahead{};
    int prefetched_pages = 0, calls_left = 0;
    for (int d = 0; d < dim_; d += kTileWidth) {
      const int offset = d / kDimBlock * kSteps<format> * kRowBytes + d % kDimBlock * 4;
      VecI32 sums[kRows][2];  // GCC would clear these with a slow string instruction
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = VecI32(opaque(Vec{}));
      for (int page = 0; page < part.slot_pages; ++page, --calls_left) {
        if (calls_left == 0) {
          ahead = prefetcher(tile, part, prefetched_pages++);
          ahead.at += layout_.key_bytes;
          calls_left = dim_ / kTileWidth;
        }
        const std::byte* own = page < kChunkPages ? values[page] : page_at(part.first_page + page) + layout_.key_bytes;
        const auto* words = reinterpret_cast<const int32_t*>(weights_.at(0, page * kPageSlots));
        if constexpr (!kSumsHalves<format>) {
          dot_rows<format, kRows, false>(sums, own + offset, words, ahead);
        } else if (page < plain_pages) {
          dot_rows_in_halves<kRows, false>(sums, own + offset, words, nullptr, ahead);
        } else {
#pragma GCC unroll 1
          for (int step = 0; step < kSteps<format>; ++step)
            dot_rows_in_halves<kRows, false, 1>(sums, own + offset + step * kRowBytes, words + step, nullptr, ahead);
        }
      }
      float* totals = out + d;
      FORERUN_UNROLLED_FOR (int r = 0; r < kRows; ++r, totals += stride)
        FORERUN_UNROLLED_FOR (int v = 0; v < 2; ++v)
          store(totals + v * kLanes, madd(to_floats(sums[r][v]), splat(factors[r]), load(totals + v * kLanes)));
    }
  }

  const QueryBlock& block_;
  const HeadLayout layout_;
  const int dim_, tiles_;  // the dimensions are padded
  const int prefetch_step_;
  const Extent extent_;
  Extent extents_[kMostBlockTiles];
  int32_t* words_;  // [tile, block of dimensions, kBlockWords]
  float* totals_;   // [query, dim]
  ByPage<float> scores_;
  ByPage<Weight> weights_;
  float* value_scales_;                // of the slots that the tile is at
  float scales_[kMostQueries];         // of each query's scores
  int32_t corrections_[kMostQueries];  // for the keys' bias; 0 if the halves' starts cancel it
  RunningSoftmax softmaxes_[kMostQueries];
};

}  // namespace forerun::FORERUN_ISA
