#pragma once

#include <algorithm>

#include "matrix.h"

namespace forerun {

// Several matrix products with equally many inputs. They share one parallel loop over x, and one over their strips.
class Products {
 public:
  explicit Products(Device& device) : device_(device) {}

  // out [rows, outputs] = x W^T + bias, or out += that. `run` asks for each row of x.
  void add(const MatrixStack& weights, int rows, const float* bias, bool accumulate, float* out, int out_stride) {
    products_.push_back({rows_, int(parts_.size()), int(weights.parts.size())});
    for (const auto& matrix : weights.parts) {
      const MatmulArgs args{matrix->packed, nullptr, bias, out, out_stride, rows, accumulate};
      parts_.push_back({0, 1, bytes_, matrix.get(), args});
      work_ += matrix->bytes * ((rows + kRowsForARead - 1) / kRowsForARead);
      strips_ += matrix->strips;
      bytes_ += (rows * matrix->kernels.activation_row_bytes(weights.inputs) + 63) / 64 * 64;
      out += matrix->packed.outputs;
      bias = bias ? bias + matrix->packed.outputs : nullptr;
    }
    rows_ += rows;
    inputs_ = weights.inputs;
  }

  // input(n, columns) gives row n of x, of which those columns must be ready. The rows of all products are numbered
  // in turn. Afterwards there are no products.
  // The threads end by prefetching their first strips of `following`, and go on with it while they are idle.
  template <class Input> void run(const Input& input, const MatrixStack* following = nullptr) {
    std::byte* packed_x = device_.scratch.reserve<std::byte>(bytes_);
    const int threads = device_.pool.threads_for(work_), slices = ThreadPool::slices_for(strips_, threads);
    int tasks = 0;
    for (Part& part : parts_) {
      part.args.packed_x = packed_x + part.offset;
      part.first = tasks;
      part.slices = std::min(slices, part.matrix->kernels.most_slices(part.args.rows));
      tasks += part.matrix->strips * part.slices;
    }
    pack(input);
    device_.pool.parallel_for(tasks, work_, [&](int task, int thread) {
      const Part& part = holding(parts_, task);
      const int strip = (task - part.first) / part.slices;
      const std::byte* next = part.matrix->strip(strip + 1);
      if (strip + 1 == part.matrix->strips && &part != &parts_.back()) next = (&part)[1].matrix->strip(0);
      if (following && thread < threads) {
        const int first = ThreadPool::first_task(following->strips, thread, threads);
        if (task + 1 == ThreadPool::first_task(tasks, thread + 1, threads)) next = following->strip(first);
        device_.pool.prefetch_when_idle(thread, following->strip(first), following->bytes / threads);
      }
      part.matrix->kernels.matmul_strip(part.args, {strip, (task - part.first) % part.slices, part.slices, next});
    });
    clear();
  }

  void clear() {
    products_.clear();
    parts_.clear();
    rows_ = strips_ = 0;
    bytes_ = work_ = 0;
  }

 private:
  static constexpr int kRowsForARead = 4;  // multiplying these takes about as long as reading the weights
  static constexpr int kPackedInATask = 2048, kLeastPackedRows = 16;

  struct Product {
    int first;  // row
    int first_part, parts;
  };
  struct Part {
    int first;      // task
    int slices;     // of each strip
    size_t offset;  // of its packed activations
    const Matrix* matrix;
    MatmulArgs args;
  };

  template <class Item> static const Item& holding(const std::vector<Item>& items, int index) {
    return std::partition_point(items.begin(), items.end(), [&](const Item& item) { return item.first <= index; })[-1];
  }

  // A tile's packed rows share cache lines, so threads divide the columns unless each can have many rows.
  template <class Input> void pack(const Input& input) {
    const int steps = (inputs_ + Columns::kStep - 1) / Columns::kStep;
    const int tasks =
        int(std::clamp<int64_t>(int64_t(rows_) * inputs_ / kPackedInATask, 1, 2 * device_.pool.threads()));
    const int runs = std::clamp(rows_ / kLeastPackedRows, 1, tasks), cuts = std::min(tasks / runs, steps);
    const auto start = ThreadPool::first_task;
    device_.pool.parallel_for(runs * cuts, [&](int task, int) {
      const int run = task / cuts, cut = task % cuts;
      const Columns columns{start(steps, cut, cuts) * Columns::kStep,
                            std::min(start(steps, cut + 1, cuts) * Columns::kStep, inputs_)};
      for (int row = start(rows_, run, runs); row < start(rows_, run + 1, runs); ++row) {
        const Product& product = holding(products_, row);
        const float* x = input(row, columns);
        for (int i = product.first_part; i < product.first_part + product.parts; ++i)
          parts_[i].matrix->kernels.pack_activations(parts_[i].args, row - product.first, x, columns);
      }
    });
  }

  Device& device_;
  std::vector<Product> products_;
  std::vector<Part> parts_;
  int rows_ = 0, strips_ = 0, inputs_ = 0;
  size_t bytes_ = 0, work_ = 0;
};

}  // namespace forerun
