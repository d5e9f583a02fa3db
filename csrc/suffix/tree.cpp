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
  if (free_ids_.empty()) {
    texts_.emplace_back();
    free_ids_.push_back(int(texts_.size()) - 1);
  }
  open_.push_back(free_ids_.back());
  free_ids_.pop_back();
  texts_[open_.back()].state = Text::open;
  text_bytes_ += sizeof(Text);
  return open_.back();
}

void Tree::append(int id, const Token* tokens, size_t count) {
  Text& text = checked(id, true);
  require(count < INT32_MAX - tokens_, "the index is full; it holds up to 2^31 tokens");
  text.tokens.insert(text.tokens.end(), tokens, tokens + count);
  tokens_ += count;
  text_bytes_ += count * sizeof(Token);
  for (; int(text.tokens.size()) - text.indexed >= max_depth_; ++text.indexed) insert(id, text.indexed);
}

void Tree::close(int id) {
  Text& text = checked(id, true);
  for (; text.indexed < int(text.tokens.size()); ++text.indexed) insert(id, text.indexed);
  text.tokens.shrink_to_fit();
  text.state = Text::closed;
  open_.erase(std::find(open_.begin(), open_.end(), id));
}

void Tree::remove(int id) {
  Text& text = checked(id, false);
  while (text.indexed > 0) erase(id, --text.indexed);
  if (text.state == Text::open) open_.erase(std::find(open_.begin(), open_.end(), id));
  tokens_ -= text.tokens.size();
  text_bytes_ -= sizeof(Text) + text.tokens.size() * sizeof(Token);
  text = Text{};
  free_ids_.push_back(id);
}

// Long edges are skipped, and compared together at the end with one read of a text.
const Node* Tree::locate(const Token* tokens, int count) const {
  const Node* node = &root_;
  bool skipped = false;
  while (node->depth < count) {
    const int depth = node->depth;
    if (!(node = ChildLists::find(*node, tokens[depth]))) return nullptr;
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
    if (is_leaf)
      children_.add(*node, {node->text, 1 - node->count, node->depth, node->text, node->start, 0, 0, nullptr});

    const Token token = ends ? text : tokens[node->depth];
    Node* child = ChildLists::find(*node, token, ends);
    if (!child) return children_.add(*node, {token, ends ? -1 : 1, length, text, start, 0, 0, nullptr});
    if (ends) {
      --child->count;
      ChildLists::reposition(*node, child);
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
    node = ChildLists::reposition(*node, child);
  }
}

void Tree::erase(int text, int start) {
  const Token* tokens = texts_[text].tokens.data() + start;
  const int length = length_of(texts_[text], start);
  path_.assign(1, &root_);
  for (Node* node = &root_; node->children; path_.push_back(node))
    node = node->depth == length ? ChildLists::find(*node, text, true) : ChildLists::find(*node, tokens[node->depth]);

  // From the bottom up, since updating a list moves the nodes in it.
  for (size_t level = path_.size() - 1; level > 0; --level) {
    Node &node = *path_[level], &parent = *path_[level - 1];
    if (node.size == 1) {  // it no longer branches, so it becomes its child
      const Node only = node.children[0];
      children_.clear(node);
      node = {node.token, node.count, only.depth, only.text, only.start, only.size, only.log_capacity, only.children};
    } else if (node.children && node.text == text) {
      node.text = node.children[0].text;
      node.start = node.children[0].start;
    }
    node.count += node.is_end_marker() ? 1 : -1;
    if (node.count == 0) children_.erase(parent, &node);
    else ChildLists::reposition(parent, &node);
  }
  if (root_.size == 0) children_.clear(root_);
}

}  // namespace forerun::suffix
