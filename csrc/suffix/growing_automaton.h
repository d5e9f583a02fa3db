#pragma once

#include <algorithm>
#include <vector>

#include "../runtime/require.h"
#include "automaton.h"

namespace forerun::suffix {

// An automaton in host memory. When its block is full, it is built again in one twice the size.
class GrowingAutomaton {
 public:
  GrowingAutomaton() : block_(new_block(64)) {}

  Automaton& automaton() { return *reinterpret_cast<Automaton*>(block_.data()); }

  void append(const int32_t* tokens, size_t count) {
    const size_t length = automaton().length() + count;
    require(length <= Automaton::kMaxCapacity, "the text is too long for an automaton");
    if (length > size_t(automaton().capacity())) {
      std::vector<int32_t> old = new_block(int32_t(std::min<size_t>(2 * length, Automaton::kMaxCapacity)));
      block_.swap(old);
      Automaton& previous = *reinterpret_cast<Automaton*>(old.data());
      append(previous.tokens(), previous.length());
    }
    for (size_t i = 0; i < count; ++i) automaton().append(tokens[i]);
  }

 private:
  static std::vector<int32_t> new_block(int32_t capacity) {
    std::vector<int32_t> block(Automaton::bytes_for(capacity) / sizeof(int32_t));
    Automaton::start(block.data(), capacity);
    return block;
  }

  std::vector<int32_t> block_;
};

}  // namespace forerun::suffix
