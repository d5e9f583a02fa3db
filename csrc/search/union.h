// Lays several drafters' trees over each other, and scores each node from what they all say of it.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "calibration.h"
#include "tree.h"

namespace forerun::search {

// One model for each set of sources that has a view on the same position.
class UnionScorer {
 public:
  // A node's odds start partway towards the view of a `trusted` source.
  explicit UnionScorer(const std::vector<std::string>& trusted) : trusted_(trusted.begin(), trusted.end()) {}

  std::shared_ptr<Logistic> model(const std::vector<std::string>& sources) {
    std::shared_ptr<Logistic>& found = models_[sources];
    if (!found) {
      // A node starts from its most confident source's odds. These weigh that, the others' support, and their rival
      // tokens.
      std::vector<double> weights{0.0, 1.0, 0.5, -0.6};
      for (const std::string& source : sources) weights.push_back(kTrust * trusted_.count(source));
      found = std::make_shared<Logistic>(std::move(weights));
    }
    return found;
  }

 private:
  static constexpr double kTrust = 0.5;

  std::set<std::string> trusted_;
  std::map<std::vector<std::string>, std::shared_ptr<Logistic>> models_;
};

struct Source {
  std::string name;
  Tree tree;
  bool is_favoured;  // it gets the credit for a shared token, which otherwise goes to the most confident
};

class Union {
 public:
  Union(const std::vector<Source>& sources, UnionScorer& scorer) {
    std::map<std::pair<int, int32_t>, int> nodes;  // by parent and token
    std::vector<BySource> views;                   // each source's chance for the node, given its parent
    std::map<int, BySource> claimed;               // the sum of those, over a node's children
    for (size_t source = 0; source < sources.size(); ++source) {
      const Tree& theirs = sources[source].tree;
      theirs.check();
      std::vector<int> ours;
      for (int node = 0; node < theirs.size(); ++node) {
        const int parent = theirs.parents[node] == kRoot ? kRoot : ours[theirs.parents[node]];
        const auto [place, is_new] = nodes.try_emplace({parent, theirs.tokens[node]}, tree.size());
        if (is_new) {
          tree.add(parent, theirs.tokens[node], 0);
          views.emplace_back();
        }
        ours.push_back(place->second);
        const double above = theirs.score(theirs.parents[node]);
        const double chance = above > 0 ? std::min(theirs.scores[node] / above, 1.0) : 0;
        if (views[place->second].try_emplace(source, chance).second) claimed[parent][source] += chance;
      }
    }

    std::map<int, double> totals;
    for (int node = 0; node < tree.size(); ++node) {
      const BySource &view = views[node], &rivals = claimed[tree.parents[node]];
      std::vector<std::string> names;
      for (const auto& [source, total] : rivals) names.push_back(sources[source].name);
      models_.push_back(scorer.model(names));
      features_.push_back(describe(view, rivals));
      totals[tree.parents[node]] += tree.scores[node] = models_[node]->chance(features_[node]);
      auto merit = [&](auto one) { return std::pair(sources[one.first].is_favoured, one.second); };
      credited.push_back(
          std::max_element(view.begin(), view.end(), [&](auto a, auto b) { return merit(a) < merit(b); })->first);
    }
    for (int node = 0; node < tree.size(); ++node)
      tree.scores[node] =
          tree.scores[node] / std::max(totals[tree.parents[node]], 1.0) * tree.score(tree.parents[node]);
  }

  // `text` is what really followed. It judges every node whose parent is on its path.
  void learn(const std::vector<int32_t>& text) {
    int reached = kRoot;
    for (int32_t token : text) {
      const int parent = reached;
      for (int node = parent + 1; node < tree.size(); ++node) {
        if (tree.parents[node] != parent) continue;
        models_[node]->learn(features_[node], tree.tokens[node] == token);
        if (tree.tokens[node] == token) reached = node;
      }
      if (reached == parent) break;
    }
  }

  Tree tree;
  std::vector<size_t> credited;  // a source for each node

 private:
  using BySource = std::map<size_t, double>;

  static constexpr double kUnlisted = 0.02;  // the chance that a source is taken to give a token which it did not draft

  static double evidence(double chance) { return -std::log(1 - std::min(chance, 0.98)); }

  static std::vector<double> describe(const BySource& view, const BySource& claimed) {
    double best = 0, support = 0;
    for (const auto& [source, chance] : view) {
      best = std::max(best, chance);
      support += evidence(chance);
    }
    std::vector<double> features{1, logit(best), support - evidence(best), 0};
    for (const auto& [source, total] : claimed) {
      const auto own = view.find(source);
      const bool is_drafted = own != view.end();
      if (!is_drafted || own->second != best) features[3] += evidence(total - (is_drafted ? own->second : 0));
      features.push_back(logit(is_drafted ? own->second : kUnlisted) - logit(best));
    }
    return features;
  }

  std::vector<std::shared_ptr<Logistic>> models_;  // of each node
  std::vector<std::vector<double>> features_;
};

}  // namespace forerun::search
