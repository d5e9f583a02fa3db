#pragma once

#include "children.h"

namespace forerun::suffix {

// Counts every run of up to `max_depth` tokens in a set of texts that grow and are removed.
//
// A suffix enters the tree once, when its first `max_depth` tokens are known or its text is closed.
// An append is then one walk down the tree, and not a step for each of `max_depth` suffixes. The
// last few suffixes of an open text are *pending*, and a search reads them from the text itself.
class Tree {
 public:
  struct Text {
    std::vector<Token> tokens;
    int indexed = 0;  // suffixes that start before this are in the tree
    enum { absent, open, closed } state = absent;
  };

  explicit Tree(int max_depth);
  Tree(const Tree&) = delete;

  int open();  // a new, empty text; returns its id
  void append(int text, const Token* tokens, size_t count);
  void close(int text);
  void remove(int text);

  // The highest node whose tokens begin with these, or null. Pending suffixes are not looked at.
  const Node* locate(const Token* tokens, int count) const;
  const Token* tokens_of(const Node& node) const { return texts_[node.text].tokens.data() + node.start; }
  const Text& text(int id) const { return texts_[id]; }
  const std::vector<int>& open_texts() const { return open_; }
  int max_depth() const { return max_depth_; }
  size_t bytes() const { return children_.bytes() + text_bytes_; }

 private:
  Text& checked(int text, bool must_be_open);
  int length_of(const Text& text, int start) const { return std::min(max_depth_, int(text.tokens.size()) - start); }
  void insert(int text, int start);
  void erase(int text, int start);

  const int max_depth_;
  Node root_{};
  ChildLists children_;
  std::vector<Text> texts_;
  std::vector<int> open_, free_ids_;
  std::vector<Node*> path_;
  size_t text_bytes_ = 0, tokens_ = 0;
};

}  // namespace forerun::suffix
