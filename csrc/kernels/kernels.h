// The table of kernels that each instruction set provides, and the plain records they work on.
//
// Every kernel is row-invariant: what it writes for one row depends on that row alone, never on the
// rows beside it or on which thread runs it. Kernels check nothing; runtime/ does that.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

enum class Format { bfloat16, float16, float32, int8, int4 };
enum class Activation { silu, gelu_tanh };

constexpr int kPageSlots = 32;    // tokens in a page of the KV cache
constexpr int kValueAlign = 32;   // a cached value is padded to a multiple of this many numbers
constexpr int kQuantGroup = 32;   // quantised weights and activations share a scale within a group
constexpr int kMaxQueries = 14;   // no instruction set attends for more queries at once

constexpr bool is_quantised(Format format) { return format == Format::int8 || format == Format::int4; }

// One output's quantised weights, before they are packed: a byte for each, and a scale and a zero for each group.
struct Codes {
  uint8_t* codes;  // padded to whole groups
  float* scales;
  uint8_t* zeros;
};

// A weight matrix [outputs, inputs], packed into panels of a few outputs laid out along the inputs.
struct Packed {
  std::byte* data;
  Format format;
  int outputs;
  int inputs;
};

// out = x W^T + bias, added to what `out` holds if `accumulate`.
struct Product {
  Packed weights;
  const float* x;     // [rows, inputs]
  std::byte* staged;  // x as the tiles read it
  const float* bias;  // [outputs] or null
  float* out;         // [rows, outputs]
  int rows;
  bool accumulate;
};

// One head of one layer in the paged cache. Within a page, keys are [dim, slot] so that a vector
// scores many keys at once, and values follow as [slot, padded dim].
struct HeadCache {
  std::byte* data;  // this head's part of page 0
  size_t page_bytes;
  Format format;    // float16 or float32
  int dim;
};

// The cache slots that a row attends to, in order of position. Slots count from the start of the
// row's sequence, and `pages` maps them to the pool.
struct Sight {
  const int32_t* pages;
  const int32_t* branch;  // after the trunk: the row's ancestors in the tree, then the row itself
  int trunk;              // the row sees slots [0, trunk)
  int branch_length;
  int slot;               // the row's own, and the last that it sees
};

// How a layer turns the products of queries and keys into weights.
struct Focus {
  float scale;
  int window;      // a row sees this many positions, its own included; 0 is all
  float soft_cap;  // bounds the scaled scores; 0 is none
};

// Queries of one sequence that share a key head.
struct Queries {
  HeadCache cache;
  int count;
  Focus focus;
  const Sight* sights[kMaxQueries];
  const float* query[kMaxQueries];
  float* out[kMaxQueries];
  float* scores;  // scratch: [count, score_stride], then room for [padded dim, count]
  size_t score_stride;
};

struct Kernels {
  const char* name;
  int tile_rows;  // rows of a product, or queries, that fit in registers

  // A strip is the outputs that one task of a product computes.
  int (*strip_outputs)(Format);
  size_t (*strip_bytes)(Format, int inputs);
  size_t (*staged_row_bytes)(Format, int inputs);
  void (*quantise_output)(Format, const void* source, Format source_format, int inputs, const Codes& out);
  void (*pack_output)(const Packed&, int output, const void* source);
  void (*pack_codes)(const Packed&, int output, const Codes&);
  void (*unpack_output)(const Packed&, int output, float* out);
  void (*stage_row)(const Product&, int row);
  void (*multiply_strip)(const Product&, int strip);

  void (*store_slot)(const HeadCache&, int page, int offset, const float* key, const float* value);
  void (*attend)(const Queries&);

  void (*rms_norm)(const float* x, const float* weight, float eps, int width, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int width, float* out);
  void (*rotate_head)(float* head, const float* cosines, const float* sines, int half);
  void (*gate)(Activation, const float* gate, const float* up, int width, float* out);  // `up` may be null
  void (*add_scaled)(const float* x, float scale, int width, float* out);
  void (*soft_cap)(float* x, int n, float scale, float cap);

  float (*peak)(const float* x, int n);  // the maximum, or NaN if there is one
  float (*exponentials)(const float* x, int n, float shift, float scale, float* out);  // their sum
  float (*cutoff)(const float* x, const float* weights, int n, float peak, float needed);
  void (*drop_below)(float* x, int n, float cutoff);
  void (*add_noise)(float* x, uint32_t first_token, int n, float shift, float scale, uint64_t key, uint32_t index);
  int (*top)(const float* x, int n, int count, int32_t* ids, float* values);
};

}  // namespace forerun
