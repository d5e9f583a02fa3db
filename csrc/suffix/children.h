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
// node has an end marker for each: a child with the text's id as its token and a negative count.
// So when a text is removed, any child can supply another occurrence of its parent.
struct Node {
  Token token;    // the first on the edge from its parent
  int32_t count;  // of occurrences
  int32_t depth, text, start;
  uint32_t size : 27, log_capacity : 5;  // it has `size` children, and room for 2^log_capacity
  Node* children;                        // by descending count

  bool is_end_marker() const { return count < 0; }
};

// Allocates lists of children and keeps them sorted. A long list is followed by a hash table of indices into it.
class ChildLists {
 public:
  size_t bytes() const { return bytes_in_use_; }

  static Node* find(const Node& parent, Token token, bool end_marker = false) {
    auto matches = [&](const Node& child) { return child.token == token && child.is_end_marker() == end_marker; };
    if (!has_table(parent)) {
      Node *end = parent.children + parent.size, *child = std::find_if(parent.children, end, matches);
      return child == end ? nullptr : child;
    }
    for (uint32_t slot = home_slot(parent, token); table(parent)[slot]; slot = next(parent, slot))
      if (Node& child = parent.children[table(parent)[slot] - 1]; matches(child)) return &child;
    return nullptr;
  }

  void add(Node& parent, const Node& child) {
    if (!parent.children) resize(parent, 1);
    else if (parent.size == 1u << parent.log_capacity) resize(parent, parent.log_capacity + 1);
    parent.children[parent.size++] = child;
    if (has_table(parent)) table_insert(parent, parent.size - 1);
    reposition(parent, parent.children + parent.size - 1);
  }

  void erase(Node& parent, Node* child) {
    child->count = INT32_MIN;
    reposition(parent, child);
    if (has_table(parent)) table_erase(parent, parent.size - 1);
    --parent.size;
    if (parent.log_capacity > 1 && parent.size <= 1u << (parent.log_capacity - 2))
      resize(parent, parent.log_capacity - 1);
  }

  void clear(Node& parent) {
    if (parent.children) deallocate(parent.children, parent.log_capacity);
    parent.children = nullptr;
    parent.size = 0;
  }

  // Moves a child whose count has changed to its sorted position, by one swap for each run of equal counts on the way.
  static Node* reposition(Node& parent, Node* child) {
    Node *first = parent.children, *end = first + parent.size;
    // In a short list it passes its equals too, so that the latest wins a tie.
    const int32_t passes_below = child->count + (child->count > 0 && !has_table(parent));
    while (child != first && child[-1].count < passes_below) {
      const int32_t run = child[-1].count;
      child = swap_children(parent, child,
                            std::partition_point(first, child, [&](const Node& n) { return n.count > run; }));
    }
    while (child + 1 != end && child[1].count > child->count) {
      const int32_t run = child[1].count;
      child = swap_children(parent, child,
                            std::partition_point(child + 1, end, [&](const Node& n) { return n.count >= run; }) - 1);
    }
    return child;
  }

 private:
  static constexpr int kMinTableLogCapacity = 4, kSizeClasses = 28;

  static bool has_table(const Node& parent) { return parent.children && parent.log_capacity >= kMinTableLogCapacity; }
  // Twice as many slots as children. Each holds an index plus one, or zero.
  static uint32_t* table(const Node& parent) {
    return reinterpret_cast<uint32_t*>(parent.children + (size_t(1) << parent.log_capacity));
  }
  static uint32_t home_slot(const Node& parent, Token token) {
    return uint32_t(token) * 0x9e3779b1u >> (31 - parent.log_capacity);
  }
  static uint32_t next(const Node& parent, uint32_t slot) { return (slot + 1) & ((2u << parent.log_capacity) - 1); }
  static size_t list_bytes(int log_capacity) {
    return (sizeof(Node) + (log_capacity >= kMinTableLogCapacity ? 2 * sizeof(uint32_t) : 0)) << log_capacity;
  }

  static uint32_t slot_holding(const Node& parent, size_t index, uint32_t value) {
    uint32_t slot = home_slot(parent, parent.children[index].token);
    while (table(parent)[slot] != value) slot = next(parent, slot);
    return slot;
  }
  static uint32_t slot_of(const Node& parent, size_t index) { return slot_holding(parent, index, uint32_t(index) + 1); }
  static void table_insert(Node& parent, uint32_t index) { table(parent)[slot_holding(parent, index, 0)] = index + 1; }

  // Entries that probed past the erased one are inserted again.
  static void table_erase(Node& parent, uint32_t index) {
    uint32_t slot = slot_of(parent, index);
    table(parent)[slot] = 0;
    while (const uint32_t held = table(parent)[slot = next(parent, slot)]) {
      table(parent)[slot] = 0;
      table_insert(parent, held - 1);
    }
  }

  static Node* swap_children(Node& parent, Node* from, Node* to) {
    if (has_table(parent))
      std::swap(table(parent)[slot_of(parent, from - parent.children)],
                table(parent)[slot_of(parent, to - parent.children)]);
    std::swap(*from, *to);
    return to;
  }

  void resize(Node& parent, int log_capacity) {
    if (log_capacity >= kSizeClasses - 1) throw std::bad_alloc();
    Node* list = allocate(log_capacity);
    if (parent.children) {
      std::copy_n(parent.children, size_t(parent.size), list);
      deallocate(parent.children, parent.log_capacity);
    }
    parent.children = list;
    parent.log_capacity = log_capacity;
    if (!has_table(parent)) return;
    std::fill_n(table(parent), size_t(2) << log_capacity, 0);
    for (uint32_t index = 0; index < parent.size; ++index) table_insert(parent, index);
  }

  Node* allocate(int log_capacity) {
    const size_t bytes = list_bytes(log_capacity);
    Node* list = free_lists_[log_capacity];
    if (list) {
      free_lists_[log_capacity] = list->children;
    } else {
      if (bytes > left_) {
        // A small tree stays small, and a large one gets huge pages, since its reads are all over memory.
#if defined(FORERUN_SANITIZE)
        const size_t size = bytes;
#else
        const size_t size = std::max(bytes, std::clamp<size_t>(bytes_in_use_ / 2, 16 << 10, 32 << 20));
#endif
        blocks_.push_back(size >= (2 << 20) ? map_memory(size) : heap_memory(size));
        unused_ = blocks_.back().get();
        left_ = size;
      }
      list = reinterpret_cast<Node*>(unused_);
      unused_ += bytes;
      left_ -= bytes;
    }
    bytes_in_use_ += bytes;
    return list;
  }

  void deallocate(Node* list, int log_capacity) {
    list->children = free_lists_[log_capacity];
    free_lists_[log_capacity] = list;
    bytes_in_use_ -= list_bytes(log_capacity);
  }

  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::byte* unused_ = nullptr;
  size_t left_ = 0, bytes_in_use_ = 0;
  Node* free_lists_[kSizeClasses] = {};
};

}  // namespace forerun::suffix
