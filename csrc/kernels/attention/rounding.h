// Rounds keys, values and queries to integers, each by itself and with one scale.
#pragma once

#include "../quantise.h"
#include "../row_dot.h"

namespace forerun::FORERUN_ISA {

// In 16 bits, a key's and a query's lengths are bounded, and so their product is: (46,300 + rounding) squared < 2^31.
// A vector with an outlier thus gets all 16 bits, and an even one of 128 dimensions about 14.
constexpr float kLongestVector = 46300;
// Likewise a chunk's weights are bounded by their sum: 8,191 * (262,000 + rounding) < 2^31.
constexpr float kLargestValue = 8191, kLargestSumOfWeights = 262000;
// Where bytes are summed in halves, such bounds also hold for the 16 numbers that share one. Rounding adds at most 2 to
// their length, and 202 * 162 < 2^15. It adds less than 16 to a sum of weights, and 127 * 258 < 2^15.
constexpr float kLongestKeyHalf = 199.9f, kLongestQueryHalf = 159.9f, kLargestHalfOfWeights = 242;

// The sum of those among 32 numbers that share the low halves, in lane 0, and likewise the high halves, in lane 2.
// get(offset) gives a vector of them.
template <class Get> FORERUN_INLINE Vec4 sums_by_half(Get get) {
  Vec sums = get(0);
  FORERUN_UNROLLED_FOR (int offset = kLanes; offset < 32; offset += kLanes) sums += get(offset);
  const Vec4 four = reduce_to_four(sums, kAdd);
  return four + Vec4{four[1], four[0], four[3], four[2]};
}

struct HadamardRows {
  float of[kLanes][kLanes];
};
constexpr HadamardRows kHadamard = [] {
  HadamardRows rows{};
  for (int row = 0; row < kLanes; ++row)
    for (int lane = 0; lane < kLanes; ++lane) rows.of[row][lane] = __builtin_parity(row & lane) ? -1 : 1;
  return rows;
}();

// A head's dimensions, padded with zeros.
struct HeadVector {
  int dim;
  alignas(Vec) float x[kMostHeadDim];

  template <class Get> FORERUN_INLINE HeadVector(int unpadded, Get get) : dim(padded_dim(unpadded)) {
    for (int d = unpadded / kLanes * kLanes; d < dim; d += kLanes) store(x + d, Vec{});
    for_vectors(unpadded, [&](int d, int count) { store(x + d, get(d, count)); });
  }

  // Spreads an outlier over all dimensions, and keeps every dot product.
  void rotate() {
    flip_signs();
    hadamard();
  }
  void rotate_back() {
    hadamard();
    flip_signs();
  }

  // NaN unless all are finite: rounding must not hide a fault.
  float largest() const {
    Vec result{}, nan_if_not_finite{};
    for (int d = 0; d < dim; d += kLanes) {
      result = max(result, abs(load(x + d)));
      nan_if_not_finite += load(x + d) * 0.f;
    }
    return reduce_max(result) + reduce_sum(nan_if_not_finite);
  }

  // Of the sums of two neighbours' sizes, within a word.
  float largest_pair() const {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
    Vec result{};
    for (int d = 0; d < dim; d += kLanes) {
      const Pairs sizes = Pairs(abs(load(x + d)));
      result = max(result, Vec(sizes) + Vec(sizes >> 32));
    }
    return reduce_max(result);
  }

  // Of the lengths of the halves, in units of `top`.
  float longest_half(float top) const {
    Vec4 result{};
    for (int d = 0; d < dim; d += kDimBlock)
      result = max(result, sums_by_half([&](int offset) {
                     const Vec relative = load(x + d + offset) * inverse(top);
                     return relative * relative;
                   }));
    return __builtin_sqrtf(max(result[0], result[2]));
  }

  template <KVFormat format, bool kIsKey> float scale_for_scores() const {
    const float top = largest();
    if constexpr (kSumsHalves<format>) {
      // A query's neighbours also meet biased keys in one instruction, which saturates.
      const float least = kIsKey ? top / 127 : largest_pair() / 127;
      return max(least, top * longest_half(top) / (kIsKey ? kLongestKeyHalf : kLongestQueryHalf));
    }
    if constexpr (format == KVFormat::int8) return top / 127;
    Vec squares{};
    for (int d = 0; d < dim; d += kLanes) {
      const Vec relative = load(x + d) * inverse(top);
      squares = madd(relative, relative, squares);
    }
    return top * max(1.f / 32767, __builtin_sqrtf(reduce_sum(squares)) / kLongestVector);
  }

