// Tree attention in float32.
//
// A score is one sequential sum over the head's dimensions, wherever its key is stored. Scores are
// then put in order of position, and the softmax and the weighted values are summed in that order.
// So a tree node gets the bits that it would get if its path were decoded one token at a time.
#pragma once

#include "../vec_math.h"
#include "extent.h"

namespace forerun::FORERUN_ISA {

struct FloatPages {
  const KVHead& cache;
  const int32_t* table;

  int value_floats() const { return padded_dim(cache.dim); }
  float* keys(int page) const { return reinterpret_cast<float*>(cache.data + table[page] * cache.page_bytes); }
  float* values(int page) const { return keys(page) + cache.dim * kPageSlots; }
  float* value(int slot) const { return values(slot / kPageSlots) + slot % kPageSlots * value_floats(); }
};

// While two pages are read, it prefetches the next two, at an even pace: memory serves two streams faster than one.
// The keys of pages [first, last] lead on to their values, and those to the keys of the next head.
struct FloatPrefetcher {
  static constexpr int kEvery = 32 / kTileWidth;  // steps between prefetches. Each step reads kTileWidth floats
  const FloatPages& pages;
  int first, last;
  const float *stream0 = nullptr, *stream1 = nullptr;

  // `page` counts on from the last of the keys to the values.
  const float* start(int page) const {
    const int count = last + 1 - first;
    if (page <= last) return pages.keys(page);
    if (page - count <= last) return pages.values(page - count);
    return pages.values(min(page - 2 * count, last)) + kPageSlots * pages.value_floats();
  }
  FORERUN_INLINE void begin_page(int page) {
    if ((page - first) % 2 && stream0) return;
    stream0 = start(page + 2);
    stream1 = start(page + 3);
  }
  FORERUN_INLINE void step(int index) {
    if (index % kEvery) return;
    prefetch(stream0);
    prefetch(stream1);
    stream0 += kCacheLine / 4;
    stream1 += kCacheLine / 4;
  }
};

inline void store_floats(const KVHead& cache, int page, int offset, const float* key, const float* value) {
  const FloatPages pages{cache, &page};
  for_vectors(cache.dim, [&](int d, int count) { store(pages.value(offset) + d, load(value + d, count)); });
  for (int d = 0; d < cache.dim; ++d) pages.keys(0)[d * kPageSlots + offset] = key[d];
}

// Scores every query against slots [first, end), rounded out to whole vectors. `interleaved` is room for [dim, query].
template <int kCount>
void score_keys(const Query* queries, FloatPrefetcher prefetcher, int first, int end, float* scores, size_t stride,
                float* interleaved) {
  const FloatPages& pages = prefetcher.pages;
  const int dim = pages.cache.dim;
  for (int q = 0; q < kCount; ++q)
    for (int d = 0; d < dim; ++d) interleaved[d * kCount + q] = queries[q].x[d];
  for (int slot = first / kTileWidth * kTileWidth; slot < end; slot += kTileWidth) {
    const int page = slot / kPageSlots, offset = slot % kPageSlots;
    const float* keys = pages.keys(page) + offset;
    if (offset == 0 || slot <= first) prefetcher.begin_page(page);
    Vec sums[kCount][2] = {};
    for (int d = 0; d < dim; ++d, keys += kPageSlots) {
      prefetcher.step(d);
      const Vec low = load(keys), high = load(keys + kLanes);
      FORERUN_UNROLLED_FOR (int q = 0; q < kCount; ++q) {
        const Vec query = splat(interleaved[d * kCount + q]);
        sums[q][0] = madd(low, query, sums[q][0]);
        sums[q][1] = madd(high, query, sums[q][1]);
      }
    }
    FORERUN_UNROLLED_FOR (int q = 0; q < kCount; ++q) {
      store(scores + q * stride + slot, sums[q][0]);
      store(scores + q * stride + slot + kLanes, sums[q][1]);
    }
  }
}

// Adds the weighted values of the slots that all queries see, a page at a time.
// `out` is [dim / kTileWidth, query, kTileWidth], of which dimensions [from, to) are written.
template <int kCount>
void accumulate_shared_values(const float* weights, size_t stride, FloatPrefetcher prefetcher, const Extent& extent,
                              int from, int to, float* out) {
  const FloatPages& pages = prefetcher.pages;
  const int step = pages.value_floats();
  for (int first = extent.newest_start, end; first < extent.shared; first = end) {
    end = min(extent.shared, (first / kPageSlots + 1) * kPageSlots);
    prefetcher.begin_page(first / kPageSlots + prefetcher.last + 1 - prefetcher.first);
    for (int d = from; d < to; d += kTileWidth) {
      const float* value = pages.value(first) + d;
      Vec sums[kCount][2];
      FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kCount; ++i) sums[i / 2][i % 2] = load(out + d * kCount + i * kLanes);
      for (int slot = first; slot < end; ++slot, value += step) {
        prefetcher.step(slot);
        const Vec low = load(value), high = load(value + kLanes);
        FORERUN_UNROLLED_FOR (int q = 0; q < kCount; ++q) {
          const Vec weight = splat(weights[q * stride + slot]);
          sums[q][0] = madd(low, weight, sums[q][0]);
          sums[q][1] = madd(high, weight, sums[q][1]);
        }
      }
      FORERUN_UNROLLED_FOR (int i = 0; i < 2 * kCount; ++i) store(out + d * kCount + i * kLanes, sums[i / 2][i % 2]);
    }
  }
}

