// The sampling filters, the noise and the argmax, over one row of logits.
#pragma once

#include "vec_math.h"

namespace forerun::FORERUN_ISA {

// Floats and the integers that sort like them. The mapping is its own inverse.
FORERUN_INLINE int32_t flip_negative(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// The highest c such that the weights (ones, if null) of all x >= c add up to `mass`.
// Bisecting on c serves top-k and top-p without a sort, and keeps or drops tied tokens together.
inline float find_threshold(const float* x, const float* weights, int n, float max_logit, float mass) {
  auto as_float = [](int64_t order) {
    const int32_t bits = flip_negative(int32_t(order));
    return read<float>(&bits);
  };
  const float lowest = -kInfinity;
  int64_t enough = flip_negative(read<int32_t>(&lowest)),
          too_high = int64_t(flip_negative(read<int32_t>(&max_logit))) + 1;
  while (too_high - enough > 1) {
    const int64_t middle = enough + (too_high - enough) / 2;
    const float threshold = as_float(middle);
    Vec sums{};
    for_vectors(n, [&](int i, int count) {
      sums += load(x + i, count, -kInfinity) >= threshold ? (weights ? load(weights + i, count) : splat(1)) : Vec{};
    });
    (reduce_sum(sums) >= mass ? enough : too_high) = middle;
  }
  return as_float(enough);
}

inline void mask_below(float* x, int n, float threshold) {
  for_vectors(n, [&](int i, int count) {
    const Vec v = load(x + i, count);
    store(x + i, v < threshold ? splat(-kInfinity) : v, count);
  });
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011): a keyed hash of the counter (a, b).
FORERUN_INLINE void threefry(uint64_t key, VecU32& a, VecU32& b) {
  constexpr int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[] = {uint32_t(key), uint32_t(key >> 32), uint32_t(key) ^ uint32_t(key >> 32) ^ 0x1bd11bdau};
  a += keys[0];
  b += keys[1];
  FORERUN_UNROLLED_FOR (uint32_t injection = 1; injection <= 5; ++injection) {
    FORERUN_UNROLLED_FOR (uint32_t round = 0; round < 4; ++round) {
      const int by = rotations[(injection - 1) % 2 * 4 + round];
      a += b;
      b = (b << by | b >> (32 - by)) ^ a;
    }
    a += keys[injection % 3];
    b += keys[(injection + 1) % 3] + injection;
  }
}

// x = x - shift + scale * Gumbel(key, index, token id). If `tokens` is null, the ids count from 0.
inline void add_gumbel_noise(float* x, const int32_t* tokens, int n, float shift, float scale, uint64_t key,
                             uint32_t index) {
  for_vectors(n, [&](int i, int count) {
    VecU32 a = VecU32(iota() + i), b = VecU32{} + index;
    if (tokens && count >= kLanes) a = read<VecU32>(tokens + i);
    else if (tokens) std::memcpy(&a, tokens + i, sizeof(int32_t) * count);
    threefry(key, a, b);
    // A rare token wins when u is tiny, so u keeps 55 bits there and -log(1 - u) is taken with care.
    const Vec u =
        min(to_floats(VecI32(a >> 1)) * 0x1p-31f + to_floats(VecI32(b >> 8 | 1u)) * 0x1p-55f, splat(1 - 0x1p-24f));
    const Vec exponential = u < 0.25f ? log_ratio(u / (2.f - u)) : -log(1.f - u);
    store(x + i, load(x + i, count) - shift - log(exponential) * scale, count);
  });
}

// The `count` largest finite values, best first; the lower id wins a tie. Returns how many it found.
inline int top_k(const float* x, int n, int count, int32_t* ids, float* values) {
  constexpr int kChunk = 8 * kLanes;
  int found = 0;
  float threshold = -kInfinity;
  for (int first = 0; first < n; first += kChunk) {
    const int length = min(kChunk, n - first);
    Vec best = splat(-kInfinity);
    for_vectors(length, [&](int i, int lanes) { best = max(load(x + first + i, lanes, -kInfinity), best); });
    if (!(reduce_max(best) > threshold)) continue;
    for (int id = first; id < first + length; ++id) {
      if (!(x[id] > threshold)) continue;
      found = min(found + 1, count);
      int rank = found - 1;
      for (; rank > 0 && values[rank - 1] < x[id]; --rank) {
        ids[rank] = ids[rank - 1];
        values[rank] = values[rank - 1];
      }
      ids[rank] = id;
      values[rank] = x[id];
      if (found == count) threshold = values[count - 1];
    }
  }
  return found;
}

}  // namespace forerun::FORERUN_ISA
