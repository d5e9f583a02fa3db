// Makes a matrix of compressed bfloat16. kernels/bf16_compression.h has the format.
#include <cstring>

#include "matrix.h"

namespace forerun {

std::shared_ptr<Matrix> Matrix::compress(std::shared_ptr<Device> owner, const std::vector<FloatRows>& parts) {
  require(!parts.empty(), "a matrix needs weights");
  std::vector<const void*> rows;
  for (const FloatRows& part : parts) {
    require(part.format == Format::bfloat16, "only bfloat16 is compressed");
    require(part.inputs == parts[0].inputs, "the weights are not as wide as the matrix");
    require(is_dimension(rows.size() + part.outputs) && is_dimension(part.inputs), "a matrix's sizes are out of range");
    for (size_t output = 0; output < part.outputs; ++output) rows.push_back(part.row(output));
  }
  const std::shared_ptr<Matrix> matrix(new Matrix(std::move(owner)));
  Device& device = *matrix->device;
  const MatmulKernels &kernels = matrix->kernels, &plain = device.kernels.matmul(Format::bfloat16);
  const int outputs = int(rows.size()), inputs = int(parts[0].inputs), width = kernels.strip_outputs;
  if (!kernels.compress_panel || inputs > kMostCompressedInputs) return nullptr;
  const int strips = (outputs + width - 1) / width, panels = width / device.kernels.tile_width;  // in a strip
  const size_t plain_bytes = plain.strip_bytes(inputs), strip_bytes = kernels.strip_bytes(inputs);
  const size_t most_bytes = plain_bytes / 8 * 7 * strips;
  if (strip_bytes * strips >= most_bytes) return nullptr;

  const DeviceLock lock(device);
  const std::shared_ptr<std::byte> memory = device.weights.allocate(most_bytes);
  const auto panel_at = [&](size_t index) { return memory.get() + index * (strip_bytes / panels); };
  // Each thread packs a strip as usual, and has room for a panel's exceptions after it.
  const size_t room = 3 * plain_bytes + 64;
  const std::shared_ptr<std::byte> scratch = heap_memory(room * device.pool.threads());
  std::vector<std::vector<uint32_t>> exceptions(size_t(strips) * panels);
  std::atomic<size_t> bytes = strip_bytes * strips;
  device.pool.parallel_for(strips, [&](int strip, int thread) {
    if (bytes > most_bytes) return;
    const PackedMatrix staged{scratch.get() + thread * room, Format::bfloat16, width, inputs};
    const int count = std::min(width, outputs - strip * width);
    if (count < width) std::memset(staged.data, 0, plain_bytes);
    for (int row = 0; row < count; ++row) plain.pack_float_row(staged, row, rows[strip * width + row]);
    auto* found = reinterpret_cast<uint32_t*>(staged.data + plain_bytes);
    for (int p = 0, index = strip * panels; p < panels; ++p, ++index) {
      exceptions[index].assign(
          found, kernels.compress_panel(staged.data + p * (plain_bytes / panels), inputs, panel_at(index), found));
      bytes += sizeof *found * exceptions[index].size();
    }
  });
  if (bytes > most_bytes) {
    sys::decommit(memory.get(), most_bytes);
    return nullptr;
  }

  auto *first = reinterpret_cast<uint32_t*>(panel_at(exceptions.size())), *next = first;
  for (size_t index = 0; index < exceptions.size(); ++index) {
    reinterpret_cast<CompressedHeader*>(panel_at(index))->first_exception = uint32_t(next - first);
    next = std::copy(exceptions[index].begin(), exceptions[index].end(), next);
  }
  device.weights.shrink(most_bytes, bytes);
  matrix->memory = memory;
  matrix->packed = {memory.get(), Format::bfloat16_compressed, outputs, inputs};
  matrix->strips = strips;
  matrix->bytes = bytes;
  matrix->strip_bytes_ = strip_bytes;
  matrix->is_in_arena_ = true;
  return matrix;
}

}  // namespace forerun
