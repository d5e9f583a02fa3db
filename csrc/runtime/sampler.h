#pragma once

#include <utility>

#include "device.h"

namespace forerun {

// How one position's logits become a token. Python's `SamplingRule` describes the fields.
struct SamplingRule {
  float temperature;
  int top_k;
  float top_p, min_p;
  uint64_t key;
  uint32_t index;
  float repetition_penalty;
  std::vector<int32_t> repeated;
  std::vector<int32_t> offset_ids;
  std::vector<float> offsets;
  std::vector<uint32_t> allowed;
};

using Ranking = std::pair<std::vector<int32_t>, std::vector<float>>;

// The best `count` tokens under the rule and their scores. Empty if no token can be chosen.
// `tokens` names the token of each logit, if the row has only some.
Ranking rank(Device& device, const float* logits, int vocabulary, const SamplingRule& rule, int count,
             const int32_t* tokens = nullptr);

// Writes weights in proportion to the probability that `rank` picks each token. False if it would pick none.
bool weigh(Device& device, const float* logits, int vocabulary, const SamplingRule& rule, float* out);

// The Gumbel noise that `rank` gives these tokens.
std::vector<float> noise(Device& device, uint64_t key, uint32_t index, const std::vector<int32_t>& tokens);

// The log-probability of `token`, and the `count` likeliest tokens with theirs.
std::pair<float, Ranking> log_probabilities(Device& device, const float* logits, int vocabulary, int token, int count);

}  // namespace forerun
