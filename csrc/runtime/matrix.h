#pragma once

#include <utility>

#include "device.h"
#include "gguf_blocks.h"
#include "require.h"

namespace forerun {

// Quantised weights [outputs, inputs] that the caller owns.
struct QuantisedRows {
  QuantisedRow first;
  size_t outputs, groups;

  QuantisedRow row(size_t output) const {
    return {first.quants + output * groups * kQuantGroup, first.scales + output * groups,
            first.zero_points + output * groups};
  }
};

// Weights in floating point [outputs, inputs] that the caller owns.
struct FloatRows {
  const void* data;
  Format format;
  size_t outputs, inputs;

  const void* row(size_t output) const {
    return static_cast<const std::byte*>(data) + output * inputs * element_bytes(format);
  }
};

// GGUF's blocks [outputs, blocks] that the caller owns.
struct BlockRows {
  BlockRows(Format format, const uint8_t* data, size_t outputs, size_t row_bytes, const uint8_t* codebook,
            size_t codebook_bytes)
      : format(format),
        decoder(block_decoder(format)),
        data(data),
        codebook(codebook),
        outputs(outputs),
        blocks(row_bytes / decoder.block_bytes),
        inputs(blocks * layout_of(format).block) {
    require(row_bytes % decoder.block_bytes == 0, "a row is not a whole number of blocks");
    require(is_dimension(outputs) && is_dimension(inputs), "a matrix's sizes are out of range");
    require(codebook_bytes == decoder.codebook_bytes, "the codebook is not that of the format");
  }

  void decode(size_t output, size_t index, QuantBlock& out) const {
    const uint8_t* from = data + (output * blocks + index) * decoder.block_bytes;
    __builtin_prefetch(from + 256);
    decoder.decode(from, codebook, out);
  }

  Format format;
  const BlockDecoder& decoder;
  const uint8_t *data, *codebook;
  size_t outputs, blocks, inputs;
};

inline void dequantise(const BlockRows& source, float* out) {
  const BlockLayout& layout = layout_of(source.format);
  QuantBlock block;
  for (size_t output = 0; output < source.outputs; ++output)
    for (size_t index = 0; index < source.blocks; ++index, out += layout.block) {
      source.decode(output, index, block);
      dequantise(block, layout, out);
    }
}

inline size_t groups_of(size_t inputs) { return (inputs + kQuantGroup - 1) / kQuantGroup; }

inline void quantise(Device& device, const FloatRows& source, Format format, const QuantisedRows& out) {
  require(is_float(source.format) && is_quantised(format) && !has_blocks(format),
          "weights are quantised from floats to int8 or int4");
  require(is_dimension(source.outputs) && is_dimension(source.inputs), "a matrix's sizes are out of range");
  require(out.outputs == source.outputs && out.groups == groups_of(source.inputs), "the codes do not fit the weights");
  const MatmulKernels& kernels = device.kernels.matmul(format);
  const DeviceLock lock(device);
  device.pool.parallel_for(int(source.outputs), [&](int output, int) {
    kernels.quantise_row(source.row(output), source.format, int(source.inputs), out.row(output));
  });
}

// Whether int16_compressed would hold the same integers as int16. No other weights may fill such a matrix.
inline bool can_compress(Device& device, const FloatRows& source) {
  require(is_float(source.format), "the weights are not floats");
  require(is_dimension(source.outputs) && is_dimension(source.inputs), "a matrix's sizes are out of range");
  if (source.format == Format::bfloat16) return true;
  const auto can_compress_row = device.kernels.matmul(Format::int16_compressed).can_compress_row;
  std::atomic<bool> can = true;
  const DeviceLock lock(device);
  device.pool.parallel_for(int(source.outputs), [&](int output, int) {
    if (can && !can_compress_row(source.row(output), source.format, int(source.inputs))) can = false;
  });
  return can;
}

// A weight matrix [outputs, inputs], packed for one device's kernels.
struct Matrix {
  // It starts as zeros, unless `prepacked` holds what an equal matrix has packed.
  Matrix(std::shared_ptr<Device> owner, Format format, int outputs, int inputs,
         std::shared_ptr<std::byte> prepacked = nullptr, size_t prepacked_bytes = 0)
      : device(std::move(owner)), kernels(device->kernels.matmul(format)), memory(std::move(prepacked)) {
    require(is_dimension(outputs) && is_dimension(inputs), "a matrix's sizes are out of range");
    require(!has_blocks(format) || inputs % layout_of(format).block == 0, "a row is not a whole number of blocks");
    strips = (outputs + kernels.strip_outputs - 1) / kernels.strip_outputs;
    strip_bytes_ = kernels.strip_bytes(inputs);
    bytes = strips * strip_bytes_;
    require(!memory || (prepacked_bytes == bytes && reinterpret_cast<uintptr_t>(memory.get()) % 4 == 0),
            "the packed bytes do not fit the matrix");
    const DeviceLock lock(*device);
    if (!memory) {
      memory = device->weights.allocate(bytes);
      is_in_arena_ = true;
    }
    packed = {memory.get(), format, outputs, inputs};
  }

