#pragma once

#include "device.h"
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

inline size_t groups_of(size_t inputs) { return (inputs + kQuantGroup - 1) / kQuantGroup; }

inline void quantise(Device& device, const FloatRows& source, Format format, const QuantisedRows& out) {
  require(!is_quantised(source.format) && is_quantised(format), "weights are quantised from floats to int8 or int4");
  require(is_dimension(source.outputs) && is_dimension(source.inputs), "a matrix's sizes are out of range");
  require(out.outputs == source.outputs && out.groups == groups_of(source.inputs), "the codes do not fit the weights");
  const MatmulKernels& kernels = device.kernels.matmul(format);
  const DeviceLock lock(device);
  device.pool.parallel_for(int(source.outputs), [&](int output, int) {
    kernels.quantise_row(source.row(output), source.format, int(source.inputs), out.row(output));
  });
}

// A weight matrix [outputs, inputs], packed for one device's kernels.
struct Matrix {
  // It starts as zeros, unless `prepacked` holds what an equal matrix has packed.
  Matrix(std::shared_ptr<Device> owner, Format format, int outputs, int inputs,
         std::shared_ptr<std::byte> prepacked = nullptr, size_t prepacked_bytes = 0)
      : device(std::move(owner)), kernels(device->kernels.matmul(format)), memory(std::move(prepacked)) {
    require(is_dimension(outputs) && is_dimension(inputs), "a matrix's sizes are out of range");
    strips = (outputs + kernels.strip_outputs - 1) / kernels.strip_outputs;
    bytes = strips * kernels.strip_bytes(inputs);
    require(!memory || (prepacked_bytes == bytes && reinterpret_cast<uintptr_t>(memory.get()) % 4 == 0),
            "the packed bytes do not fit the matrix");
    const DeviceLock lock(*device);
    if (!memory) memory = device->weights.allocate(bytes);
    packed = {memory.get(), format, outputs, inputs};
  }

  // Each sets the outputs from `first` on.
  void fill(int first, const FloatRows& source) {
    require(!is_quantised(packed.format) && packed.format == source.format, "the weights are not of the matrix's type");
    require(source.inputs == size_t(packed.inputs), "the weights are not as wide as the matrix");
    for_outputs(first, source.outputs,
                [&](int output) { kernels.pack_float_row(packed, output, source.row(output - first)); });
  }

  void fill(int first, const QuantisedRows& source) {
    require(is_quantised(packed.format), "the weights are not of the matrix's type");
    require(source.groups == groups_of(packed.inputs), "the weights are not as wide as the matrix");
    for_outputs(first, source.outputs,
                [&](int output) { kernels.pack_quantised_row(packed, output, source.row(output - first)); });
  }

  std::shared_ptr<Device> device;
  const MatmulKernels& kernels;
  std::shared_ptr<std::byte> memory;
  PackedMatrix packed;
  int strips;
  size_t bytes;

 private:
  template <class Pack> void for_outputs(int first, size_t count, const Pack& pack) {
    require(first >= 0 && first <= packed.outputs && count <= size_t(packed.outputs - first),
            "the weights do not fit in the matrix");
    const int strip_outputs = kernels.strip_outputs, end = first + int(count);
    const DeviceLock lock(*device);
    device->pool.parallel_for(strips, [&](int strip, int) {
      for (int output = std::max(first, strip * strip_outputs); output < std::min(end, (strip + 1) * strip_outputs);
           ++output)
        pack(output);
    });
  }
};

}  // namespace forerun
