// Tree attention over the paged cache.
//
// A score is one sequential sum over the head's dimensions, wherever its key is stored. Scores are
// then put in order of position, and the softmax and the weighted values are summed in that order.
// So a tree node gets the bits that it would get if its path were decoded one token at a time.
// A window counts positions, not slots, and evicts nothing.
#pragma once

#include "elementary.h"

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
template <Format format, int kCount> void score_keys(const Queries& queries, const Pages<format>& pages, int first, int slots) {
  constexpr int kSize = kBytes<format>;
  const int dim = pages.cache.dim, last_page = (slots - 1) / kPageSlots;
  float* interleaved = queries.scores + kCount * queries.score_stride;  // [dim, query]
  for (int q = 0; q < kCount; ++q)
    for (int d = 0; d < dim; ++d) interleaved[d * kCount + q] = queries.query[q][d];
  for (int slot = first / kPair * kPair; slot < slots; slot += kPair) {
    const int page = slot / kPageSlots, offset = slot % kPageSlots * kSize;
    const std::byte* keys = pages.keys(page) + offset;
    const std::byte* ahead = (page < last_page ? pages.keys(page + 1) : pages.values(first / kPageSlots)) + offset;
    Vec sums[kCount][2] = {};
    for (int d = 0; d < dim; ++d, keys += kPageSlots * kSize, ahead += kPageSlots * kSize) {
      prefetch(ahead);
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

// Sums the weighted values of slots [oldest, shared) for all queries, over dimensions [d, d + kPair).
template <Format format, int kCount>
FORERUN_INLINE void weigh_shared(const Queries& queries, const Pages<format>& pages, int oldest, int shared, int d, Vec (*out)[2]) {
  constexpr int kSize = kBytes<format>;
  const int step = pages.value_bytes();
  Vec sums[kCount][2] = {};
  for (int first = oldest, end; first < shared; first = end) {
    const int page = first / kPageSlots;
    end = lesser(shared, (page + 1) * kPageSlots);
    const std::byte* value = pages.value(first) + d * kSize;
    const std::byte* ahead = end < shared ? pages.values(page + 1) + d * kSize : value;
    for (int slot = first; slot < end; ++slot, value += step, ahead += step) {
      prefetch(ahead);
      const Vec low = widen<format>(value), high = widen<format>(value + kLanes * kSize);
      FORERUN_UNROLL for (int q = 0; q < kCount; ++q) {
        const Vec weight = splat(queries.scores[q * queries.score_stride + slot]);
        sums[q][0] = madd(low, weight, sums[q][0]);
        sums[q][1] = madd(high, weight, sums[q][1]);
      }
    }
  }
  FORERUN_UNROLL for (int q = 0; q < kCount; ++q) out[q][0] = sums[q][0], out[q][1] = sums[q][1];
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
  with_count<kTileRows>(queries.count, [&](auto count) { score_keys<format, count.value>(queries, pages, oldest, slots); });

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

  for (int d = 0; d < queries.cache.dim; d += kPair) {
    Vec sums[kMaxQueries][2];
    with_count<kTileRows>(queries.count, [&](auto count) { weigh_shared<format, count.value>(queries, pages, oldest, shared, d, sums); });
    for (int q = 0; q < queries.count; ++q) {
      const Sight& sight = *queries.sights[q];
      Vec low = sums[q][0], high = sums[q][1];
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
