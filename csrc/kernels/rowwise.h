// Norms, rotary embeddings and activations, one row at a time.
#pragma once

#include "elementary.h"

namespace forerun::FORERUN_ISA {

inline void rms_norm(const float* x, const float* weight, float eps, int width, float* out) {
  Vec squares{};
  for_vectors(width, [&](int i, int count) {
    const Vec v = load(x + i, count);
    squares = madd(v, v, squares);
  });
  const float scale = 1 / __builtin_sqrtf(lane_sum(squares) / float(width) + eps);
  for_vectors(width, [&](int i, int count) { store(out + i, load(x + i, count) * scale * load(weight + i, count), count); });
}

// Dimension d turns with dimension d + half, as in transformers.
inline void rotate_head(float* head, const float* cosines, const float* sines, int half) {
  for_vectors(half, [&](int d, int count) {
    const Vec a = load(head + d, count), b = load(head + half + d, count);
    const Vec cosine = load(cosines + d, count), sine = load(sines + d, count);
    store(head + d, a * cosine - b * sine, count);
    store(head + half + d, b * cosine + a * sine, count);
  });
}

// Both activations are x * sigmoid(f(x)).
inline void gate(Activation activation, const float* gates, const float* up, int width, float* out) {
  for_vectors(width, [&](int i, int count) {
    const Vec x = load(gates + i, count);
    const Vec f = activation == Activation::silu ? x : (x + x * x * x * 0.044715f) * 1.5957691216f;
    store(out + i, x / (1.f + exp(-f)) * load(up + i, count), count);
  });
}

}  // namespace forerun::FORERUN_ISA
