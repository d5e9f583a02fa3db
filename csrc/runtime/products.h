#pragma once

#include <algorithm>

#include "matrix.h"

namespace forerun {

// Several matrix products that share one parallel loop over their rows, and one over their strips.
class Products {
 public:
  explicit Products(Device& device) : device_(device) {}

  // out [rows, outputs] = x W^T + bias, or out += that. `run` asks for each row of x.
  void add(const MatrixStack& weights, int rows, const float* bias, bool accumulate, float* out, int out_stride) {
    products_.push_back({rows_, int(parts_.size()), int(weights.parts.size())});
    for (const auto& matrix : weights.parts) {
      if (!parts_.empty()) parts_.back().args.next = matrix->packed.data;
      const MatmulArgs args{matrix->packed, nullptr, bias, out, out_stride, rows, accumulate, nullptr};
      parts_.push_back({strips_, bytes_, &matrix->kernels, args});
      strips_ += matrix->strips, bytes_ += (rows * matrix->kernels.activation_row_bytes(weights.inputs) + 63) / 64 * 64;
      out += matrix->packed.outputs, bias = bias ? bias + matrix->packed.outputs : nullptr;
    }
    rows_ += rows, widest_ = std::max(widest_, weights.inputs);
  }

  // input(n) gives row n of x, where the rows of all products are numbered in turn. Afterwards there are no products.
  template <class Input> void run(const Input& input) {
    std::byte* packed_x = device_.scratch.reserve<std::byte>(bytes_);
    for (Part& part : parts_) part.args.packed_x = packed_x + part.offset;
    device_.for_rows(rows_, widest_, [&](int row) {
      const Product& product = holding(products_, row);
      const float* x = input(row);
      for (int i = product.first_part; i < product.first_part + product.parts; ++i)
        parts_[i].kernels->pack_activations(parts_[i].args, row - product.first, x);
    });
    device_.pool.parallel_for(strips_, [&](int strip, int) {
      const Part& part = holding(parts_, strip);
      part.kernels->matmul_strip(part.args, strip - part.first);
    });
    clear();
  }

  void clear() { products_.clear(), parts_.clear(), rows_ = strips_ = 0, widest_ = 1, bytes_ = 0; }

 private:
  struct Product {
    int first;  // row
    int first_part, parts;
  };
  struct Part {
    int first;      // strip
    size_t offset;  // of its packed activations
    const MatmulKernels* kernels;
    MatmulArgs args;
  };

  template <class Item> static const Item& holding(const std::vector<Item>& items, int index) {
    return std::partition_point(items.begin(), items.end(), [&](const Item& item) { return item.first <= index; })[-1];
  }

  Device& device_;
  std::vector<Product> products_;
  std::vector<Part> parts_;
  int rows_ = 0, strips_ = 0, widest_ = 1;
  size_t bytes_ = 0;
};

}  // namespace forerun
