// Grows a draft tree best-first, for any drafter that can rank the tokens after a node.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <vector>

#include "tree.h"

namespace forerun::search {

// Python's `Budget` describes the fields.
struct Budget {
  int rows, depth, width;
  std::vector<double> prices;
  bool is_auto;

  // The tokens that the best of these nodes should win, less the price of their rows.
  double worth(std::vector<double> scores) const {
    std::sort(scores.begin(), scores.end(), std::greater<>());
    double total = 0;
    for (size_t place = 0; place < scores.size() && int(place) < rows - 1; ++place)
      if (prices.empty()) total += scores[place];
      else if (place < prices.size()) total += std::max(scores[place] - prices[place], 0.0);
    return total;
  }
};

using Offer = std::pair<double, int>;                  // a score, and its node
using Frontier = std::pair<std::vector<int>, double>;  // the nodes to expand next, and the tokens that this should win

class BestFirstTree {
 public:
  // With `only_best`, no node's later children are expanded, so the nodes that have run are a chain.
  BestFirstTree(Budget budget, std::vector<double> child_shares, bool only_best)
      : budget_(std::move(budget)), child_shares_(std::move(child_shares)), only_best_(only_best) {
    const std::vector<double>& prices = budget_.prices;
    require(!child_shares_.empty(), "a tree needs at least one child share");
    if (budget_.is_auto) budget_.rows = std::min(budget_.rows, int(prices.size()) + 1);
    cheap_rows_ =
        budget_.is_auto ? std::upper_bound(prices.begin(), prices.end(), kCheap) - prices.begin() : budget_.rows;
  }

  const Tree& tree() const { return tree_; }

  // The candidates that are worth ranking, if that is more than the usual few.
  int width() const { return std::min(cheap_rows_ / 16, kWidest); }

  // Call it for a parent before its children. A token that `is_leaf` ends the text, and gets no children.
  template <class IsLeaf>
  void add_children(int node, const std::vector<int32_t>& tokens, const std::vector<double>& chances, IsLeaf is_leaf) {
    require(node >= kRoot && node < tree_.size(), "no such node");
    const double score = tree_.score(node), least = bar();
    const int depth = node == kRoot ? 0 : depths_[node], first = tree_.size();
    if (only_best_) open_.clear();
    open_.erase(std::remove(open_.begin(), open_.end(), node), open_.end());
    const int count = std::min({int(tokens.size()), int(chances.size()), depth < budget_.depth ? budget_.width : 0});
    for (int rank = 0; rank < count; ++rank) {
      if (!(score * chances[rank] > least)) continue;
      if (depth + 1 < budget_.depth && (!only_best_ || tree_.size() == first) && !is_leaf(tokens[rank]))
        open_.push_back(tree_.size());
      tree_.add(node, tokens[rank], score * chances[rank]);
      depths_.push_back(depth + 1);
    }
  }

  Frontier frontier() const {
    std::vector<Offer> offers;
    for (int node : open_) offers.emplace_back(tree_.scores[node], node);
    return best_to_expand(std::move(offers));
  }

  // The same, of any nodes.
  Frontier best_to_expand(std::vector<Offer> offers) const {
    const double least = bar();
    offers.erase(std::remove_if(offers.begin(), offers.end(), [&](Offer one) { return !(one.first > least); }),
                 offers.end());
    std::stable_sort(offers.begin(), offers.end(), [](Offer a, Offer b) { return a.first > b.first; });
    offers.resize(std::min(int(offers.size()), std::max(kFrontier, cheap_rows_ / 8)));
    if (offers.empty()) return {};
    double hoped = 0;
    for (double share : child_shares_) {
      std::vector<double> scores = tree_.scores;
      for (Offer one : offers) scores.push_back(share * one.first);
      hoped += budget_.worth(std::move(scores));
    }
    std::vector<int> nodes;
    for (Offer one : offers) nodes.push_back(one.second);
    return {nodes, hoped / child_shares_.size() - budget_.worth(tree_.scores)};
  }

 private:
  static constexpr int kFrontier = 4;  // nodes expanded in one step; a few rows cost a small model little more than one
  static constexpr double kCheap = 0.03;  // a price; with many rows below it, the tree will be large, and grows faster
  static constexpr int kWidest = 32;

  // The score that a new node must beat, to displace the worst one or to pay for a row of its own.
  double bar() const {
    std::vector<double> best = tree_.scores;
    std::sort(best.begin(), best.end(), std::greater<>());
    best.push_back(-1);
    double least = std::numeric_limits<double>::infinity();
    for (int place = 0; place < std::min(budget_.rows - 1, int(best.size())); ++place)
      least = std::min(least, budget_.is_auto ? std::max(best[place], budget_.prices[place]) : best[place]);
    return least;
  }

  Budget budget_;
  std::vector<double> child_shares_;
  bool only_best_;
  int cheap_rows_;
  Tree tree_;
  std::vector<int> depths_;
  std::vector<int> open_;  // nodes that may yet get children
};

}  // namespace forerun::search
