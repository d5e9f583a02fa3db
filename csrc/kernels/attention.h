// Tree attention over the paged cache.
//
// A score is one sequential sum over the head's dimensions, wherever its key is stored. Scores are
// then put in order of position, and the softmax and the weighted values are summed in that order.
// So a tree node gets the bits that it would get if its path were decoded one token at a time.
// A window counts positions, not slots, and evicts nothing.
#pragma once

#include "vec_math.h"

namespace forerun::FORERUN_ISA {

template <Format format> struct PagedHead {
  static constexpr int kSize = kBytes<format>;
  const HeadCache& cache;
  const int32_t* table;

  int value_bytes() const { return ceil_div(cache.dim, kValueAlign) * kValueAlign * kSize; }
  std::byte* keys(int page) const { return cache.data + table[page] * cache.page_bytes; }
  std::byte* values(int page) const { return keys(page) + cache.dim * kPageSlots * kSize; }
  std::byte* value(int slot) const { return values(slot / kPageSlots) + slot % kPageSlots * value_bytes(); }
};

// While two pages are read, it prefetches the next two, at an even pace: memory serves two streams faster than one.
// The keys of pages [first, last] lead on to their values, and those to the keys of the next head.
template <Format format> struct Prefetcher {
  // Steps between prefetches. Each step reads kTileWidth elements.
  static constexpr int kEvery = 2 * kCacheLine / (kTileWidth * kBytes<format>);
  const PagedHead<format>& pages;
  int first, last;
  const std::byte *stream0 = nullptr, *stream1 = nullptr;

  // `page` counts on from the last of the keys to the values.
  const std::byte* start(int page) const {
    const int count = last + 1 - first;
    if (page <= last) return pages.keys(page);
    if (page - count <= last) return pages.values(page - count);
    return pages.values(min(page - 2 * count, last)) + kPageSlots * pages.value_bytes();
  }
  FORERUN_INLINE void begin_page(int page) {
    if ((page - first) % 2 == 0 || !stream0) stream0 = start(page + 2), stream1 = start(page + 3);
  }
  FORERUN_INLINE void step(int index) {
    if (index % kEvery == 0) prefetch(stream0), prefetch(stream1), stream0 += kCacheLine, stream1 += kCacheLine;
  }
};

template <Format format>
void store_kv_as(const HeadCache& cache, int page, int offset, const float* key, const float* value) {
  const PagedHead<format> pages{cache, &page};
  constexpr int kSize = kBytes<format>;
  auto narrow = [](Vec x) {
    if constexpr (format == Format::float16) return fp32_to_fp16(x);
    else return x;
  };
  for_vectors(cache.dim, [&](int d, int count) {
    write(pages.value(offset) + d * kSize, narrow(load(value + d, count)));
    const auto keys = narrow(load(key + d, count));
    for (int lane = 0; lane < count; ++lane)
      write(pages.keys(0) + ((d + lane) * kPageSlots + offset) * kSize, keys[lane]);
  });
}

inline void store_kv(const HeadCache& cache, int page, int offset, const float* key, const float* value) {
  if (cache.format == Format::float16) store_kv_as<Format::float16>(cache, page, offset, key, value);
  else store_kv_as<Format::float32>(cache, page, offset, key, value);
}

// Scores every query against slots [first, slots), rounded out to whole vectors. `interleaved` is room for [dim,
// query].
template <Format format, int kCount>
void score_keys(const QueryTile& queries, Prefetcher<format> prefetcher, int first, int slots, float* interleaved) {
  const PagedHead<format>& pages = prefetcher.pages;
  constexpr int kSize = kBytes<format>;
  const int dim = pages.cache.dim;
  for (int q = 0; q < kCount; ++q)
    for (int d = 0; d < dim; ++d) interleaved[d * kCount + q] = queries.query[q][d];
  for (int slot = first / kTileWidth * kTileWidth; slot < slots; slot += kTileWidth) {
    const int page = slot / kPageSlots, offset = slot % kPageSlots * kSize;
    const std::byte* keys = pages.keys(page) + offset;
    if (offset == 0 || slot <= first) prefetcher.begin_page(page);
    Vec sums[kCount][2] = {};
    for (int d = 0; d < dim; ++d, keys += kPageSlots * kSize) {
      prefetcher.step(d);
      const Vec low = widen<format>(keys), high = widen<format>(keys + kLanes * kSize);
      FORERUN_UNROLLED_FOR (int q = 0; q < kCount; ++q) {
        const Vec query = splat(interleaved[d * kCount + q]);
        sums[q][0] = madd(low, query, sums[q][0]);
        sums[q][1] = madd(high, query, sums[q][1]);
      }
    }
    FORERUN_UNROLLED_FOR (int q = 0; q < kCount; ++q) {
      store(queries.scores + q * queries.score_stride + slot, sums[q][0]);
      store(queries.scores + q * queries.score_stride + slot + kLanes, sums[q][1]);
    }
  }
}

// Sums the weighted values of slots [oldest, shared) for all queries, a page at a time.
// `out` is [dim / kTileWidth, query, kTileWidth], of which dimensions [from, to) are written.
template <Format format, int kCount>
void accumulate_shared_values(const QueryTile& queries, Prefetcher<format> prefetcher, int oldest, int shared, int from,
                              int to, float* out) {
  constexpr int kSize = kBytes<format>;
  const PagedHead<format>& pages = prefetcher.pages;
  const int step = pages.value_bytes();
  std::memset(out + from * kCount, 0, sizeof(float) * (to - from) * kCount);
  for (int first = oldest, end; first < shared; first = end) {
    end = min(shared, (first / kPageSlots + 1) * kPageSlots);
    prefetcher.begin_page(first / kPageSlots + prefetcher.last + 1 - prefetcher.first);
    for (int d = from; d < to; d += kTileWidth) {
      const std::byte* value = pages.value(first) + d * kSize;
      Vec sums[kCount][2];
      FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kCount; ++i) sums[i / 2][i % 2] = load(out + d * kCount + i * kLanes);
      for (int slot = first; slot < end; ++slot, value += step) {
        prefetcher.step(slot);
        const Vec low = widen<format>(value), high = widen<format>(value + kLanes * kSize);
        FORERUN_UNROLLED_FOR (int q = 0; q < kCount; ++q) {
          const Vec weight = splat(queries.scores[q * queries.score_stride + slot]);
          sums[q][0] = madd(low, weight, sums[q][0]);
          sums[q][1] = madd(high, weight, sums[q][1]);
        }
      }
      FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kCount; ++i) store(out + d * kCount + i * kLanes, sums[i / 2][i % 2]);
    }
  }
}

