#include "tree.h"

#include "../runtime/require.h"

namespace forerun::suffix {

Tree::Tree(int max_depth) : max_depth_(max_depth) { require(max_depth >= 1, "max_tree_depth must be at least 1"); }

Tree::Text& Tree::checked(int text, bool must_be_open) {
  require(text >= 0 && size_t(text) < texts_.size() && texts_[text].state != Text::absent, "there is no such text");
  require(!must_be_open || texts_[text].state == Text::open, "the text is closed");
  return texts_[text];
}

int Tree::open() {
  if (vacant_.empty()) {
    texts_.emplace_back();
    vacant_.push_back(int(texts_.size()) - 1);
  }
  open_.push_back(vacant_.back());
  vacant_.pop_back();
  texts_[open_.back()].state = Text::open;
  text_bytes_ += sizeof(Text);
  return open_.back();
}

void Tree::append(int number, const Token* tokens, size_t count) {
  Text& text = checked(number, true);
  require(count < INT32_MAX - tokens_, "the index is full; it holds up to 2^31 tokens");
  text.tokens.insert(text.tokens.end(), tokens, tokens + count);
  tokens_ += count, text_bytes_ += count * sizeof(Token);
  for (; int(text.tokens.size()) - text.indexed >= max_depth_; ++text.indexed) insert(number, text.indexed);
}

void Tree::close(int number) {
  Text& text = checked(number, true);
  for (; text.indexed < int(text.tokens.size()); ++text.indexed) insert(number, text.indexed);
  text.tokens.shrink_to_fit();
  text.state = Text::closed;
  open_.erase(std::find(open_.begin(), open_.end(), number));
}

void Tree::remove(int number) {
  Text& text = checked(number, false);
  while (text.indexed > 0) erase(number, --text.indexed);
  if (text.state == Text::open) open_.erase(std::find(open_.begin(), open_.end(), number));
  tokens_ -= text.tokens.size(), text_bytes_ -= sizeof(Text) + text.tokens.size() * sizeof(Token);
  text = Text{};
  vacant_.push_back(number);
}

// Long edges are taken on trust, and checked together at the end with one read of a text.
const Node* Tree::locate(const Token* tokens, int count) const {
  const Node* node = &root_;
  bool skipped = false;
  while (node->depth < count) {
    const int depth = node->depth;
    if (!(node = Children::find(*node, tokens[depth]))) return nullptr;
    skipped |= std::min(node->depth, count) > depth + 1;
  }
  return !skipped || std::equal(tokens, tokens + count, tokens_of(*node)) ? node : nullptr;
}

void Tree::insert(int text, int start) {
  const Token* tokens = texts_[text].tokens.data() + start;
  const int length = length_of(texts_[text], start);
  Node* node = &root_;
  for (;;) {
    const bool is_leaf = !node->children && node != &root_, ends = node->depth == length;
    if (is_leaf && ends && node->text == text) return;
    if (is_leaf) children_.add(*node, {node->text, 1 - node->count, node->depth, node->text, node->start, 0, 0, nullptr});

    const Token token = ends ? text : tokens[node->depth];
    Node* child = Children::find(*node, token, ends);
    if (!child) return children_.add(*node, {token, ends ? -1 : 1, length, text, start, 0, 0, nullptr});
    if (ends) {
      --child->count;
      Children::settle(*node, child);
      return;
    }
    if (int shared = node->depth + 1; shared < child->depth) {
      const Token* label = tokens_of(*child);
      while (shared < std::min(child->depth, length) && label[shared] == tokens[shared]) ++shared;
      if (shared < child->depth) {
        Node upper{child->token, child->count, shared, child->text, child->start, 0, 0, nullptr}, lower = *child;
        lower.token = label[shared];
        children_.add(upper, lower);
        *child = upper;
      }
    }
    ++child->count;
    node = Children::settle(*node, child);
  }
}

void Tree::erase(int text, int start) {
  const Token* tokens = texts_[text].tokens.data() + start;
  const int length = length_of(texts_[text], start);
  path_.assign(1, &root_);
  for (Node* node = &root_; node->children; path_.push_back(node))
    node = node->depth == length ? Children::find(*node, text, true) : Children::find(*node, tokens[node->depth]);

  // From the bottom up, since mending a list moves the nodes in it.
  for (size_t level = path_.size() - 1; level > 0; --level) {
    Node &node = *path_[level], &parent = *path_[level - 1];
    if (node.size == 1) {  // it no longer branches, so it becomes its child
      const Node only = node.children[0];
      children_.drop(node);
      node = {node.token, node.count, only.depth, only.text, only.start, only.size, only.order, only.children};
    } else if (node.children && node.text == text) {
      node.text = node.children[0].text, node.start = node.children[0].start;
    }
    node.count += node.is_ending() ? 1 : -1;
    if (node.count == 0) children_.erase(parent, &node);
    else Children::settle(parent, &node);
  }
  if (root_.size == 0) children_.drop(root_);
}

}  // namespace forerun::suffix
