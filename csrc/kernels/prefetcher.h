// Prefetches weights at an even pace, a short way ahead of their first reader, so that reading and multiplying overlap.
//
// Intel's cores read fastest from several pages at once, so there each four pages are fetched side by side. A Zen 5
// reads fastest in plain order.
#pragma once

#include "simd.h"
#include "tuning.h"
#include "vendor.h"

namespace forerun::FORERUN_ISA {

// Fetches four cache lines at a time.
struct FourLines {
  static constexpr int kBytes = 4 * kCacheLine;

  const std::byte* at;
  size_t stride, step;

  FORERUN_INLINE void advance() {
    FORERUN_UNROLLED_FOR (int line = 0; line < 4; ++line) prefetch(at + line * stride);
    at += step;
  }
};

class Prefetcher {
 public:
  // Each `chunk` of bytes has several readers in turn, so the first needs it early. After `bytes` comes `next`.
  Prefetcher(const void* weights, size_t bytes, const void* next, int chunk, int readers)
      : shift_(vendor() == Vendor::intel ? 2 : 0),
        mask_(shift_ ? kPage - 1 : 0),
        stride_(shift_ ? kPage : kCacheLine),
        at_(uintptr_t(weights) + (shift_ ? 4 * kPage : kTuning.prefetch_bytes) + chunk - chunk / readers),
        end_(uintptr_t(weights) + bytes),
        next_(uintptr_t(next)) {}

  // Moves on by `bytes`, which the caller then fetches in steps of `step`.
  FORERUN_INLINE FourLines take(size_t bytes, size_t step = FourLines::kBytes) {
    const uintptr_t line = at_ - 3 * (at_ / 4 & mask_);
    at_ += bytes;
    return {reinterpret_cast<const std::byte*>(line), stride_, step >> shift_};
  }

  // The same, all at once.
  template <int kMostBytes> FORERUN_INLINE void fetch(int bytes) {
    FourLines lines = take(bytes);
    FORERUN_UNROLLED_FOR (int done = 0; done < kMostBytes; done += FourLines::kBytes) {
      if (done > 0 && done >= bytes) break;
      lines.advance();
    }
  }

  FORERUN_INLINE void skip_to_next() {
    if (at_ < end_) return;
    at_ += next_ - end_;
    end_ = UINTPTR_MAX;
  }

 private:
  static constexpr size_t kPage = 4096;

  size_t shift_, mask_, stride_;
  uintptr_t at_, end_, next_;  // as if in plain order
};

}  // namespace forerun::FORERUN_ISA
