#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "../kernels/kernels.h"
#include "float_mode.h"
#include "memory.h"
#include "thread_pool.h"

namespace forerun {

// The instruction sets that this build has and this processor runs, fastest first.
std::vector<std::string> instruction_sets();

// What one output's block of one of GGUF's types takes in a matrix, which is the same in every instruction set.
size_t packed_block_bytes(Format format);

// The kernels of one instruction set, with the threads and the memory that they use.
struct Device {
  Device(const std::string& instruction_set, int threads);
  ~Device();

  // Groups narrow rows, since dispatching a small task costs more than running it.
  template <class Task> void for_rows(int rows, int width, const Task& task) {
    constexpr int kElementsPerTask = 4096;
    const int rows_per_task = std::max(1, kElementsPerTask / width);
    pool.parallel_for((rows + rows_per_task - 1) / rows_per_task, [&](int index, int) {
      for (int row = index * rows_per_task; row < std::min(rows, (index + 1) * rows_per_task); ++row) task(row);
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  Arena weights;
  Scratch scratch, expert_scratch;  // the second is in use during a product, which takes the first
  std::mutex mutex;
};

// Locks a device, and gives the calling thread the floating-point mode that the workers have.
class DeviceLock {
 public:
  explicit DeviceLock(Device& device) : lock_(device.mutex) {}

 private:
  std::lock_guard<std::mutex> lock_;
  DefaultFloatMode mode_;
};

}  // namespace forerun
