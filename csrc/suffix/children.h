// The nodes of a suffix tree, and the lists of children that hold them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "../runtime/memory.h"

namespace forerun::suffix {

using Token = int32_t;

// A node lives inside its parent's list, so a step down the tree touches one place in memory.
// It stands for the `depth` tokens of text `text` from `start` on.
//
// A leaf's occurrences all lie in one text. Where texts end at a node that is not such a leaf, the
// node has an *ending* for each: a child with the text's number as its token and a negative count.
// So when a text is removed, any child can supply another occurrence of its parent.
struct Node {
  Token token;    // the first on the edge from its parent
  int32_t count;  // of occurrences
  int32_t depth, text, start;
  uint32_t size : 27, order : 5;  // it has `size` children, and room for 2^order
  Node* children;                 // by falling count

  bool is_ending() const { return count < 0; }
};

// Allocates lists of children and keeps them sorted. A long list is followed by a hash table of its places.
class Children {
 public:
  size_t bytes() const { return bytes_in_use_; }

  static Node* find(const Node& parent, Token token, bool ending = false) {
    auto matches = [&](const Node& child) { return child.token == token && child.is_ending() == ending; };
    if (!has_table(parent)) {
      Node *end = parent.children + parent.size, *child = std::find_if(parent.children, end, matches);
      return child == end ? nullptr : child;
    }
    for (uint32_t slot = home(parent, token); table(parent)[slot]; slot = next(parent, slot))
      if (Node& child = parent.children[table(parent)[slot] - 1]; matches(child)) return &child;
    return nullptr;
  }

  void add(Node& parent, const Node& child) {
    if (!parent.children) resize(parent, 1);
    else if (parent.size == 1u << parent.order) resize(parent, parent.order + 1);
    parent.children[parent.size++] = child;
    if (has_table(parent)) enter(parent, parent.size - 1);
    settle(parent, parent.children + parent.size - 1);
  }

  void erase(Node& parent, Node* child) {
    child->count = INT32_MIN;
    settle(parent, child);
    if (has_table(parent)) strike(parent, parent.size - 1);
    --parent.size;
    if (parent.order > 1 && parent.size <= 1u << (parent.order - 2)) resize(parent, parent.order - 1);
  }

  void drop(Node& parent) {
    if (parent.children) give_back(parent.children, parent.order);
    parent.children = nullptr, parent.size = 0;
  }

  // Moves a child whose count has changed to its place, by one swap for each run of equal counts that it passes.
  static Node* settle(Node& parent, Node* child) {
    Node *first = parent.children, *end = first + parent.size;
    // In a short list it passes its equals too, so that the latest wins a tie.
    const int32_t passes_below = child->count + (child->count > 0 && !has_table(parent));
    while (child != first && child[-1].count < passes_below) {
      const int32_t run = child[-1].count;
      child = trade(parent, child, std::partition_point(first, child, [&](const Node& n) { return n.count > run; }));
    }
    while (child + 1 != end && child[1].count > child->count) {
      const int32_t run = child[1].count;
      child = trade(parent, child, std::partition_point(child + 1, end, [&](const Node& n) { return n.count >= run; }) - 1);
    }
    return child;
  }

 private:
  static constexpr int kTableOrder = 4, kOrders = 28;

  static bool has_table(const Node& parent) { return parent.children && parent.order >= kTableOrder; }
  // Twice as many slots as children. Each holds a place plus one, or zero.
  static uint32_t* table(const Node& parent) { return reinterpret_cast<uint32_t*>(parent.children + (size_t(1) << parent.order)); }
  static uint32_t home(const Node& parent, Token token) { return uint32_t(token) * 0x9e3779b1u >> (31 - parent.order); }
  static uint32_t next(const Node& parent, uint32_t slot) { return (slot + 1) & ((2u << parent.order) - 1); }
  static size_t list_bytes(int order) { return (sizeof(Node) + (order >= kTableOrder ? 2 * sizeof(uint32_t) : 0)) << order; }

  static uint32_t slot_holding(const Node& parent, size_t place, uint32_t value) {
    uint32_t slot = home(parent, parent.children[place].token);
    while (table(parent)[slot] != value) slot = next(parent, slot);
    return slot;
  }
  static uint32_t slot_of(const Node& parent, size_t place) { return slot_holding(parent, place, uint32_t(place) + 1); }
  static void enter(Node& parent, uint32_t place) { table(parent)[slot_holding(parent, place, 0)] = place + 1; }

  // Entries that probed past the struck one are entered again.
  static void strike(Node& parent, uint32_t place) {
    uint32_t slot = slot_of(parent, place);
    table(parent)[slot] = 0;
    while (const uint32_t held = table(parent)[slot = next(parent, slot)]) {
      table(parent)[slot] = 0;
      enter(parent, held - 1);
    }
  }

  static Node* trade(Node& parent, Node* from, Node* to) {
    if (has_table(parent))
      std::swap(table(parent)[slot_of(parent, from - parent.children)], table(parent)[slot_of(parent, to - parent.children)]);
    std::swap(*from, *to);
    return to;
  }

  void resize(Node& parent, int order) {
    if (order >= kOrders - 1) throw std::bad_alloc();
    Node* list = take(order);
    if (parent.children) {
      std::copy_n(parent.children, size_t(parent.size), list);
      give_back(parent.children, parent.order);
    }
    parent.children = list, parent.order = order;
    if (!has_table(parent)) return;
    std::fill_n(table(parent), size_t(2) << order, 0);
    for (uint32_t place = 0; place < parent.size; ++place) enter(parent, place);
  }

  Node* take(int order) {
    const size_t bytes = list_bytes(order);
    Node* list = spare_[order];
    if (list) {
      spare_[order] = list->children;
    } else {
      if (bytes > left_) {
        // A small tree stays small, and a large one gets huge pages, since its reads are all over memory.
#if defined(FORERUN_SANITIZE)
        const size_t size = bytes;
#else
        const size_t size = std::max(bytes, std::clamp<size_t>(bytes_in_use_ / 2, 16 << 10, 32 << 20));
#endif
        blocks_.push_back(size >= (2 << 20) ? map_memory(size) : heap_memory(size));
        unused_ = blocks_.back().get(), left_ = size;
      }
      list = reinterpret_cast<Node*>(unused_);
      unused_ += bytes, left_ -= bytes;
    }
    bytes_in_use_ += bytes;
    return list;
  }

  void give_back(Node* list, int order) {
    list->children = spare_[order];
    spare_[order] = list;
    bytes_in_use_ -= list_bytes(order);
  }

  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::byte* unused_ = nullptr;
  size_t left_ = 0, bytes_in_use_ = 0;
  Node* spare_[kOrders] = {};
};

}  // namespace forerun::suffix
