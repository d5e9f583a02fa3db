// Norms, rotary embeddings and activations, one row at a time.
#pragma once

#include "vec_math.h"

namespace forerun::FORERUN_ISA {

constexpr float kSwigluLimit = 7;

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

FORERUN_INLINE Vec activated(Activation activation, Vec x) {
  if (activation == Activation::sigmoid) return sigmoid(x);
  if (activation == Activation::gelu) return x * normal_cdf(x);
  Vec f = x;  // the others are x * sigmoid(f)
  if (activation == Activation::gelu_tanh) f = (x + x * x * x * 0.044715f) * 1.5957691216f;
  if (activation == Activation::swiglu_oai) {
    x = min(splat(kSwigluLimit), x);
    f = x * 1.702f;
  }
  return x / (1.f + exp(-f));
}

inline void gated_activation(Activation activation, const float* gates, const float* up, int width, float* out) {
  for_vectors(width, [&](int i, int count) {
    const Vec gate = activated(activation, load(gates + i, count));
    if (!up) return store(out + i, gate, count);
    Vec x = load(up + i, count);
    if (activation == Activation::swiglu_oai) x = min(splat(kSwigluLimit), max(splat(-kSwigluLimit), x)) + 1.f;
    store(out + i, gate * x, count);
  });
}

inline void clamp(const float* x, float low, float high, int width, float* out) {
  for_vectors(width,
              [&](int i, int count) { store(out + i, min(splat(high), max(splat(low), load(x + i, count))), count); });
}

inline void add_scaled(const float* x, float scale, int width, float* out) {
  for_vectors(width, [&](int i, int count) {
    store(out + i, madd(load(x + i, count), splat(scale), load(out + i, count)), count);
  });
}

inline void scale(float factor, int width, float* x) {
  for_vectors(width, [&](int i, int count) { store(x + i, load(x + i, count) * factor, count); });
}

inline void multiply(const float* x, int width, float* out) {
  for_vectors(width, [&](int i, int count) { store(out + i, load(x + i, count) * load(out + i, count), count); });
}

inline void add_product(const float* x, const float* weights, int width, float* out) {
  for_vectors(width, [&](int i, int count) {
    store(out + i, madd(load(x + i, count), load(weights + i, count), load(out + i, count)), count);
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
