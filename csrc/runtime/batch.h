#pragma once

#include <algorithm>
#include <vector>

#include "../kernels/kernels.h"
#include "require.h"

namespace forerun {

// One sequence's rows in a pass; `forerun.ops.Span` describes the fields.
struct Span {
  std::vector<int32_t> tokens;
  int start;
  std::vector<int32_t> pages;
  std::vector<int32_t> parents;
  int outputs;
};

// The rows of a pass, checked, with what each of them attends to.
class Batch {
 public:
  explicit Batch(std::vector<Span> given) : spans(std::move(given)) {
    std::vector<size_t> branch_offsets;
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

      const int trunk = end - int(span.parents.size());
      for (int slot = span.start; slot < end; ++slot) {
        const size_t offset = branches_.size();
        for (int node = slot - trunk; node >= 0; node = span.parents[node]) branches_.push_back(trunk + node);
        std::reverse(branches_.begin() + offset, branches_.end());
        if (slot >= end - span.outputs) outputs.push_back(int(sights.size()));
        sights.push_back({span.pages.data(), nullptr, std::min(slot + 1, trunk), int(branches_.size() - offset), slot});
        branch_offsets.push_back(offset);
      }
      tokens.insert(tokens.end(), span.tokens.begin(), span.tokens.end());
      longest = std::max(longest, end);
    }
    for (size_t row = 0; row < sights.size(); ++row) sights[row].branch = branches_.data() + branch_offsets[row];
  }
  Batch(const Batch&) = delete;

  int position(int row) const { return sights[row].trunk + sights[row].branch_length - 1; }

  const std::vector<Span> spans;
  std::vector<int32_t> tokens;
  std::vector<Sight> sights;
  std::vector<int> outputs;  // the rows that `select_outputs` keeps
  int longest = 0;           // slots
  int32_t last_page = 0;

 private:
  std::vector<int32_t> branches_;
};

}  // namespace forerun
