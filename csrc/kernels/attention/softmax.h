// The softmax of integer attention, one chunk at a time. Scores are in powers of two.
#pragma once

#include "rounding.h"

namespace forerun::FORERUN_ISA {

constexpr float kLog2E = 1.44269504f;
constexpr float kLowestScore = -1e30f;  // stands for the largest of no scores

// 2^x for x <= 0, exact at integers and zero below -60. The error is 3e-6 with degree 4, and 9e-5 with degree 3.
template <int kDegree> FORERUN_INLINE Vec exp2(Vec x) {
  constexpr float kCubic[] = {0.0770670464f, 0.227644985f, 0.695116788f, 1};
  constexpr float kQuartic[] = {0.0134266828f, 0.052242477f, 0.241280203f, 0.693044845f, 1};
  const auto polynomial = [&](Vec fraction) {
    Vec series = splat(kDegree == 3 ? kCubic[0] : kQuartic[0]);
    FORERUN_UNROLLED_FOR (int i = 1; i <= kDegree; ++i)
      series = madd(series, fraction, splat(kDegree == 3 ? kCubic[i] : kQuartic[i]));
    return series;
  };
#if defined(FORERUN_AVX512)
  const Vec fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-60), _CMP_NLT_UQ), polynomial(fraction), x);
#else
#if defined(FORERUN_AVX2)
  const Vec whole = _mm256_floor_ps(x);
#elif defined(FORERUN_NEON)
  const Vec whole = Vec(vrndmq_f32(float32x4_t(x)));
#else
  const Vec nearest = round_nearest(x), whole = nearest > x ? nearest - 1 : nearest;
#endif
  const Vec power = Vec(VecU32(whole + (kRoundingMagic + 127)) << 23);
  return Vec(VecI32(polynomial(x - whole) * power) & ~(x < -60.f));  // NaN passes through
#endif
}

FORERUN_INLINE float exp2(float x) { return exp2<4>(splat(x))[0]; }

// What one chunk adds for one query. Its weights are 2^(score - shift), and the shift is whole, so rescaling is exact.
struct ChunkWeights {
  float shift;
  float sum;
  float unit;  // of the rounded weights, which have the values' scales folded in
};

// One query's softmax over the chunks so far.
struct RunningSoftmax {
  float shift, sum;

  void start(const float* sink) {
    shift = sink ? __builtin_ceilf(max(kLowestScore, *sink * kLog2E)) : kLowestScore;
    sum = sink ? exp2(*sink * kLog2E - shift) : 0;
  }

  // Returns the factor with which the chunk's integer sums are then added to `totals`.
  FORERUN_INLINE float add(const ChunkWeights& chunk, float* totals, int dim) {
    if (chunk.shift > shift) {
      const float shrink = exp2(shift - chunk.shift);
      for (int d = 0; d < dim; d += kLanes) store(totals + d, load(totals + d) * shrink);
      sum *= shrink;
      shift = chunk.shift;
    }
    const float share = exp2(chunk.shift - shift);
    sum += chunk.sum * share;
    return chunk.unit * share;
  }
};

// A tile's scores or weights: [page, query, slot], so that the inner loops have constant strides.
template <class T> struct ByPage {
  static constexpr int kPageStride = kTileRows * kPageSlots;
  T* data;

  FORERUN_INLINE T* at(int q, int slot) const {
    return data + slot / kPageSlots * kPageStride + q * kPageSlots + slot % kPageSlots;
  }
};

// Calls body(offset, position) for each vector of the first pages of one query, in order.
template <class Body> FORERUN_INLINE void for_positions(int pages, Body body) {
  for (int page = 0; page < pages; ++page)
    FORERUN_UNROLLED_FOR (int lane = 0; lane < kPageSlots; lane += kLanes)
      body(page * ByPage<float>::kPageStride + lane, page * kPageSlots + lane);
}

// `scores` are in order of position, and `scale` makes them powers of two.
FORERUN_INLINE float shift_of(const float* scores, int pages, float scale) {
  Vec best[2] = {splat(-kInfinity), splat(-kInfinity)};
  for_positions(pages, [&](int at, int position) FORERUN_INLINE_LAMBDA {
    Vec& half = best[position / kLanes % 2];
    half = max(load(scores + at), half);
  });
  return __builtin_ceilf(max(kLowestScore, reduce_max(max(best[0], best[1])) * scale));
}

// Turns the scores into weights times their values' scales. A sum's order depends only on each term's position.
template <KVFormat format>
FORERUN_INLINE ChunkWeights weigh(float* scores, int pages, float scale, float shift, const float* value_scales) {
  Vec sums{}, scaled_sums{}, largest{};
  for_positions(pages, [&](int at, int position) FORERUN_INLINE_LAMBDA {
    const Vec weight = exp2<format == KVFormat::int8 ? 3 : 4>(load(scores + at) * scale - shift);
    const Vec scaled = weight * load(value_scales + position);
    store(scores + at, scaled);
    sums += weight;
    largest = max(scaled, largest);
    if constexpr (format == KVFormat::int16) scaled_sums += scaled;
  });
  float unit = reduce_max(largest) * (1.f / (format == KVFormat::int8 ? kLargestByteWeight : 32767));
  if constexpr (format == KVFormat::int16) unit = max(unit, reduce_sum(scaled_sums) * (1 / kLargestSumOfWeights));
  if constexpr (kSumsHalves<format>) {
    Vec4 halves{};
    for (const float* page = scores; pages--; page += ByPage<float>::kPageStride)
      halves = max(halves, sums_by_half([&](int offset) { return load(page + offset); }));
    unit = max(unit, max(halves[0], halves[2]) * (1 / kLargestHalfOfWeights));
  }
  return {shift, reduce_sum(sums), unit};
}

// Evenly spread over (-0.5, 0.5), by a position's place in its page.
struct Dither {
  float of[kPageSlots];
};
constexpr Dither kDither = [] {
  Dither dither{};
  for (int i = 0; i < kPageSlots; ++i) dither.of[i] = (i * 13 % kPageSlots + 0.5f) / kPageSlots - 0.5f;
  return dither;
}();

// In 8 bits most weights are below half a unit, and plain rounding would lose them all.
template <KVFormat format, class Weight>
FORERUN_INLINE void round_weights(const float* scaled, int pages, const ChunkWeights& chunk, Weight* out) {
  if (chunk.sum != chunk.sum) {  // the result is NaN already, and the integers must not overflow
    for (int page = 0; page < pages; ++page)
      std::memset(out + page * ByPage<Weight>::kPageStride, 0, sizeof(Weight) * kPageSlots);
    return;
  }
  const Vec inverse_unit = splat(inverse(chunk.unit));
  for_positions(pages, [&](int at, int position) FORERUN_INLINE_LAMBDA {
    const Vec rounded =
        format == KVFormat::int8
            ? madd(load(scaled + at), inverse_unit, load(kDither.of + unsigned(position) % kPageSlots)) + kRoundingMagic
            : madd(load(scaled + at), inverse_unit, splat(kRoundingMagic));
    write_narrow<format>(out + at, VecI32(rounded));
  });
}

}  // namespace forerun::FORERUN_ISA