inline void attention_scores(const QueryBlock& block, float* scores, size_t stride, int slice, int slices,
                             float* scratch) {
  const FloatPages pages{block.cache, block.queries[0].mask->page_table};
  const Extent extent(block.queries, block.count, block.params);
  const int first_page = extent.oldest / kPageSlots, last_page = (extent.end_of_slots - 1) / kPageSlots;
  const auto start = [&](int n) {
    return (first_page + int(int64_t(last_page + 1 - first_page) * n / slices)) * kPageSlots;
  };
  const int first = max(start(slice), extent.oldest), end = min(start(slice + 1), extent.end_of_slots);
  if (first >= end) return;
  dispatch_count<kTileRows>(block.count, [&](auto count) {
    score_keys<count.value>(block.queries, {pages, first_page, last_page}, first, end, scores, stride, scratch);
  });
}

inline void attention_softmax(const QueryBlock& block, float* all_scores, size_t stride, int slice, int slices,
                              float*) {
  const AttentionParams& params = block.params;
  for (int q = slice; q < block.count; q += slices) {
    const Query& query = block.queries[q];
    const MaskRow& mask = *query.mask;
    float* scores = all_scores + q * stride;
    float& denominator = scores[stride - 1];
    // A node's slot is never below its position, so this can be done in place.
    const int first = first_position(mask, params), length = end_position(mask) - first;
    for (int i = max(first - mask.prefix_length, 0); i < mask.path_length; ++i)
      scores[mask.prefix_length + i] = scores[mask.path[i]];
    scores += first;
    if (params.soft_cap > 0) soft_cap(scores, length, params.scale, params.soft_cap);
    const float scale = params.soft_cap > 0 ? 1 : params.scale;
    const float sink = query.sink ? *query.sink / scale : -kInfinity;
    const float shift = max(sink, row_max(scores, length));
    denominator = exp_and_sum(scores, length, shift, scale, scores);
    if (query.sink) denominator += exp(splat((sink - shift) * scale))[0];
  }
}

inline void attention_values(const QueryBlock& block, float* weights, size_t stride, int slice, int slices,
                             float* scratch) {
  const FloatPages pages{block.cache, block.queries[0].mask->page_table};
  const Extent extent(block.queries, block.count, block.params);
  const int tiles = ceil_div(block.cache.dim, kTileWidth);
  const int from = tiles * slice / slices * kTileWidth, to = tiles * (slice + 1) / slices * kTileWidth;
  if (from == to) return;
  const FloatPrefetcher prefetcher{pages, extent.oldest / kPageSlots, (extent.end_of_slots - 1) / kPageSlots};
  // A query reads no value that only others see, since a weight of 0 would not hide a NaN.
  const auto add_own = [&](int q, int d, int first, int end, Vec& low, Vec& high) FORERUN_INLINE_LAMBDA {
    const MaskRow& mask = *block.queries[q].mask;
    for (int position = max(first, first_position(mask, block.params)); position < end; ++position) {
      const int slot = position < mask.prefix_length ? position : mask.path[position - mask.prefix_length];
      const Vec weight = splat(weights[q * stride + position]);
      low = madd(load(pages.value(slot) + d), weight, low);
      high = madd(load(pages.value(slot) + d + kLanes), weight, high);
    }
  };
  float* sums = scratch + from * block.count;
  for (int d = from; d < to; d += kTileWidth) {
    for (int q = 0; q < block.count; ++q, sums += kTileWidth) {
      Vec low{}, high{};
      add_own(q, d, 0, min(extent.newest_start, extent.shared), low, high);
      store(sums, low);
      store(sums + kLanes, high);
    }
  }
  dispatch_count<kTileRows>(block.count, [&](auto count) {
    accumulate_shared_values<count.value>(weights, stride, prefetcher, extent, from, to, scratch);
  });
  sums = scratch + from * block.count;
  for (int d = from; d < to; d += kTileWidth) {
    for (int q = 0; q < block.count; ++q, sums += kTileWidth) {
      Vec low = load(sums), high = load(sums + kLanes);
      add_own(q, d, extent.shared, end_position(*block.queries[q].mask), low, high);
      const float denominator = weights[(q + 1) * stride - 1];
      const int left = block.cache.dim - d;
      store(block.queries[q].out + d, low / denominator, left);
      if (left > kLanes) store(block.queries[q].out + d + kLanes, high / denominator, left - kLanes);
    }
  }
}

}  // namespace forerun::FORERUN_ISA
