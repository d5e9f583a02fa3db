#pragma once

#include "device.h"
#include "require.h"

namespace forerun {

// A weight matrix [outputs, inputs], packed for one device's kernels.
struct Matrix {
  Matrix(std::shared_ptr<Device> owner, Format format, int outputs, int inputs) : device(std::move(owner)) {
    require(is_dimension(outputs) && is_dimension(inputs), "a matrix's sizes are out of range");
    const int strip_outputs = device->kernels.strip_outputs(format);
    strips = (outputs + strip_outputs - 1) / strip_outputs;
    bytes = strips * device->kernels.strip_bytes(format, inputs);
    const Turn turn(*device);
    memory = device->weights.take(bytes);
    packed = {memory.get(), format, outputs, inputs};
  }

  // Sets outputs [first, first + count) from row-major weights.
  void fill(int first, const void* source, Format source_format, size_t count, size_t inputs) {
    require(source_format != Format::int8, "weights are quantised from floats");
    require(packed.format == Format::int8 || packed.format == source_format, "the weights are not of the matrix's type");
    require(inputs == size_t(packed.inputs), "the weights are not as wide as the matrix");
    require(first >= 0 && first <= packed.outputs && count <= size_t(packed.outputs - first), "the weights do not fit in the matrix");
    const size_t row_bytes = inputs * (source_format == Format::float32 ? 4 : 2);
    const int strip_outputs = device->kernels.strip_outputs(packed.format), end = first + int(count);
    const Turn turn(*device);
    device->pool.for_each(strips, [&](int strip, int) {
      for (int output = std::max(first, strip * strip_outputs); output < std::min(end, (strip + 1) * strip_outputs); ++output)
        device->kernels.pack_output(packed, output, static_cast<const std::byte*>(source) + (output - first) * row_bytes, source_format);
    });
  }

  std::shared_ptr<Device> device;
  std::shared_ptr<std::byte> memory;
  Packed packed;
  int strips;
  size_t bytes;
};

}  // namespace forerun
