// A mixture of experts. Each row chooses by its own logits, with no limit on an expert's load, and adds up
// its experts in the order of their ids. So the rows beside it change nothing.
#include <cmath>
#include <numeric>

#include "program.h"

namespace forerun {
namespace {

struct Choice {
  int expert;
  float weight;
  int visit;  // its place among all choices, which are sorted by expert and then by row
};

class Router {
 public:
  Router(const Kernels& kernels, const Experts& experts)
      : kernels_(kernels),
        experts_(experts),
        scores_(experts.routing.experts),
        ranked_(scores_.size()),
        best_(scores_.size()),
        group_scores_(experts.routing.groups),
        ids_(scores_.size()) {}

  // Fills in a row's choices. Logits that are not finite give weights of NaN, so that the fault shows.
  void choose(const float* logits, Choice* choices) {
    const Routing& routing = experts_.routing;
    const int count = routing.experts;
    const float max_logit = kernels_.row_max(logits, count);
    for (int i = 0; i < routing.chosen; ++i) choices[i] = {i, NAN, 0};
    if (!std::isfinite(max_logit)) return;
    float total = 1;
    if (routing.is_sigmoid) kernels_.gated_activation(Activation::sigmoid, logits, nullptr, count, scores_.data());
    else total = kernels_.exp_and_sum(logits, count, max_logit, 1, scores_.data());
    std::copy_n(routing.is_sigmoid ? scores_.data() : logits, count, ranked_.data());
    if (experts_.choice_bias) kernels_.add_scaled(experts_.choice_bias->data, 1, count, ranked_.data());
    if (routing.chosen_groups < routing.groups) keep_best_groups();
    if (kernels_.top_k(ranked_.data(), count, routing.chosen, ids_.data(), best_.data()) < routing.chosen) return;
    if (routing.normalise) {
      total = 0;
      for (int i = 0; i < routing.chosen; ++i) total += scores_[ids_[i]];
      total += routing.eps;
    }
    std::sort(ids_.begin(), ids_.begin() + routing.chosen);
    for (int i = 0; i < routing.chosen; ++i) {
      const float own_scale = experts_.scales ? experts_.scales->data[ids_[i]] : 1;
      choices[i] = {ids_[i], scores_[ids_[i]] / total * routing.scale * own_scale, 0};
    }
  }

 private:
  // A group's score is the sum of its best two.
  void keep_best_groups() {
    const Routing& routing = experts_.routing;
    const int size = routing.experts / routing.groups;
    for (int group = 0; group < routing.groups; ++group) {
      const int found = kernels_.top_k(&ranked_[group * size], size, std::min(size, 2), ids_.data(), best_.data());
      group_scores_[group] = std::accumulate(best_.begin(), best_.begin() + found, 0.f);
    }
    const auto kept = ids_.begin() + kernels_.top_k(group_scores_.data(), routing.groups, routing.chosen_groups,
                                                    ids_.data(), best_.data());
    for (int group = 0; group < routing.groups; ++group)
      if (std::find(ids_.begin(), kept, group) == kept) std::fill_n(&ranked_[group * size], size, -INFINITY);
  }

  const Kernels& kernels_;
  const Experts& experts_;
  std::vector<float> scores_, ranked_, best_, group_scores_;
  std::vector<int32_t> ids_;
};

void check(const Experts& experts, const std::shared_ptr<Device>& device, int width) {
  const Routing& routing = experts.routing;
  const int count = routing.experts;
  require(count > 0 && experts.gate_and_up.size() == size_t(count) && experts.down.size() == size_t(count),
          "mix_experts: each expert needs a logit and two matrices");
  require(routing.chosen > 0 && routing.chosen <= count,
          "mix_experts: a row must choose from one to all of the experts");
  require(routing.groups > 0 && count % routing.groups == 0 && routing.chosen_groups <= routing.groups &&
              routing.chosen <= 1LL * routing.chosen_groups * (count / routing.groups),
          "mix_experts: the groups do not fit the experts");
  const int inner = experts.down[0].inputs;
  for (int expert = 0; expert < count; ++expert) {
    const auto &first = experts.gate_and_up[expert], &second = experts.down[expert];
    require(first.device() == device && second.device() == device, "the matrix belongs to another device");
    require(first.inputs == width && first.outputs == 2LL * inner && second.inputs == inner && second.outputs == width,
            "mix_experts: the buffers do not fit the matrices");
  }
  const auto fits = [](const std::optional<Buffer>& one, int rows, int width) {
    return !one || (one->rows == rows && one->width == width);
  };
  require(fits(experts.choice_bias, 1, count) && fits(experts.scales, 1, count) &&
              fits(experts.gate_and_up_bias, count, 2 * inner) && fits(experts.down_bias, count, width),
          "mix_experts: a bias or a scale does not fit the experts");
}

}  // namespace

// One loop multiplies by all the first matrices that any row has chosen, and one by all the second.
void Program::mix_experts(Buffer x, Buffer router_logits, Experts experts, Buffer out) {
  require(router_logits.width == experts.routing.experts, "mix_experts: each expert needs a logit and two matrices");
  require(x.width == out.width, "mix_experts: the widths differ");
  check(experts, device_, x.width);
  auto mix = [this, x, router_logits, experts = std::move(experts), out](const Batch&, int rows) {
    const Kernels& kernels = device_->kernels;
    const int count = experts.routing.experts, chosen = experts.routing.chosen, inner = experts.down[0].inputs;
    require(is_dimension(1LL * rows * chosen), "mix_experts: the batch is too large");
    const int visits = rows * chosen;
    std::vector<Choice> choices(visits);
    Router router(kernels, experts);
    for (int row = 0; row < rows; ++row) router.choose(router_logits.row(row), &choices[row * chosen]);

    std::vector<int> starts(count + 1), visitors(visits);  // each expert's first visit, and each visit's row
    for (const Choice& choice : choices) ++starts[choice.expert];
    experts_read_ += count + 1 - int(std::count(starts.begin(), starts.end(), 0));
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int i = visits - 1; i >= 0; --i) visitors[choices[i].visit = --starts[choices[i].expert]] = i / chosen;

    float* memory = device_->expert_scratch.reserve<float>(size_t(visits) * (2 * inner + x.width));
    const Buffer both{memory, visits, 2 * inner, nullptr}, results{both.row(visits), visits, x.width, nullptr};
    const auto add_products = [&](const auto& matrices, const std::optional<Buffer>& biases, const Buffer& to) {
      for (int expert = 0; expert < count; ++expert)
        if (const int load = starts[expert + 1] - starts[expert])
          products_.add(matrices[expert], load, biases ? biases->row(expert) : nullptr, false, to.row(starts[expert]),
                        to.stride);
    };
    add_products(experts.gate_and_up, experts.gate_and_up_bias, both);
    products_.run([&](int visit, Columns) { return x.row(visitors[visit]); });
    add_products(experts.down, experts.down_bias, results);
    const Gate gate{both, experts.activation, {memory, visits, inner, nullptr, both.stride}};  // in place
    products_.run([&](int visit, Columns columns) {
      gate.run(kernels, visit, columns);
      return both.row(visit);
    });
    device_->for_rows(rows, x.width, [&](int row) {
      for (int i = row * chosen; i < (row + 1) * chosen; ++i)
        kernels.add_scaled(results.row(choices[i].visit), choices[i].weight, x.width, out.row(row));
    });
  };
  record({&x, &router_logits, &out}, std::move(mix));
}

}  // namespace forerun
