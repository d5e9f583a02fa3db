#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "../kernels/kernels.h"
#include "require.h"

namespace forerun {

class RecurrentState;

// `forerun.ops.ImageRows` and `forerun.ops.ImageAttention` describe these.
enum ImageAttention { kCausal, kWholeInWindows, kWholeInAllLayers };
struct ImageRows {
  int start, count;
  const float* embeddings;  // [count, width]
  int width, attention;
};

// One sequence's rows in a pass; `forerun.ops.Span` describes the fields.
struct Span {
  std::vector<int32_t> tokens;
  int start;
  std::vector<int32_t> pages;
  std::vector<int32_t> parents;
  int outputs;
  std::shared_ptr<RecurrentState> state = nullptr;
  int position_delta = 0;
  std::vector<int32_t> positions = {};  // [rows, kAxes]
  std::vector<ImageRows> images = {};

  static constexpr int kAxes = 3;

  int end() const { return start + int(tokens.size()); }
  int trunk() const { return end() - int(parents.size()); }  // the slots before the tree
};

// The rows of a pass, checked, with what each of them attends to.
class Batch {
 public:
  explicit Batch(std::vector<Span> all_spans) : spans(std::move(all_spans)) {
    std::vector<size_t> path_offsets;
    for (const Span& span : spans) {
      require(!span.tokens.empty() && span.start >= 0 && is_dimension(span.start + (long long)span.tokens.size()),
              "a span's length is out of range");
      const int count = int(span.tokens.size()), end = span.start + count;
      require(span.outputs >= 0 && span.outputs <= count, "a span has more outputs than rows");
      require(span.parents.size() < size_t(end), "a tree needs a root");
      require(span.pages.size() * kPageSlots >= size_t(end), "a span has too few pages");
      require(is_dimension((long long)tokens.size() + count), "the batch has too many rows");
      for (int32_t page : span.pages) {
        require(page >= 0, "a page number is negative");
        last_page = std::max(last_page, page);
      }
      for (size_t node = 0; node < span.parents.size(); ++node)
        require(span.parents[node] >= -1 && span.parents[node] < int(node), "a parent must come before its child");

      const int prefix_length = end - int(span.parents.size());
      for (int slot = span.start; slot < end; ++slot) {
        const size_t offset = paths_.size();
        for (int node = slot - prefix_length; node >= 0; node = span.parents[node])
          paths_.push_back(prefix_length + node);
        std::reverse(paths_.begin() + offset, paths_.end());
        if (slot >= end - span.outputs) outputs.push_back(int(mask_rows.size()));
        mask_rows.push_back(
            {span.pages.data(), nullptr, std::min(slot + 1, prefix_length), int(paths_.size() - offset), slot});
        path_offsets.push_back(offset);
      }
      require(span.positions.size() % Span::kAxes == 0 && span.positions.size() / Span::kAxes <= span.tokens.size(),
              "a span's positions do not fit its rows");
      for (const ImageRows& image : span.images) add_image(span, image);
      tokens.insert(tokens.end(), span.tokens.begin(), span.tokens.end());
      max_length = std::max(max_length, end);
    }
    for (size_t row = 0; row < mask_rows.size(); ++row) mask_rows[row].path = paths_.data() + path_offsets[row];
  }
  Batch(const Batch&) = delete;

  int position(int row) const { return mask_rows[row].prefix_length + mask_rows[row].path_length - 1; }

  // Empty if they are the usual ones. A row of a picture that is seen whole sees to the picture's end.
  std::vector<MaskRow> rows_with_images(bool has_window) const {
    std::vector<MaskRow> rows;
    for (size_t row = 0; row < image_rows.size(); ++row) {
      const ImageRows* image = image_rows[row];
      if (!image || image->attention < (has_window ? kWholeInWindows : kWholeInAllLayers)) continue;
      if (rows.empty()) rows = mask_rows;
      const int end = image->start + image->count;
      rows[row] = {rows[row].page_table, nullptr, end, 0, end - 1, end - 1 - rows[row].slot};
    }
    return rows;
  }

  // Each row sees all of its span.
  std::vector<MaskRow> non_causal_rows() const {
    std::vector<MaskRow> rows;
    for (const Span& span : spans) {
      require(span.parents.empty(), "attention over a tree must be causal");
      const int end = span.start + int(span.tokens.size());
      for (int slot = span.start; slot < end; ++slot)
        rows.push_back({span.pages.data(), nullptr, end, 0, end - 1, end - 1 - slot});
    }
    return rows;
  }

  const std::vector<Span> spans;
  std::vector<int32_t> tokens;
  std::vector<MaskRow> mask_rows;
  std::vector<const ImageRows*> image_rows;  // the picture of each row, or null. It ends with the last such row
  std::vector<int> outputs;                  // the rows that `select_outputs` keeps
  int max_length = 0;                        // slots
  int32_t last_page = 0;

 private:
  void add_image(const Span& span, const ImageRows& image) {
    require(image.count > 0 && image.start >= span.start && image.start <= span.trunk() - image.count,
            "a picture's rows are outside their span");
    const size_t first = tokens.size() + (image.start - span.start);
    require(first >= image_rows.size(), "a span's pictures overlap, or are out of order");
    image_rows.resize(first);
    image_rows.resize(first + image.count, &image);
  }

  std::vector<int32_t> paths_;
};

}  // namespace forerun
