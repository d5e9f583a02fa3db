// Two small models that learn, while decoding, the chance that a draft token is accepted.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "runtime/require.h"

namespace forerun::search {

constexpr size_t kCandidates = 8;  // ranked at each node
constexpr double kSurest = 0.995;

inline double logit(double chance) {
  chance = std::clamp(chance, 1 - kSurest, kSurest);
  return std::log(chance / (1 - chance));
}

// Online logistic regression on whatever a drafter knows about a token.
class Logistic {
 public:
  explicit Logistic(std::vector<double> weights) : weights_(std::move(weights)) {}

  double chance(const std::vector<double>& features) const {
    require(features.size() == weights_.size(), "each weight needs one feature");
    return kSurest / (1 + std::exp(std::min(-dot(weights_, features), 30.0)));
  }

  void learn(const std::vector<double>& features, bool accepted) {
    // Dividing by the features' size keeps one extreme example from undoing the rest.
    const double step = kRate * (accepted - chance(features)) / std::sqrt(1 + dot(features, features));
    for (size_t i = 0; i < weights_.size(); ++i) weights_[i] += step * features[i];
  }

 private:
  static constexpr double kRate = 0.08;

  static double dot(const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  std::vector<double> weights_;
};

// For a ranking of tokens: a softmax over the candidates' margins, with two more outcomes, in which the target picks
// none of them. One is a surprise. The other is the long tail, which weighs as much as some number of the last
// candidate. The margins include the shared noise, so what is left uncertain is only how far the two models' logits
// differ. That makes one calibration serve every temperature.
class RankCalibration {
 public:
  RankCalibration(double log_sharpness, double miss_logit, double tail_logit)
      : log_sharpness_(log_sharpness), miss_logit_(miss_logit), tail_logit_(tail_logit) {}

  // `scores` are sorted, best first.
  std::vector<double> chances(const std::vector<double>& scores) const {
    std::vector<double> all = outcomes(scores);
    all.resize(scores.size());
    return all;
  }

  // One gradient step on the log-likelihood of the target's pick, which is a candidate's rank or none.
  void learn(const std::vector<double>& scores, std::optional<size_t> picked) {
    const size_t count = scores.size();
    require(!picked || *picked < count, "no such candidate");
    const std::vector<double> chances = outcomes(scores);
    const double surprise = picked ? -1 : 1 / (chances[count] + chances[count + 1]) - 1;
    const double miss_error = surprise * chances[count], tail_error = surprise * chances[count + 1];
    double gradient = count ? tail_error * (scores[std::min(count, kCandidates) - 1] - scores[0]) : 0;
    for (size_t rank = 0; rank < count; ++rank)
      gradient += ((picked == rank) - chances[rank]) * (scores[rank] - scores[0]);
    log_sharpness_ = clamp(log_sharpness_ + kRate * clamp(gradient * std::exp(log_sharpness_), 5) / 2, 3);
    miss_logit_ = clamp(miss_logit_ + 5 * kRate * miss_error, 5);
    tail_logit_ = clamp(tail_logit_ + 5 * kRate * tail_error, 5);
  }

 private:
  static constexpr double kRate = 0.02;

  static double clamp(double value, double size) { return std::fmax(-size, std::fmin(value, size)); }

  std::vector<double> outcomes(const std::vector<double>& scores) const {
    const double sharpness = std::exp(log_sharpness_);
    std::vector<double> weights;
    for (double score : scores) weights.push_back(std::exp(sharpness * (score - scores[0])));
    const double last =
        weights.size() >= kCandidates ? weights[kCandidates - 1] : 0;  // with fewer, the rest are ruled out
    weights.insert(weights.end(), {std::exp(miss_logit_), std::exp(tail_logit_) * last});
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double& weight : weights) weight /= total;
    return weights;
  }

  double log_sharpness_, miss_logit_, tail_logit_;
};

}  // namespace forerun::search
