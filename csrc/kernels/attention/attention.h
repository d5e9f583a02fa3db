// The kernels that write and read the KV cache, and the plain structs they work on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

enum class KVFormat { float32, int16, int8 };

constexpr int kPageSlots = 32;  // tokens in a page of the KV cache
constexpr int kDimBlock = 32;   // a cached head is padded to a multiple of this many dimensions
constexpr int kMostHeadDim = 4096;
constexpr int kMaxQueries = 14;  // no instruction set has a taller tile of queries
constexpr int kChunkPages = 8;   // integers are summed over this many pages' positions, and the chunks as floats
constexpr int kChunkPositions = kChunkPages * kPageSlots;
constexpr int kMostBlockTiles = 16;  // of queries, which share a chunk while it is in the second cache

constexpr int padded_dim(int dim) { return (dim + kDimBlock - 1) / kDimBlock * kDimBlock; }

// One head's part of a page. A word of 32 bits holds the one, two or four numbers that a lane multiplies at once.
//
//   keys     [word of dimensions, slot], so that a vector scores many keys
//   values   float32: [slot, padded dim]. Integers: [block of dimensions, word of slots, dimension in the block]
//   scales   only for integers: a float for each key, and then one for each value
struct HeadLayout {
  int element_bytes, key_bytes, value_bytes, scale_bytes;

  constexpr HeadLayout(KVFormat format, int dim)
      : element_bytes(format == KVFormat::float32 ? 4
                      : format == KVFormat::int16 ? 2
                                                  : 1),
        key_bytes((format == KVFormat::float32 ? dim : padded_dim(dim)) * kPageSlots * element_bytes),
        value_bytes(padded_dim(dim) * kPageSlots * element_bytes),
        scale_bytes(format == KVFormat::float32 ? 0 : 2 * kPageSlots * 4) {}

  constexpr int bytes() const { return key_bytes + value_bytes + scale_bytes; }
};

// One head of one layer in the paged cache.
struct KVHead {
  std::byte* data;  // this head's part of page 0
  size_t page_bytes;
  KVFormat format;
  int dim;
  // [2, padded dim]. Before they become integers, keys and then values are divided by these powers of two.
  // Queries and results are multiplied by them, so only the rounding changes.
  const float* channel_scales;
};

// One row of the attention mask: the cache slots that a token attends to, in order of position.
// Slots count from the start of its sequence, and `page_table` maps them to the pool.
struct MaskRow {
  const int32_t* page_table;
  const int32_t* path;  // after the prefix: the row's ancestors in the tree, then the row itself
  int prefix_length;    // the row sees slots [0, prefix_length)
  int path_length;
  int slot;            // the last that it sees, which is its own unless it sees later rows
  int later_rows = 0;  // the end of the prefix, where attention is not causal; a window counts back from before them
};

struct AttentionParams {
  float scale;
  int window;      // sliding window: a row sees this many positions, its own included; 0 is all
  float soft_cap;  // bounds the scaled scores; 0 is none
};

struct Query {
  const MaskRow* mask;
  const float* x;
  float* out;
  const float* sink;  // null, or one more scaled score in the softmax, which has no value
};

// Queries of one sequence that share a KV head: one tile for float32, and up to kMostBlockTiles for integers.
struct QueryBlock {
  KVHead cache;
  AttentionParams params;
  const Query* queries;
  int count;
};

struct FloatAttention {
  // The phases. Each can be cut into slices without cutting a sum: the scores by pages of keys, the softmax by queries,
  // and the values by tiles of dimensions. `scores` is [count, stride], and the last of each row is the softmax's
  // denominator. `scratch` has room for [padded dim, count].
  void (*phases[3])(const QueryBlock&, float* scores, size_t stride, int slice, int slices, float* scratch);
};

struct IntegerAttention {
  // For a block whose trees have up to this many nodes.
  size_t (*scratch_bytes)(int dim, int count, int nodes);
  void (*attend)(const QueryBlock&, int nodes, std::byte* scratch);

  // The same bits in two steps, so that threads can share a context. `partials` has room for
  // [chunk, query, padded dim + kPartialHeader], from the chunk of the oldest position that the block sees.
  static constexpr int kPartialHeader = 16;
  void (*attend_slice)(const QueryBlock&, int nodes, int slice, int slices, float* partials, std::byte* scratch);
  void (*merge_slices)(const QueryBlock&, const float* partials, std::byte* scratch);
};

struct AttentionKernels {
  int tile_queries;  // that fit in registers
  int tile_width;    // its keys, or dimensions of values

  void (*store_kv)(const KVHead&, int page, int offset, const float* key, const float* value);
  FloatAttention float32;
  IntegerAttention int16, int8;
};

}  // namespace forerun