// The slots that a tile's queries see.
struct Extent {
  int oldest, shared, end;  // all see those before `shared` that their windows reach

  explicit Extent(const QueryTile& queries) : oldest(INT32_MAX), shared(INT32_MAX), end(0) {
    for (int q = 0; q < queries.count; ++q) {
      const MaskRow& mask = *queries.mask_rows[q];
      oldest = min(oldest, window_start(mask, queries.params)), shared = min(shared, mask.prefix_length);
      end = max(end, mask.slot + 1);
    }
    shared = max(shared, oldest);
  }

  static int window_start(const MaskRow& mask, const AttentionParams& params) {
    return params.window ? max(mask.prefix_length + mask.path_length - mask.later_rows - params.window, 0) : 0;
  }
};

template <Format format> void score_as(const QueryTile& queries, int slice, int slices, float* scratch) {
  const PagedHead<format> pages{queries.cache, queries.mask_rows[0]->page_table};
  const Extent extent(queries);
  const int first_page = extent.oldest / kPageSlots, last_page = (extent.end - 1) / kPageSlots;
  const auto start = [&](int n) {
    return (first_page + int(int64_t(last_page + 1 - first_page) * n / slices)) * kPageSlots;
  };
  const int first = max(start(slice), extent.oldest), end = min(start(slice + 1), extent.end);
  if (first >= end) return;
  dispatch_count<kTileRows>(queries.count, [&](auto count) {
    score_keys<format, count.value>(queries, {pages, first_page, last_page}, first, end, scratch);
  });
}

