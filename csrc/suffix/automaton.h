// An online suffix automaton in one flat block of memory.
//
// The block holds no pointer, and the code allocates nothing and uses no library. So this header
// compiles for CUDA too, and a block built on the host can be copied to a device as it is.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__CUDACC__)
#define FORERUN_HOST_DEVICE __host__ __device__
#else
#define FORERUN_HOST_DEVICE
#endif

namespace forerun::suffix {

// The head of the block. It is followed by tokens, states, edges, and a hash table of the edges.
class Automaton {
 public:
  static constexpr int32_t kMaxCapacity = 1 << 27;

  struct Match {
    int32_t length;  // of the longest suffix that also occurs earlier
    int32_t next;    // the index of the token after its earliest occurrence
  };

  FORERUN_HOST_DEVICE static size_t bytes_for(int32_t capacity) {
    return sizeof(Automaton) +
           size_t(capacity) * (sizeof(int32_t) + 2 * sizeof(State) + 3 * sizeof(Edge) + kSlots * sizeof(int32_t));
  }

  // `block` is bytes_for(capacity) bytes of zeros, and the capacity is at least 1.
  FORERUN_HOST_DEVICE static Automaton* start(void* block, int32_t capacity) {
    Automaton* automaton = static_cast<Automaton*>(block);
    automaton->capacity_ = capacity;
    automaton->add_state(0, -1, -1);
    return automaton;
  }

  FORERUN_HOST_DEVICE int32_t capacity() const { return capacity_; }
  FORERUN_HOST_DEVICE int32_t length() const { return length_; }
  FORERUN_HOST_DEVICE int32_t* tokens() { return reinterpret_cast<int32_t*>(this + 1); }

  // Returns false, and changes nothing, if the block is full.
  FORERUN_HOST_DEVICE bool append(int32_t token) {
    if (length_ == capacity_) return false;
    tokens()[length_] = token;
    State* all = states();
    const int32_t current = add_state(length_ + 1, 0, length_);
    int32_t state = last_;
    last_ = current;
    ++length_;
    for (; state >= 0 && !*slot(state, token); state = all[state].link) add_edge(state, token, current);
    if (state < 0) return true;

    const int32_t target = edge(*slot(state, token)).target;
    if (all[target].length == all[state].length + 1) {
      all[current].link = target;
      return true;
    }
    const int32_t clone = add_state(all[state].length + 1, all[target].link, all[target].first_end);
    for (int32_t id = all[target].edges; id; id = edge(id).sibling) add_edge(clone, edge(id).token, edge(id).target);
    for (; state >= 0 && edge(*slot(state, token)).target == target; state = all[state].link)
      edge(*slot(state, token)).target = clone;
    all[target].link = all[current].link = clone;
    return true;
  }

  FORERUN_HOST_DEVICE Match match() {
    const int32_t link = states()[last_].link;
    return link > 0 ? Match{states()[link].length, states()[link].first_end + 1} : Match{0, length_};
  }

  // Writes up to `max_tokens` tokens that followed the match, pads with zeros, and returns their count.
  FORERUN_HOST_DEVICE int32_t draft(int32_t* out, int32_t max_tokens) {
    const int32_t next = match().next, count = length_ - next < max_tokens ? length_ - next : max_tokens;
    for (int32_t i = 0; i < max_tokens; ++i) out[i] = i < count ? tokens()[next + i] : 0;
    return count;
  }

 private:
  // A text of n tokens has at most 2n states and 3n edges. Edges are numbered from 1, so 0 is none.
  struct State {
    int32_t length, link, first_end, edges;
  };
  struct Edge {
    int32_t source, token, target, sibling;
  };
  static constexpr int kSlots = 4;  // of the hash table, for each token

  FORERUN_HOST_DEVICE State* states() { return reinterpret_cast<State*>(tokens() + capacity_); }
  FORERUN_HOST_DEVICE Edge* edges() { return reinterpret_cast<Edge*>(states() + 2 * size_t(capacity_)); }
  FORERUN_HOST_DEVICE Edge& edge(int32_t id) { return edges()[id - 1]; }

  // The slot that holds this edge's id, or the empty one where it would go.
  FORERUN_HOST_DEVICE int32_t* slot(int32_t source, int32_t token) {
    int32_t* table = reinterpret_cast<int32_t*>(edges() + 3 * size_t(capacity_));
    const uint64_t size = uint64_t(kSlots) * capacity_, key = uint64_t(source) << 32 | uint32_t(token);
    uint64_t hash = key * 0x9e3779b97f4a7c15u;
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15u;
    uint64_t at = (hash >> 32) * size >> 32;
    while (table[at] && (edge(table[at]).source != source || edge(table[at]).token != token))
      at = at + 1 == size ? 0 : at + 1;
    return table + at;
  }

  FORERUN_HOST_DEVICE int32_t add_state(int32_t length, int32_t link, int32_t first_end) {
    states()[state_count_] = {length, link, first_end, 0};
    return state_count_++;
  }

  FORERUN_HOST_DEVICE void add_edge(int32_t source, int32_t token, int32_t target) {
    int32_t* entry = slot(source, token);
    edge(++edge_count_) = {source, token, target, states()[source].edges};
    *entry = states()[source].edges = edge_count_;
  }

  int32_t capacity_, length_, state_count_, edge_count_, last_;
};

}  // namespace forerun::suffix
