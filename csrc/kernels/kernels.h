// The table of kernels that each instruction set provides, and the plain structs they work on.
//
// Every kernel is row-invariant: what it writes for one row depends on that row alone, never on the
// rows beside it or on which thread runs it. Kernels check nothing; runtime/ does that.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/attention.h"
#include "formats.h"

namespace forerun {

enum class Activation { silu, gelu_tanh, sigmoid, swiglu_oai, gelu };

constexpr int kQuantGroup = 32;    // quantised weights and activations share a scale within a group
constexpr int kStateColumns = 32;  // a head's recurrent state is kept as tiles [key dim, kStateColumns]

// One row of quantised weights, before packing: a byte for each, and a scale and a zero point for each group.
struct QuantisedRow {
  uint8_t* quants;  // padded to whole groups
  float* scales;
  uint8_t* zero_points;
};

// A weight matrix [outputs, inputs], packed into panels of a few outputs laid out along the inputs.
struct PackedMatrix {
  std::byte* data;
  Format format;
  int outputs;
  int inputs;
};

// out = x W^T + bias, added to what `out` holds if `accumulate`.
struct MatmulArgs {
  PackedMatrix weights;
  std::byte* packed_x;  // x [rows, inputs], packed for the tiles, and quantised if the weights are
  const float* bias;    // [outputs] or null
  float* out;           // [rows, out_stride], of which the first outputs are written
  int out_stride;
  int rows;
  bool accumulate;
};

// Some inputs of a product. They start at a multiple of kStep, and end at one or with the row.
struct Columns {
  static constexpr int kStep = 256;
  int first, end;
};

// One task of a product. Where threads outnumber strips, each strip is cut into slices by panels and tiles of rows.
struct StripTask {
  int strip, slice, slices;
  const std::byte* next;  // the weights that this thread will probably take next, to prefetch
};

// One token's inputs to a tile of the gated delta rule.
struct DeltaInput {
  const float *query, *key;  // [key_dim]
  const float* value;        // [columns]
  int key_dim, columns;
  float beta, decay;
};

// The kernels for one format of weights. A row of weights belongs to one output.
struct MatmulKernels {
  int strip_outputs;  // a strip is the outputs that one task computes, unless it is cut into slices
  size_t (*strip_bytes)(int inputs);
  size_t (*activation_row_bytes)(int inputs);
  void (*pack_activations)(const MatmulArgs&, int row, const float* x, Columns);  // x is the whole row
  int (*most_slices)(int rows);  // that a strip has work for: one for each panel and tile of rows
  void (*matmul_strip)(const MatmulArgs&, const StripTask&);
  void (*unpack_row)(const PackedMatrix&, int output, float* out);

  // Floats and int16 have only the first of these, one of GGUF's the second, and int8 and int4 the others.
  void (*pack_float_row)(const PackedMatrix&, int output, const void* source, Format source_format);
  void (*pack_block)(const PackedMatrix&, int output, int index, const QuantBlock&);
  void (*pack_quantised_row)(const PackedMatrix&, int output, const QuantisedRow&);
  void (*quantise_row)(const void* source, Format source_format, int inputs, const QuantisedRow& out);

  bool (*can_compress_row)(const void* source, Format source_format, int inputs);  // of int16_compressed
};

struct Kernels {
  const char* name;
  int tile_width;  // the outputs of a panel

  const AttentionKernels& attention;
  const MatmulKernels& (*matmul)(Format);

  void (*delta_gates)(float* betas, float* decays, const float* rates, const float* biases, int heads);
  void (*delta_read)(const float* state, const DeltaInput&, float* update, float* out);
  void (*delta_write)(const float* state, const float* key, int key_dim, const float* update, float decay, float* out);

  void (*rms_norm)(const float* x, const float* weight, float eps, int width, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int width, float* out);
  void (*rope_head)(float* head, const float* cosines, const float* sines, int half);
  void (*gated_activation)(Activation, const float* gate, const float* up, int width, float* out);  // `up` may be null
  void (*add_scaled)(const float* x, float scale, int width, float* out);
  void (*scale)(float factor, int width, float* x);
  void (*multiply)(const float* x, int width, float* out);
  void (*add_product)(const float* x, const float* weights, int width, float* out);
  void (*add_weighted)(const float* x, const float* weights, const float* shifts, int group, int width, float* out);
  void (*clamp)(const float* x, float low, float high, int width, float* out);
  void (*soft_cap)(float* x, int n, float scale, float cap);

  float (*row_max)(const float* x, int n);  // the maximum, or NaN if there is one
  float (*exp_and_sum)(const float* x, int n, float shift, float scale, float* out);  // their sum
  float (*find_threshold)(const float* x, const float* weights, int n, float max_logit, float mass);
  void (*mask_below)(float* x, int n, float threshold);
  void (*add_gumbel_noise)(float* x, const int32_t* tokens, int n, float shift, float scale, uint64_t key,
                           uint32_t index);
  int (*top_k)(const float* x, int n, int count, int32_t* ids, float* values);
};

}  // namespace forerun
