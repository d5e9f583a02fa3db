#include "sampler.h"

#include <cfloat>
#include <cmath>

#include "require.h"

namespace forerun {
namespace {

Ranking top(const Kernels& kernels, const float* scores, int vocabulary, int count) {
  count = std::min(count, vocabulary);
  Ranking best{std::vector<int32_t>(count), std::vector<float>(count)};
  const int found = count ? kernels.top(scores, vocabulary, count, best.first.data(), best.second.data()) : 0;
  best.first.resize(found), best.second.resize(found);
  return best;
}

// Ids beyond this row are skipped, because a draft model's output may be shorter than the target's.
void penalise(float* scores, int vocabulary, const Rule& rule) {
  for (int32_t id : rule.repeated)
    if (id >= 0 && id < vocabulary)
      scores[id] = scores[id] > 0 ? scores[id] / rule.repetition_penalty : scores[id] * rule.repetition_penalty;
  for (size_t i = 0; i < rule.offsets.size(); ++i)
    if (const int32_t id = rule.offset_ids[i]; id >= 0 && id < vocabulary) scores[id] += rule.offsets[i];
}

void mask(float* scores, int vocabulary, const std::vector<uint32_t>& allowed) {
  for (int first = 0; first < vocabulary; first += 32) {
    const uint32_t word = size_t(first / 32) < allowed.size() ? allowed[first / 32] : 0;
    for (int bit = 0; bit < std::min(32, vocabulary - first); ++bit)
      scores[first + bit] = word >> bit & 1 ? scores[first + bit] : -INFINITY;
  }
}

// Finite, so that the best token, at a margin of 0, keeps a weight of 1.
float coldness(const Rule& rule) { return rule.temperature > 0 ? std::min(1 / rule.temperature, FLT_MAX) : FLT_MAX; }

// Top-k, top-p and min-p, in transformers' order. Each keeps the tokens above some cutoff.
void filter(const Kernels& kernels, float* scores, float* weights, int vocabulary, float peak, const Rule& rule) {
  if (rule.top_k > 0 && rule.top_k < vocabulary)
    kernels.drop_below(scores, vocabulary, kernels.cutoff(scores, nullptr, vocabulary, peak, float(rule.top_k)));
  if (rule.top_p < 1) {
    const float total = kernels.exponentials(scores, vocabulary, peak, coldness(rule), weights);
    kernels.drop_below(scores, vocabulary, kernels.cutoff(scores, weights, vocabulary, peak, rule.top_p * total));
  }
  if (rule.min_p > 0) kernels.drop_below(scores, vocabulary, peak + rule.temperature * std::log(rule.min_p));
}

// The logits after the penalties and the filters, in the device's scratch memory. Null if no token is left.
float* process(Device& device, const float* logits, int vocabulary, const Rule& rule, float& peak) {
  require(rule.temperature >= 0 && rule.top_p >= 0 && rule.min_p <= 1, "the sampling rule is out of range");
  require(rule.offset_ids.size() == rule.offsets.size(), "the offsets and their ids differ in length");
  float* scores = device.scratch.reserve<float>(2 * size_t(vocabulary));
  std::copy_n(logits, vocabulary, scores);
  penalise(scores, vocabulary, rule);
  if (!rule.allowed.empty()) mask(scores, vocabulary, rule.allowed);
  peak = device.kernels.peak(scores, vocabulary);
  if (!std::isfinite(peak)) return nullptr;
  if (rule.temperature > 0) filter(device.kernels, scores, scores + vocabulary, vocabulary, peak, rule);
  return scores;
}

}  // namespace

Ranking rank(Device& device, const float* logits, int vocabulary, const Rule& rule, int count) {
  require(count >= 0, "the count is negative");
  const Turn turn(device);
  float peak;
  float* scores = process(device, logits, vocabulary, rule, peak);
  if (!scores) return {};
  if (rule.temperature > 0) device.kernels.add_noise(scores, 0, vocabulary, peak, rule.temperature, rule.key, rule.index);
  return top(device.kernels, scores, vocabulary, count);
}

bool weigh(Device& device, const float* logits, int vocabulary, const Rule& rule, float* out) {
  const Turn turn(device);
  float peak;
  const float* scores = process(device, logits, vocabulary, rule, peak);
  if (scores) device.kernels.exponentials(scores, vocabulary, peak, coldness(rule), out);
  return scores;
}

std::vector<float> noise(Device& device, uint64_t key, uint32_t index, const std::vector<uint32_t>& tokens) {
  std::vector<float> values(tokens.size());
  const Turn turn(device);
  for (size_t i = 0; i < tokens.size(); ++i) device.kernels.add_noise(&values[i], tokens[i], 1, 0, 1, key, index);
  return values;
}

std::pair<float, Ranking> log_probabilities(Device& device, const float* logits, int vocabulary, int token, int count) {
  require(count >= 0, "the count is negative");
  require(token >= 0 && token < vocabulary, "the token id is outside the vocabulary");
  const Turn turn(device);
  const Kernels& kernels = device.kernels;
  const float peak = kernels.peak(logits, vocabulary);
  const float log_total = std::log(kernels.exponentials(logits, vocabulary, peak, 1, device.scratch.reserve<float>(vocabulary)));
  Ranking best = top(kernels, logits, vocabulary, count);
  for (float& value : best.second) value = value - peak - log_total;
  return {logits[token] - peak - log_total, std::move(best)};
}

}  // namespace forerun
