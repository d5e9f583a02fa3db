// The gated delta rule, one token and one tile of a head's state S at a time:
//
//   u = beta * (v - decay * S^T k);    S = decay * S + k u^T;    out = S^T q
//
// Prompts, plain decoding, tree nodes and the replay of an accepted path all use these two steps, so all get the same
// bits. `out` is found from the old state, which spares a tree's leaves the second step.
#pragma once

#include "vec_math.h"

namespace forerun::FORERUN_ISA {

constexpr int kStateVectors = kStateColumns / kLanes;

// In place, from the projections: beta = sigmoid(b), and decay = exp(rate * softplus(a + bias)).
inline void delta_gates(float* betas, float* decays, const float* rates, const float* biases, int heads) {
  for_vectors(heads, [&](int i, int count) {
    store(betas + i, sigmoid(load(betas + i, count)), count);
    const Vec a = load(decays + i, count) + load(biases + i, count), small = exp(-abs(a));
    const Vec log1p = small < 0.25f ? log_ratio(small / (2.f + small)) : log(1.f + small);
    store(decays + i, exp(load(rates + i, count) * (max(Vec{}, a) + log1p)), count);
  });
}

// Writes u to `update`, which has kStateColumns.
inline void delta_read(const float* state, const DeltaInput& in, float* update, float* out) {
  constexpr int kAhead = 2048;  // floats
  Vec by_key[kStateVectors] = {}, by_query[kStateVectors] = {}, overlap{};
  for (int d = 0; d < in.key_dim; ++d, state += kStateColumns) {
    const Vec key = splat(in.key[d]), query = splat(in.query[d]);
    prefetch(state + kAhead);
    prefetch(state + kAhead + kCacheLine / 4);
    FORERUN_UNROLLED_FOR (int v = 0; v < kStateVectors; ++v) {
      const Vec cells = load(state + v * kLanes);
      by_key[v] = madd(cells, key, by_key[v]);
      by_query[v] = madd(cells, query, by_query[v]);
    }
  }
  for_vectors(in.key_dim,
              [&](int d, int count) { overlap = madd(load(in.key + d, count), load(in.query + d, count), overlap); });
  overlap = splat(reduce_sum(overlap));
  FORERUN_UNROLLED_FOR (int v = 0; v < kStateVectors; ++v) {
    const int first = min(v * kLanes, in.columns), count = in.columns - first;
    const Vec u = (load(in.value + first, count) - by_key[v] * in.decay) * in.beta;
    store(update + v * kLanes, u);
    store(out + first, madd(u, overlap, by_query[v] * in.decay), count);
  }
}

// `out` may be `state`.
inline void delta_write(const float* state, const float* key, int key_dim, const float* update, float decay,
                        float* out) {
  Vec u[kStateVectors];
  FORERUN_UNROLLED_FOR (int v = 0; v < kStateVectors; ++v) u[v] = load(update + v * kLanes);
  for (int d = 0; d < key_dim; ++d, state += kStateColumns, out += kStateColumns)
    FORERUN_UNROLLED_FOR (int v = 0; v < kStateVectors; ++v)
      store(out + v * kLanes, madd(splat(key[d]), u[v], load(state + v * kLanes) * decay));
}

}  // namespace forerun::FORERUN_ISA
