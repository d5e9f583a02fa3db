// The arithmetic of draft trees. In Python it would take as long as a head's step. These calls keep the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "search/best_first.h"
#include "search/union.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace forerun::search;

namespace {

template <class Value> Value field(nb::handle object, const char* name) { return nb::cast<Value>(object.attr(name)); }

Budget budget_of(nb::handle budget) {
  return {field<int>(budget, "rows"), field<int>(budget, "depth"), field<int>(budget, "width"),
          field<std::vector<double>>(budget, "prices"), field<bool>(budget, "is_auto")};
}

// It keeps Python's lists in step, so that reading a node copies nothing.
struct ListedTree : BestFirstTree {
  using BestFirstTree::BestFirstTree;
  nb::list tokens, parents, scores;
};

void add_children(ListedTree& self, int node, const std::vector<int32_t>& tokens, const std::vector<double>& chances,
                  nb::handle leaves) {
  const Tree& tree = self.tree();
  const int first = tree.size();
  self.add_children(node, tokens, chances, [&](int32_t token) {
    const int found = PySequence_Contains(leaves.ptr(), nb::int_(token).ptr());
    if (found < 0) throw nb::python_error();
    return found > 0;
  });
  for (int added = first; added < tree.size(); ++added) {
    self.tokens.append(tree.tokens[added]);
    self.parents.append(node);
    self.scores.append(tree.scores[added]);
  }
}

// `drafts` maps each source's name to its draft.
void unite(Union* self, const nb::dict& drafts, UnionScorer& scorer, const std::vector<std::string>& favoured) {
  std::vector<Source> sources;
  for (const auto [key, draft] : drafts) {
    const std::string name = nb::cast<std::string>(key);
    Tree tree{field<std::vector<int32_t>>(draft, "tokens"), field<std::vector<int>>(draft, "parents"),
              field<std::vector<double>>(draft, "scores")};
    sources.push_back({name, std::move(tree), std::count(favoured.begin(), favoured.end(), name) > 0});
  }
  new (self) Union(sources, scorer);
}

}  // namespace

void bind_search(nb::module_& module) {
  module.attr("CANDIDATES") = kCandidates;
  module.def("logit", &logit, "chance"_a);

  nb::class_<Logistic>(module, "Logistic")
      .def(nb::init<std::vector<double>>(), "weights"_a)
      .def("chance", &Logistic::chance, "features"_a)
      .def("learn", &Logistic::learn, "features"_a, "accepted"_a);

  nb::class_<RankCalibration>(module, "RankCalibration")
      .def(nb::init<double, double, double>(), "log_sharpness"_a, "miss_logit"_a, "tail_logit"_a)
      .def("chances", &RankCalibration::chances, "scores"_a)
      .def("learn", &RankCalibration::learn, "scores"_a, "picked"_a.none());

  nb::class_<ListedTree>(module, "BestFirstTree")
      .def(
          "__init__",
          [](ListedTree* self, nb::handle budget, std::vector<double> child_shares, bool only_best) {
            new (self) ListedTree(budget_of(budget), std::move(child_shares), only_best);
          },
          "budget"_a, "child_shares"_a, "only_best"_a = false)
      .def_ro("tokens", &ListedTree::tokens)
      .def_ro("parents", &ListedTree::parents)
      .def_ro("scores", &ListedTree::scores)
      .def(
          "width", [](const ListedTree& self, int) { return self.width(); }, "node"_a)
      .def("add_children", &add_children, "node"_a, "tokens"_a, "chances"_a, "leaves"_a)
      .def("frontier", &ListedTree::frontier)
      .def("best_to_expand", &ListedTree::best_to_expand, "offers"_a);

  nb::class_<UnionScorer>(module, "UnionScorer")
      .def(nb::init<const std::vector<std::string>&>(), "trusted"_a = std::vector<std::string>());

  nb::class_<Union>(module, "Union")
      .def("__init__", &unite, "drafts"_a, "scorer"_a, "favoured"_a)
      .def("nodes",
           [](const Union& self) {
             return nb::make_tuple(self.tree.tokens, self.tree.parents, self.tree.scores, self.credited);
           })
      .def("learn", &Union::learn, "text"_a);
}
