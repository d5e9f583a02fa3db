// Norms, rotary embeddings and activations, one row at a time.
#pragma once

#include "vec_math.h"

namespace forerun::FORERUN_ISA {

inline void rms_norm(const float* x, const float* weight, float eps, int width, float* out) {
  Vec squares{};
  for_vectors(width, [&](int i, int count) {
    const Vec v = load(x + i, count);
    squares = madd(v, v, squares);
  });
  const float scale = 1 / __builtin_sqrtf(reduce_sum(squares) / float(width) + eps);
  for_vectors(width,
              [&](int i, int count) { store(out + i, load(x + i, count) * scale * load(weight + i, count), count); });
}

inline void layer_norm(const float* x, const float* weight, const float* bias, float eps, int width, float* out) {
  Vec sums{};
  for_vectors(width, [&](int i, int count) { sums += load(x + i, count); });
  const float mean = reduce_sum(sums) / float(width);
  for_vectors(width, [&](int i, int count) { store(out + i, load(x + i, count) - mean, count); });
  rms_norm(out, weight, eps, width, out);
  for_vectors(width, [&](int i, int count) { store(out + i, load(out + i, count) + load(bias + i, count), count); });
}

// NeoX style: dimension d is paired with dimension d + half, as in transformers.
inline void rope_head(float* head, const float* cosines, const float* sines, int half) {
  for_vectors(half, [&](int d, int count) {
    const Vec a = load(head + d, count), b = load(head + half + d, count);
    const Vec cosine = load(cosines + d, count), sine = load(sines + d, count);
    store(head + d, a * cosine - b * sine, count);
    store(head + half + d, b * cosine + a * sine, count);
  });
}

// Both activations are x * sigmoid(f(x)).
inline void gated_activation(Activation activation, const float* gates, const float* up, int width, float* out) {
  for_vectors(width, [&](int i, int count) {
    const Vec x = load(gates + i, count);
    const Vec f = activation == Activation::silu ? x : (x + x * x * x * 0.044715f) * 1.5957691216f;
    const Vec activated = x / (1.f + exp(-f));
    store(out + i, up ? activated * load(up + i, count) : activated, count);
  });
}

inline void add_scaled(const float* x, float scale, int width, float* out) {
  for_vectors(width, [&](int i, int count) {
    store(out + i, madd(load(x + i, count), splat(scale), load(out + i, count)), count);
  });
}

// out += x * (weights + shifts), where `group` channels share a shift.
inline void add_weighted(const float* x, const float* weights, const float* shifts, int group, int width, float* out) {
  for (int first = 0; first < width; first += group)
    for_vectors(group, [&](int i, int count) {
      const Vec weight = load(weights + first + i, count) + shifts[first / group];
      store(out + first + i, madd(load(x + first + i, count), weight, load(out + first + i, count)), count);
    });
}

}  // namespace forerun::FORERUN_ISA
