// Tree attention over the paged cache.
//
// A score is one sequential sum over the head's dimensions, wherever its key is stored. Scores are
// then put in order of position, and the softmax and the weighted values are summed in that order.
// So a tree node gets the bits that it would get if its path were decoded one token at a time.
// A window counts positions, not slots, and evicts nothing.
#pragma once

#include "vec_math.h"

namespace forerun::FORERUN_ISA {

template <Format format> struct Pages {
  static constexpr int kSize = kBytes<format>;
  const HeadCache& cache;
  const int32_t* table;

  int value_bytes() const { return blocks_of(cache.dim, kValueAlign) * kValueAlign * kSize; }
  std::byte* keys(int page) const { return cache.data + table[page] * cache.page_bytes; }
  std::byte* values(int page) const { return keys(page) + cache.dim * kPageSlots * kSize; }
  std::byte* value(int slot) const { return values(slot / kPageSlots) + slot % kPageSlots * value_bytes(); }
};

// While two pages are read, it fetches the next two, at an even pace: memory serves two streams faster than one.
// The keys of pages [first, last] lead on to their values, and those to the keys of the next head.
template <Format format> struct Fetcher {
  static constexpr int kEvery = 2 * kCacheLine / (kPair * kBytes<format>);  // steps, each of which reads kPair numbers
  const Pages<format>& pages;
  int first, last;
  const std::byte *one = nullptr, *other = nullptr;

  // `page` counts on from the last of the keys to the values.
  const std::byte* start(int page) const {
    const int count = last + 1 - first;
    if (page <= last) return pages.keys(page);
    if (page - count <= last) return pages.values(page - count);
    return pages.values(lesser(page - 2 * count, last)) + kPageSlots * pages.value_bytes();
  }
  FORERUN_INLINE void enter(int page) {
    if ((page - first) % 2 == 0 || !one) one = start(page + 2), other = start(page + 3);
  }
  FORERUN_INLINE void step(int number) {
    if (number % kEvery == 0) prefetch(one), prefetch(other), one += kCacheLine, other += kCacheLine;
  }
};

template <Format format> void store_slot_as(const HeadCache& cache, int page, int offset, const float* key, const float* value) {
  const Pages<format> pages{cache, &page};
  constexpr int kSize = kBytes<format>;
  auto narrow = [](Vec x) {
    if constexpr (format == Format::float16) return to_halves(x);
    else return x;
  };
  for_vectors(cache.dim, [&](int d, int count) {
    write(pages.value(offset) + d * kSize, narrow(load(value + d, count)));
    const auto keys = narrow(load(key + d, count));
    for (int lane = 0; lane < count; ++lane) write(pages.keys(0) + ((d + lane) * kPageSlots + offset) * kSize, keys[lane]);
  });
}

inline void store_slot(const HeadCache& cache, int page, int offset, const float* key, const float* value) {
  if (cache.format == Format::float16) store_slot_as<Format::float16>(cache, page, offset, key, value);
  else store_slot_as<Format::float32>(cache, page, offset, key, value);
}

// Scores every query against slots [first, slots), rounded out to whole vectors.
template <Format format, int kCount> void score_keys(const Queries& queries, Fetcher<format> fetcher, int first, int slots) {
  const Pages<format>& pages = fetcher.pages;
  constexpr int kSize = kBytes<format>;
  const int dim = pages.cache.dim;
  float* interleaved = queries.scores + kCount * queries.score_stride;  // [dim, query]
  for (int q = 0; q < kCount; ++q)
    for (int d = 0; d < dim; ++d) interleaved[d * kCount + q] = queries.query[q][d];
  for (int slot = first / kPair * kPair; slot < slots; slot += kPair) {
    const int page = slot / kPageSlots, offset = slot % kPageSlots * kSize;
    const std::byte* keys = pages.keys(page) + offset;
    if (offset == 0 || slot <= first) fetcher.enter(page);
    Vec sums[kCount][2] = {};
    for (int d = 0; d < dim; ++d, keys += kPageSlots * kSize) {
      fetcher.step(d);
      const Vec low = widen<format>(keys), high = widen<format>(keys + kLanes * kSize);
      FORERUN_UNROLL for (int q = 0; q < kCount; ++q) {
        const Vec query = splat(interleaved[d * kCount + q]);
        sums[q][0] = madd(low, query, sums[q][0]);
        sums[q][1] = madd(high, query, sums[q][1]);
      }
    }
    FORERUN_UNROLL for (int q = 0; q < kCount; ++q) {
      store(queries.scores + q * queries.score_stride + slot, sums[q][0]);
      store(queries.scores + q * queries.score_stride + slot + kLanes, sums[q][1]);
    }
  }
}

// Sums the weighted values of slots [oldest, shared) for all queries, a page at a time, into [dim / kPair, query, kPair].
template <Format format, int kCount> void weigh_shared(const Queries& queries, Fetcher<format> fetcher, int oldest, int shared, float* out) {
  constexpr int kSize = kBytes<format>;
  const Pages<format>& pages = fetcher.pages;
  const int step = pages.value_bytes(), dim = pages.cache.dim;
  std::memset(out, 0, sizeof(float) * blocks_of(dim, kPair) * kCount * kPair);
  for (int first = oldest, end; first < shared; first = end) {
    end = lesser(shared, (first / kPageSlots + 1) * kPageSlots);
    fetcher.enter(first / kPageSlots + fetcher.last + 1 - fetcher.first);
    for (int d = 0; d < dim; d += kPair) {
      const std::byte* value = pages.value(first) + d * kSize;
      Vec sums[kCount][2];
      FORERUN_UNROLL for (int i = 0; i < 2 * kCount; ++i) sums[i / 2][i % 2] = load(out + d * kCount + i * kLanes);
      for (int slot = first; slot < end; ++slot, value += step) {
        fetcher.step(slot);
        const Vec low = widen<format>(value), high = widen<format>(value + kLanes * kSize);
        FORERUN_UNROLL for (int q = 0; q < kCount; ++q) {
          const Vec weight = splat(queries.scores[q * queries.score_stride + slot]);
          sums[q][0] = madd(low, weight, sums[q][0]);
          sums[q][1] = madd(high, weight, sums[q][1]);
        }
      }
      FORERUN_UNROLL for (int i = 0; i < 2 * kCount; ++i) store(out + d * kCount + i * kLanes, sums[i / 2][i % 2]);
    }
  }
}

template <Format format> void attend_as(const Queries& queries) {
  const Pages<format> pages{queries.cache, queries.sights[0]->pages};
  const Focus& focus = queries.focus;
  auto first_seen = [&](const Sight& sight) { return focus.window ? greater(sight.trunk + sight.branch_length - focus.window, 0) : 0; };
  int slots = 0, shared = queries.sights[0]->trunk, oldest = first_seen(*queries.sights[0]);
  for (int q = 0; q < queries.count; ++q) {
    slots = greater(slots, queries.sights[q]->slot + 1);
    shared = lesser(shared, queries.sights[q]->trunk);
    oldest = lesser(oldest, first_seen(*queries.sights[q]));
  }
  shared = greater(shared, oldest);
  const Fetcher<format> fetcher{pages, oldest / kPageSlots, (slots - 1) / kPageSlots};
  with_count<kTileRows>(queries.count, [&](auto count) { score_keys<format, count.value>(queries, fetcher, oldest, slots); });

  float totals[kMaxQueries];
  for (int q = 0; q < queries.count; ++q) {
    const Sight& sight = *queries.sights[q];
    float* scores = queries.scores + q * queries.score_stride;
    // A node's slot is never below its position, so this can be done in place.
    const int first = first_seen(sight), length = sight.trunk + sight.branch_length - first;
    for (int i = greater(first - sight.trunk, 0); i < sight.branch_length; ++i) scores[sight.trunk + i] = scores[sight.branch[i]];
    // What only the other queries see gets no weight, and leaves this one's sums at zero.
    for (int position = oldest; position < first; ++position) scores[position] = 0;
    scores += first;
    if (focus.soft_cap > 0) soft_cap(scores, length, focus.scale, focus.soft_cap);
    totals[q] = exponentials(scores, length, peak(scores, length), focus.soft_cap > 0 ? 1 : focus.scale, scores);
  }

  float* sums = queries.scores + queries.count * queries.score_stride;
  with_count<kTileRows>(queries.count, [&](auto count) { weigh_shared<format, count.value>(queries, fetcher, oldest, shared, sums); });
  for (int d = 0; d < queries.cache.dim; d += kPair) {
    for (int q = 0; q < queries.count; ++q, sums += kPair) {
      const Sight& sight = *queries.sights[q];
      Vec low = load(sums), high = load(sums + kLanes);
      for (int position = shared; position < sight.trunk + sight.branch_length; ++position) {
        const int slot = position < sight.trunk ? position : sight.branch[position - sight.trunk];
        const std::byte* value = pages.value(slot) + d * kBytes<format>;
        const Vec weight = splat(queries.scores[q * queries.score_stride + position]);
        low = madd(widen<format>(value), weight, low);
        high = madd(widen<format>(value + kLanes * kBytes<format>), weight, high);
      }
      const int left = queries.cache.dim - d;
      store(queries.out[q] + d, low / totals[q], left);
      if (left > kLanes) store(queries.out[q] + d + kLanes, high / totals[q], left - kLanes);
    }
  }
}

inline void attend(const Queries& queries) {
  if (queries.cache.format == Format::float16) attend_as<Format::float16>(queries);
  else attend_as<Format::float32>(queries);
}

}  // namespace forerun::FORERUN_ISA
