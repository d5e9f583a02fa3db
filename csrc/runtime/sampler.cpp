#include "sampler.h"

#include <cfloat>
#include <cmath>

#include "elementary.h"
#include "require.h"

namespace forerun {
namespace {

Ranking top_k(const Kernels& kernels, const float* scores, int vocabulary, int count) {
  count = std::min(count, vocabulary);
  Ranking best{std::vector<int32_t>(count), std::vector<float>(count)};
  const int found = count ? kernels.top_k(scores, vocabulary, count, best.first.data(), best.second.data()) : 0;
  best.first.resize(found);
  best.second.resize(found);
  return best;
}

// Ids beyond this row are skipped, because a draft model's output may be shorter than the target's.
void apply_penalties(float* scores, int vocabulary, const SamplingRule& rule) {
  for (int32_t id : rule.repeated)
    if (id >= 0 && id < vocabulary)
      scores[id] = scores[id] > 0 ? scores[id] / rule.repetition_penalty : scores[id] * rule.repetition_penalty;
  for (size_t i = 0; i < rule.offsets.size(); ++i)
    if (const int32_t id = rule.offset_ids[i]; id >= 0 && id < vocabulary) scores[id] += rule.offsets[i];
}

void apply_bitmask(float* scores, int vocabulary, const std::vector<uint32_t>& allowed) {
  for (int first = 0; first < vocabulary; first += 32) {
    const uint32_t word = size_t(first / 32) < allowed.size() ? allowed[first / 32] : 0;
    for (int bit = 0; bit < std::min(32, vocabulary - first); ++bit)
      scores[first + bit] = word >> bit & 1 ? scores[first + bit] : -INFINITY;
  }
}

// The same two steps, for a row that has only these tokens. `spread` is scratch for a whole row.
void restrict_some(float* scores, const int32_t* tokens, int count, float* spread, int vocabulary,
                   const SamplingRule& rule) {
  if (!rule.repeated.empty() || !rule.offsets.empty()) {
    for (int i = 0; i < count; ++i) spread[tokens[i]] = scores[i];
    apply_penalties(spread, vocabulary, rule);
    for (int i = 0; i < count; ++i) scores[i] = spread[tokens[i]];
  }
  if (rule.allowed.empty()) return;
  for (int i = 0; i < count; ++i)
    if (const size_t word = tokens[i] / 32; word >= rule.allowed.size() || !(rule.allowed[word] >> tokens[i] % 32 & 1))
      scores[i] = -INFINITY;
}

// Finite, so that the best token gets exp(0 * this) = 1, and not NaN.
float inverse_temperature(const SamplingRule& rule) {
  return rule.temperature > 0 ? std::min(1 / rule.temperature, FLT_MAX) : FLT_MAX;
}

// Top-k, top-p and min-p, in transformers' order. Each keeps the tokens above some threshold.
void apply_filters(const Kernels& kernels, float* scores, float* weights, int vocabulary, float max_logit,
                   const SamplingRule& rule) {
  if (rule.top_k > 0 && rule.top_k < vocabulary)
    kernels.mask_below(scores, vocabulary,
                       kernels.find_threshold(scores, nullptr, vocabulary, max_logit, float(rule.top_k)));
  if (rule.top_p < 1) {
    const float total = kernels.exp_and_sum(scores, vocabulary, max_logit, inverse_temperature(rule), weights);
    kernels.mask_below(scores, vocabulary,
                       kernels.find_threshold(scores, weights, vocabulary, max_logit, rule.top_p * total));
  }
  if (rule.min_p > 0)
    kernels.mask_below(scores, vocabulary, max_logit + rule.temperature * float(elementary::log(rule.min_p)));
}

// Returns the highest of the tokens, or 0 if the row is whole.
int check_rule_and_tokens(const SamplingRule& rule, const int32_t* tokens, int vocabulary) {
  require(rule.temperature >= 0 && rule.top_p >= 0 && rule.min_p <= 1, "the sampling rule is out of range");
  require(rule.offset_ids.size() == rule.offsets.size(), "the offsets and their ids differ in length");
  uint32_t last = 0;
  for (int i = 0; tokens && i < vocabulary; ++i) last = std::max(last, uint32_t(tokens[i]));
  require(last < uint32_t(kMaxDimension), "a token id is out of range");
  return int(last);
}

bool changes_nothing(const SamplingRule& rule) {
  return rule.temperature == 0 && rule.repeated.empty() && rule.offsets.empty() && rule.allowed.empty();
}

// The logits after the penalties and the filters, in the device's scratch memory. Null if no token is left.
float* process_logits(Device& device, const float* logits, const int32_t* tokens, int vocabulary,
                      const SamplingRule& rule, float& max_logit) {
  const int last = check_rule_and_tokens(rule, tokens, vocabulary);
  float* scores = device.scratch.reserve<float>(size_t(vocabulary) + std::max(vocabulary, last + 1));
  std::copy_n(logits, vocabulary, scores);
  if (tokens) {
    restrict_some(scores, tokens, vocabulary, scores + vocabulary, last + 1, rule);
  } else {
    apply_penalties(scores, vocabulary, rule);
    if (!rule.allowed.empty()) apply_bitmask(scores, vocabulary, rule.allowed);
  }
  max_logit = device.kernels.row_max(scores, vocabulary);
  if (!std::isfinite(max_logit)) return nullptr;
  if (rule.temperature > 0) apply_filters(device.kernels, scores, scores + vocabulary, vocabulary, max_logit, rule);
  return scores;
}

}  // namespace

Ranking rank(Device& device, const float* logits, int vocabulary, const SamplingRule& rule, int count,
             const int32_t* tokens) {
  require(count >= 0, "the count is negative");
  const DeviceLock lock(device);
  if (changes_nothing(rule)) {
    check_rule_and_tokens(rule, tokens, vocabulary);
    if (!std::isfinite(device.kernels.row_max(logits, vocabulary))) return {};
  } else {
    float max_logit;
    float* scores = process_logits(device, logits, tokens, vocabulary, rule, max_logit);
    if (!scores) return {};
    if (rule.temperature > 0)
      device.kernels.add_gumbel_noise(scores, tokens, vocabulary, max_logit, rule.temperature, rule.key, rule.index);
    logits = scores;
  }
  Ranking best = top_k(device.kernels, logits, vocabulary, count);
  for (int32_t& id : best.first) id = tokens ? tokens[id] : id;
  return best;
}

bool weigh(Device& device, const float* logits, int vocabulary, const SamplingRule& rule, float* out) {
  const DeviceLock lock(device);
  float max_logit;
  const float* scores = process_logits(device, logits, nullptr, vocabulary, rule, max_logit);
  if (scores) device.kernels.exp_and_sum(scores, vocabulary, max_logit, inverse_temperature(rule), out);
  return scores;
}

std::vector<float> noise(Device& device, uint64_t key, uint32_t index, const std::vector<int32_t>& tokens) {
  std::vector<float> values(tokens.size());
  const DeviceLock lock(device);
  device.kernels.add_gumbel_noise(values.data(), tokens.data(), int(tokens.size()), 0, 1, key, index);
  return values;
}

std::pair<float, Ranking> log_probabilities(Device& device, const float* logits, int vocabulary, int token, int count) {
  require(count >= 0, "the count is negative");
  require(token >= 0 && token < vocabulary, "the token id is outside the vocabulary");
  const DeviceLock lock(device);
  const Kernels& kernels = device.kernels;
  const float max_logit = kernels.row_max(logits, vocabulary);
  const float log_total = float(elementary::log(
      kernels.exp_and_sum(logits, vocabulary, max_logit, 1, device.scratch.reserve<float>(vocabulary))));
  Ranking best = top_k(kernels, logits, vocabulary, count);
  for (float& value : best.second) value = value - max_logit - log_total;
  return {logits[token] - max_logit - log_total, std::move(best)};
}

}  // namespace forerun
