#pragma once

#include "tree.h"

namespace forerun::suffix {

// SuffixDecoding's parameters; `SuffixDecodingCache.speculate` describes them.
struct SpeculationParams {
  int max_tokens;
  float factor, offset, min_token_prob;
  bool branch;
};

struct Draft {
  std::vector<Token> tokens;
  std::vector<int32_t> parents;
  std::vector<float> probs;  // each the product of frequencies along its path
  float score = 0;           // their sum
  int match_length = 0;
};

// The best-scoring draft over all suffixes of the context. A tie goes to the longer match.
Draft speculate(const Tree& tree, const Token* context, size_t length, const SpeculationParams& params);

}  // namespace forerun::suffix
