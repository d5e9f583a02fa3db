#pragma once

#include "tree.h"

namespace forerun::suffix {

// SuffixDecoding's settings; `SuffixDecodingCache.speculate` describes them.
struct Limits {
  int max_tokens;
  float factor, offset, min_chance;
  bool branch;
};

struct Guess {
  std::vector<Token> tokens;
  std::vector<int32_t> parents;
  std::vector<float> chances;  // each the product of frequencies along its path
  float score = 0;             // their sum
  int match_length = 0;
};

// The best-scoring draft over all suffixes of the context. A tie goes to the longer match.
Guess speculate(const Tree& tree, const Token* context, size_t length, const Limits& limits);

}  // namespace forerun::suffix