  // From now on its weights are whatever these bytes hold. What it held before is lost.
  void point_at(std::shared_ptr<std::byte> other, size_t size) {
    require(size == bytes && reinterpret_cast<uintptr_t>(other.get()) % 4 == 0,
            "the packed bytes do not fit the matrix");
    const DeviceLock lock(*device);
    if (std::exchange(is_in_arena_, false)) sys::decommit(memory.get(), bytes);
    memory.swap(other);
    packed.data = memory.get();
  }

  const std::byte* strip(int index) const { return packed.data + index * strip_bytes_; }

  // Each sets the outputs from `first` on.
  void fill(int first, const FloatRows& source) {
    require(kernels.pack_float_row && is_float(source.format) &&
                (packed.format == source.format || !is_float(packed.format)),
            "the weights are not of the matrix's type");
    require(source.inputs == size_t(packed.inputs), "the weights are not as wide as the matrix");
    for_outputs(first, source.outputs,
                [&](int output) { kernels.pack_float_row(packed, output, source.row(output - first), source.format); });
  }

  void fill(int first, const QuantisedRows& source) {
    require(is_quantised(packed.format) && !has_blocks(packed.format), "the weights are not of the matrix's type");
    require(source.groups == groups_of(packed.inputs), "the weights are not as wide as the matrix");
    for_outputs(first, source.outputs,
                [&](int output) { kernels.pack_quantised_row(packed, output, source.row(output - first)); });
  }

  void fill(int first, const BlockRows& source) {
    require(packed.format == source.format, "the weights are not of the matrix's type");
    require(source.inputs == size_t(packed.inputs), "the weights are not as wide as the matrix");
    for_strips(first, source.outputs, [&](int start, int end) {
      QuantBlock block;
      for (size_t index = 0; index < source.blocks; ++index)  // outermost, so that the writes stay in the cache
        for (int output = start; output < end; ++output) {
          source.decode(output - first, index, block);
          kernels.pack_block(packed, output, int(index), block);
        }
    });
  }

  std::shared_ptr<Device> device;
  const MatmulKernels& kernels;
  std::shared_ptr<std::byte> memory;
  PackedMatrix packed;
  int strips;
  size_t bytes;

 private:
  size_t strip_bytes_;
  bool is_in_arena_ = false;

  template <class Pack> void for_outputs(int first, size_t count, const Pack& pack) {
    for_strips(first, count, [&](int start, int end) {
      for (int output = start; output < end; ++output) pack(output);
    });
  }

  template <class Pack> void for_strips(int first, size_t count, const Pack& pack) {
    require(first >= 0 && first <= packed.outputs && count <= size_t(packed.outputs - first),
            "the weights do not fit in the matrix");
    const int strip_outputs = kernels.strip_outputs, end = first + int(count);
    const DeviceLock lock(*device);
    device->pool.parallel_for(strips, [&](int strip, int) {
      pack(std::max(first, strip * strip_outputs), std::min(end, (strip + 1) * strip_outputs));
    });
  }
};

// Matrices with the same inputs, whose outputs lie side by side. They may differ in format, as a layer's queries and
// values do in a GGUF file.
struct MatrixStack {
  static constexpr size_t kMaxParts = 4;

  MatrixStack(std::shared_ptr<Matrix> matrix) : MatrixStack(std::vector{std::move(matrix)}) {}
  explicit MatrixStack(std::vector<std::shared_ptr<Matrix>> matrices) : parts(std::move(matrices)) {
    require(!parts.empty() && parts.size() <= kMaxParts, "a stack has no matrices, or too many");
    for (const auto& part : parts) {
      require(part && part->device == parts[0]->device, "the matrix belongs to another device");
      require(part->packed.inputs == parts[0]->packed.inputs, "the matrices of a stack differ in their inputs");
      inputs = part->packed.inputs;
      outputs += part->packed.outputs;
      strips += part->strips;
      bytes += part->bytes;
    }
  }

  const std::shared_ptr<Device>& device() const { return parts[0]->device; }

  const std::byte* strip(int index) const {
    auto part = parts.begin();
    for (; index >= (*part)->strips && part + 1 != parts.end(); ++part) index -= (*part)->strips;
    return (*part)->strip(index);
  }

  std::vector<std::shared_ptr<Matrix>> parts;
  int outputs = 0, inputs = 0, strips = 0;
  size_t bytes = 0;
};

}  // namespace forerun
