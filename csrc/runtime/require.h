#pragma once

#include <stdexcept>

namespace forerun {

// Everything that Python passes in goes through this before a kernel sees it. It raises ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Bounds each dimension, so that the kernels' products of sizes cannot overflow.
constexpr int kMaxDimension = 1 << 24;
inline bool is_dimension(long long size) { return size > 0 && size <= kMaxDimension; }

}  // namespace forerun