  // The nearest multiples of `scale`. They are 0 if that is 0 or NaN.
  FORERUN_INLINE VecI32 integers(int d, float inverse_scale) const {
    if (!(inverse_scale > 0)) return VecI32{};
    return VecI32(madd(load(x + d), splat(inverse_scale), splat(kRoundingMagic))) - VecI32(splat(kRoundingMagic));
  }

 private:
  // A fixed, irregular pattern. Without it, a constant vector would become one outlier.
  void flip_signs() {
    for (int d = 0; d < dim; d += kLanes) {
      const VecU32 mixed = VecU32(iota() + d + 1) * 0x9e3779b1u;
      store(x + d, Vec(VecU32(load(x + d)) ^ ((mixed ^ mixed >> 15) * 0x85ebca6bu & 0x80000000u)));
    }
  }

  // Within blocks of the largest power of two that divides the dimensions.
  void hadamard() {
    const int block = dim & -dim;
    const float unit = 1 / __builtin_sqrtf(float(block));
    for (int d = 0; d < dim; d += kLanes) {
      Vec sums[2] = {};
      FORERUN_UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane)
        sums[lane % 2] = madd(splat(x[d + lane]), load(kHadamard.of[lane]), sums[lane % 2]);
      store(x + d, (sums[0] + sums[1]) * unit);
    }
    for (int half = kLanes; half < block; half *= 2)
      for (int d = 0; d < dim; d += kLanes) {
        if (d & half) continue;
        const Vec low = load(x + d), high = load(x + d + half);
        store(x + d, low + high);
        store(x + d + half, low - high);
      }
  }
};

// Writes the low bits of each lane, side by side.
template <KVFormat format> FORERUN_INLINE void write_narrow(void* to, VecI32 x) {
  if constexpr (format == KVFormat::int8) {
    write(to, low_bytes(x));
  } else {
#if defined(FORERUN_AVX512)
    write(to, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x)));
#elif defined(FORERUN_AVX2)
    const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi64x(0x0d0c090805040100));
    write(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 8)));
#else
    write(to, __builtin_convertvector(x, VecU16));
#endif
  }
}

template <KVFormat format>
void store_integers(const KVHead& cache, int page, int offset, const float* key, const float* value) {
  constexpr int kSize = 4 / kPerWord<format>;
  const HeadLayout layout(format, cache.dim);
  const int dim = padded_dim(cache.dim);
  HeadVector k(cache.dim, [&](int d, int count) { return load(key + d, count) / load(cache.channel_scales + d); });
  HeadVector v(cache.dim,
               [&](int d, int count) { return load(value + d, count) / load(cache.channel_scales + dim + d); });
  if constexpr (format == KVFormat::int8) {
    k.rotate();
    v.rotate();
  }
  const float key_scale = k.scale_for_scores<format, true>();
  const float value_scale = v.largest() / (format == KVFormat::int8 ? 127 : kLargestValue);

  std::byte* keys = cache.data + page * cache.page_bytes;
  std::byte* values = keys + layout.key_bytes;
  std::byte* scales = values + layout.value_bytes;
  const int shift = offset % kPerWord<format> * 8 * kSize;
  const uint32_t own_bits = ((1u << 8 * kSize) - 1) << shift;
  for (int d = 0; d < dim; d += kLanes) {
    std::byte narrow[kLanes * kSize];
    write_narrow<format>(narrow, k.integers(d, inverse(key_scale)) + (format == KVFormat::int8 ? kKeyBias : 0));
    FORERUN_UNROLLED_FOR (int word = 0; word < kLanes / kPerWord<format>; ++word)
      write(keys + (d / kPerWord<format> + word) * kRowBytes + offset * 4, read<uint32_t>(narrow + 4 * word));
    std::byte* words = values + (d / kDimBlock * kSteps<format> + offset / kPerWord<format>)*kRowBytes;
    words += d % kDimBlock * 4;
    write(words, (read<VecU32>(words) & ~own_bits) | (VecU32(v.integers(d, inverse(value_scale))) << shift & own_bits));
  }
  // A value's fault goes to its key, whose score a mask can hide. So a value's scale is always finite.
  write(scales + 4 * offset, key_scale + value_scale * 0);
  write(scales + 4 * (kPageSlots + offset), value_scale == value_scale ? value_scale : 0.f);
}

}  // namespace forerun::FORERUN_ISA
