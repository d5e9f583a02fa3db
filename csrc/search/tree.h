// A draft tree. A parent comes before its children, and the root, which is the last committed token, is not listed.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/require.h"

namespace forerun::search {

constexpr int kRoot = -1;

struct Tree {
  std::vector<int32_t> tokens;
  std::vector<int> parents;
  std::vector<double> scores;  // the chance that a node is accepted, and so its ancestors too

  int size() const { return int(tokens.size()); }
  double score(int node) const { return node == kRoot ? 1 : scores[node]; }

  void add(int parent, int32_t token, double score) {
    tokens.push_back(token);
    parents.push_back(parent);
    scores.push_back(score);
  }

  void check() const {
    require(parents.size() == tokens.size() && scores.size() == tokens.size(), "each node needs a parent and a score");
    for (int node = 0; node < size(); ++node)
      require(parents[node] >= kRoot && parents[node] < node, "a parent must come before its child");
  }
};

}  // namespace forerun::search
