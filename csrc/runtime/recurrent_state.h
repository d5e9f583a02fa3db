#pragma once

#include <cstring>
#include <map>
#include <tuple>

#include "batch.h"
#include "device.h"

namespace forerun {

// `forerun.ops.StateShape` describes the fields.
struct StateShape {
  int layers, channels, taps;
  int heads, key_heads, key_dim, value_dim;
  bool tiled_heads;

  auto fields() const { return std::tie(layers, channels, taps, heads, key_heads, key_dim, value_dim, tiled_heads); }
  bool operator==(const StateShape& other) const { return fields() == other.fields(); }

  int key_head(int head) const { return tiled_heads ? head % key_heads : head / (heads / key_heads); }
  int tiles() const { return (value_dim + kStateColumns - 1) / kStateColumns; }  // of a head
  size_t tile_size() const { return size_t(key_dim) * kStateColumns; }
  size_t ring_size() const { return (size_t(taps - 1) * channels + 15) / 16 * 16; }
  size_t layer_size() const { return ring_size() + size_t(heads) * tiles() * tile_size(); }
  size_t bytes() const { return layers * layer_size() * sizeof(float); }
  void check() const;
};

// What one sequence's recurrent layers remember of its first `length` tokens, and a record of each node of its tree.
//
// Rows before the tree change the state in place. Nodes never do: `commit` replays the accepted ones from their
// records.
class RecurrentState {
 public:
  // What a node gave one layer, and all that is needed to take the state through it again.
  struct Record {
    float *input, *keys, *updates, *decays;  // [channels], [key_heads, key_dim], [heads, tiles, columns], [heads]
  };

  // One token's turn in a pass. Place 0 is the state itself, and the others are scratch.
  struct Step {
    int slot;      // if it is before the span, the token is replayed
    int from, to;  // `to` is -1 for a leaf
  };

  // A copy to be taken when the state has seen this many tokens.
  struct Save {
    int length;
    RecurrentState* copy;
  };

  RecurrentState(std::shared_ptr<Device> owner, StateShape shape);

  void clear();
  void copy_from(const RecurrentState& other);
  void restore(const void* saved, size_t bytes, int length);
  void save_at(int length, std::shared_ptr<RecurrentState> copy);
  void save_each_page(std::shared_ptr<RecurrentState> copy);
  void commit(const std::vector<int>& path);

  // For a program, which holds the device's lock: before its operators, and after.
  void begin(const Span& span);
  void finish(const Span& span) {
    advance(span.trunk());
    parents_ = span.parents;
  }

  int length() const { return length_; }
  float* values() const { return reinterpret_cast<float*>(memory_.get()); }
  // The convolution's last inputs, each in the row of its position modulo their count.
  float* history(int layer, int position) const {
    return values() + layer * shape.layer_size() + size_t(position % (shape.taps - 1)) * shape.channels;
  }
  float* tile(int layer, int head, int index) const {
    return values() + layer * shape.layer_size() + shape.ring_size() +
           (size_t(head) * shape.tiles() + index) * shape.tile_size();
  }
  Record record(int layer, int node);

  // Stores the inputs of the positions up to `end`, in this history and in those of the copies that are due.
  template <class Input> void extend_history(int layer, int end, const Input& input) const {
    const auto fill = [&](const RecurrentState& to, int length) {
      for (int position = std::max(length - shape.taps + 1, 0); position < length; ++position)
        std::memmove(to.history(layer, position), position < length_ ? history(layer, position) : input(position),
                     sizeof(float) * shape.channels);
    };
    for (const Save& save : due) fill(*save.copy, save.length);
    fill(*this, end);
  }

  // Call when a tile of the state has seen `length` tokens.
  void save_tile(int length, int layer, int head, int index) const {
    for (const Save& save : due)
      if (save.length == length)
        std::memcpy(save.copy->tile(layer, head, index), tile(layer, head, index), sizeof(float) * shape.tile_size());
  }

  const std::shared_ptr<Device> device;
  const StateShape shape;
  // Of the pass that is under way.
  std::vector<Step> steps;
  std::vector<Save> due;
  int places = 1;

 private:
  size_t record_size() const;
  void check_partner(const RecurrentState* other) const;
  void find_due(int end);
  void plan(const Span& span);
  void advance(int end);

  std::shared_ptr<std::byte> memory_;
  int length_ = 0;
  std::vector<int32_t> parents_;  // of the nodes that have records
  std::vector<float> records_;    // [node, layer]
  std::map<int, std::shared_ptr<RecurrentState>> saves_;
  std::shared_ptr<RecurrentState> latest_page_;
};

}  // namespace forerun