inline void attention_scores(const QueryTile& queries, int slice, int slices, float* scratch) {
  if (queries.cache.format == Format::float16) score_as<Format::float16>(queries, slice, slices, scratch);
  else score_as<Format::float32>(queries, slice, slices, scratch);
}

inline void attention_softmax(const QueryTile& queries, int slice, int slices, float*) {
  const AttentionParams& params = queries.params;
  const Extent extent(queries);
  for (int q = slice; q < queries.count; q += slices) {
    const MaskRow& mask = *queries.mask_rows[q];
    float* scores = queries.scores + q * queries.score_stride;
    float& denominator = scores[queries.score_stride - 1];
    // A node's slot is never below its position, so this can be done in place.
    const int first = Extent::window_start(mask, params), length = mask.prefix_length + mask.path_length - first;
    for (int i = max(first - mask.prefix_length, 0); i < mask.path_length; ++i)
      scores[mask.prefix_length + i] = scores[mask.path[i]];
    // What only the other queries see gets no weight, and leaves this one's sums at zero.
    for (int position = extent.oldest; position < first; ++position) scores[position] = 0;
    scores += first;
    if (params.soft_cap > 0) soft_cap(scores, length, params.scale, params.soft_cap);
    const float scale = params.soft_cap > 0 ? 1 : params.scale;
    const float sink = queries.sink[q] ? *queries.sink[q] / scale : -kInfinity;
    const float shift = max(sink, row_max(scores, length));
    denominator = exp_and_sum(scores, length, shift, scale, scores);
    if (queries.sink[q]) denominator += exp(splat((sink - shift) * scale))[0];
  }
}

template <Format format> void weigh_values_as(const QueryTile& queries, int slice, int slices, float* scratch) {
  const PagedHead<format> pages{queries.cache, queries.mask_rows[0]->page_table};
  const Extent extent(queries);
  const int tiles = ceil_div(queries.cache.dim, kTileWidth);
  const int from = tiles * slice / slices * kTileWidth, to = tiles * (slice + 1) / slices * kTileWidth;
  if (from == to) return;
  const Prefetcher<format> prefetcher{pages, extent.oldest / kPageSlots, (extent.end - 1) / kPageSlots};
  dispatch_count<kTileRows>(queries.count, [&](auto count) {
    accumulate_shared_values<format, count.value>(queries, prefetcher, extent.oldest, extent.shared, from, to, scratch);
  });
  const float* sums = scratch + from * queries.count;
  for (int d = from; d < to; d += kTileWidth) {
    for (int q = 0; q < queries.count; ++q, sums += kTileWidth) {
      const MaskRow& mask = *queries.mask_rows[q];
      Vec low = load(sums), high = load(sums + kLanes);
      for (int position = extent.shared; position < mask.prefix_length + mask.path_length; ++position) {
        const int slot = position < mask.prefix_length ? position : mask.path[position - mask.prefix_length];
        const std::byte* value = pages.value(slot) + d * kBytes<format>;
        const Vec weight = splat(queries.scores[q * queries.score_stride + position]);
        low = madd(widen<format>(value), weight, low);
        high = madd(widen<format>(value + kLanes * kBytes<format>), weight, high);
      }
      const float denominator = queries.scores[(q + 1) * queries.score_stride - 1];
      const int left = queries.cache.dim - d;
      store(queries.out[q] + d, low / denominator, left);
      if (left > kLanes) store(queries.out[q] + d + kLanes, high / denominator, left - kLanes);
    }
  }
}

inline void attention_values(const QueryTile& queries, int slice, int slices, float* scratch) {
  if (queries.cache.format == Format::float16) weigh_values_as<Format::float16>(queries, slice, slices, scratch);
  else weigh_values_as<Format::float32>(queries, slice, slices, scratch);
}

}  // namespace forerun::FORERUN_ISA
