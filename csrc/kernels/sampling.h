// The sampling filters, the noise and the argmax, over one row of logits.
#pragma once

#include "vec_math.h"

namespace forerun::FORERUN_ISA {

// Floats and the integers that sort like them. The mapping is its own inverse.
FORERUN_INLINE int32_t flip_negative(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// The highest c such that the weights (ones, if null) of all x >= c add up to `needed`.
// Bisecting on c serves top-k and top-p without a sort, and keeps or drops tied tokens together.
inline float cutoff(const float* x, const float* weights, int n, float peak, float needed) {
  auto as_float = [](int64_t order) {
    const int32_t bits = flip_negative(int32_t(order));
    return read<float>(&bits);
  };
  const float lowest = -kInfinity;
  int64_t enough = flip_negative(read<int32_t>(&lowest)), too_high = int64_t(flip_negative(read<int32_t>(&peak))) + 1;
  while (too_high - enough > 1) {
    const int64_t middle = enough + (too_high - enough) / 2;
    const float bar = as_float(middle);
    Vec sums{};
    for_vectors(n, [&](int i, int count) {
      sums += load(x + i, count, -kInfinity) >= bar ? (weights ? load(weights + i, count) : splat(1)) : Vec{};
    });
    (lane_sum(sums) >= needed ? enough : too_high) = middle;
  }
  return as_float(enough);
}

inline void drop_below(float* x, int n, float bar) {
  for_vectors(n, [&](int i, int count) {
    const Vec v = load(x + i, count);
    store(x + i, v < bar ? splat(-kInfinity) : v, count);
  });
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011): a keyed hash of the counter (a, b).
FORERUN_INLINE void threefry(uint64_t key, Bits& a, Bits& b) {
  constexpr int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[] = {uint32_t(key), uint32_t(key >> 32), uint32_t(key) ^ uint32_t(key >> 32) ^ 0x1bd11bdau};
  a += keys[0], b += keys[1];
  FORERUN_UNROLL for (uint32_t injection = 1; injection <= 5; ++injection) {
    FORERUN_UNROLL for (uint32_t round = 0; round < 4; ++round) {
      const int by = rotations[(injection - 1) % 2 * 4 + round];
      a += b;
      b = (b << by | b >> (32 - by)) ^ a;
    }
    a += keys[injection % 3], b += keys[(injection + 1) % 3] + injection;
  }
}

// x = x - shift + scale * Gumbel(key, index, token id).
inline void add_noise(float* x, uint32_t first_token, int n, float shift, float scale, uint64_t key, uint32_t index) {
  for_vectors(n, [&](int i, int count) {
    Bits a = Bits(lane_numbers() + i) + first_token, b = Bits{} + index;
    threefry(key, a, b);
    // A rare token wins when u is tiny, so u keeps 55 bits there and -log(1 - u) is taken with care.
    const Vec u = lesser(to_floats(Ints(a >> 1)) * 0x1p-31f + to_floats(Ints(b >> 8 | 1u)) * 0x1p-55f, splat(1 - 0x1p-24f));
    const Vec exponential = u < 0.25f ? log_ratio(u / (2.f - u)) : -log(1.f - u);
    store(x + i, load(x + i, count) - shift - log(exponential) * scale, count);
  });
}

// The `count` largest finite values, best first; the lower id wins a tie. Returns how many it found.
inline int top(const float* x, int n, int count, int32_t* ids, float* values) {
  constexpr int kStretch = 8 * kLanes;
  int found = 0;
  float bar = -kInfinity;
  for (int first = 0; first < n; first += kStretch) {
    const int length = lesser(kStretch, n - first);
    Vec best = splat(-kInfinity);
    for_vectors(length, [&](int i, int lanes) { best = greater(load(x + first + i, lanes, -kInfinity), best); });
    if (!(lane_max(best) > bar)) continue;
    for (int id = first; id < first + length; ++id) {
      if (!(x[id] > bar)) continue;
      found = lesser(found + 1, count);
      int place = found - 1;
      for (; place > 0 && values[place - 1] < x[id]; --place) ids[place] = ids[place - 1], values[place] = values[place - 1];
      ids[place] = id, values[place] = x[id];
      if (found == count) bar = values[count - 1];
    }
  }
  return found;
}

}  // namespace forerun::FORERUN_ISA
