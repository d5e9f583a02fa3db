#pragma once

#include "../simd.h"

namespace forerun::FORERUN_ISA {

// A query sees positions [first_position, end_position).
FORERUN_INLINE int end_position(const MaskRow& mask) { return mask.prefix_length + mask.path_length; }
FORERUN_INLINE int first_position(const MaskRow& mask, const AttentionParams& params) {
  return params.window ? max(end_position(mask) - mask.later_rows - params.window, 0) : 0;
}

// What some queries of one sequence see.
struct Extent {
  int oldest = INT32_MAX, newest_start = 0;  // the least and the greatest of their first positions
  int shared = INT32_MAX;                    // before this, slots are positions, and only a window hides any
  int end_of_positions = 0, end_of_slots = 0;
  bool has_tree = false;

  Extent() = default;
  Extent(const Query* queries, int count, const AttentionParams& params) {
    for (int q = 0; q < count; ++q) {
      const MaskRow& mask = *queries[q].mask;
      oldest = min(oldest, first_position(mask, params));
      newest_start = max(newest_start, first_position(mask, params));
      shared = min(shared, mask.prefix_length);
      end_of_positions = max(end_of_positions, end_position(mask));
      end_of_slots = max(end_of_slots, mask.slot + 1);
      has_tree |= mask.path_length > 0;
    }
    shared = max(shared, oldest);
  }
};

}  // namespace forerun::FORERUN_ISA
