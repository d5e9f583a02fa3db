#include "recurrent_state.h"

namespace forerun {

void StateShape::check() const {
  const auto within = [](int size, int least, int most) { return size >= least && size <= most; };
  require(within(layers, 1, 4096) && within(channels, 1, 1 << 20) && within(taps, 2, 64) && within(heads, 0, 4096),
          "the state's sizes are out of range");
  require(heads == 0 ? key_heads == 0 && key_dim == 0 && value_dim == 0
                     : within(key_heads, 1, heads) && heads % key_heads == 0 && within(key_dim, 1, 4096) &&
                           within(value_dim, 1, 4096),
          "the state's heads are out of range");
}

RecurrentState::RecurrentState(std::shared_ptr<Device> owner, StateShape shape)
    : device(std::move(owner)), shape(shape) {
  shape.check();
#if defined(FORERUN_SANITIZE)
  memory_ = heap_memory(shape.bytes());
#else
  memory_ = shape.bytes() < 1 << 20 ? heap_memory(shape.bytes()) : map_memory(shape.bytes());
#endif
}

size_t RecurrentState::record_size() const {
  return shape.channels + size_t(shape.key_heads) * shape.key_dim + shape.heads * (shape.tiles() * kStateColumns + 1);
}

RecurrentState::Record RecurrentState::record(int layer, int node) {
  float* input = records_.data() + (size_t(node) * shape.layers + layer) * record_size();
  float *keys = input + shape.channels, *updates = keys + shape.key_heads * shape.key_dim;
  return {input, keys, updates, updates + shape.heads * shape.tiles() * kStateColumns};
}

void RecurrentState::check_partner(const RecurrentState* other) const {
  require(other && other != this && other->device == device && other->shape == shape,
          "expected another state of the same shape and device");
}

void RecurrentState::clear() {
  const DeviceLock lock(*device);
  length_ = 0;
  parents_.clear();
  saves_.clear();
  latest_page_ = nullptr;
  std::vector<float>().swap(records_);  // a large tree's take more than the state
}

void RecurrentState::copy_from(const RecurrentState& other) {
  check_partner(&other);
  const DeviceLock lock(*device);
  const size_t size = shape.layer_size();
  device->pool.parallel_for(shape.layers, [&](int layer, int) {
    std::memcpy(values() + layer * size, other.values() + layer * size, sizeof(float) * size);
  });
  length_ = other.length_;
  parents_.clear();
}

void RecurrentState::restore(const void* saved, size_t bytes, int length) {
  require(bytes == shape.bytes() && length >= 0, "the saved values do not fit the state");
  const DeviceLock lock(*device);
  std::memcpy(values(), saved, bytes);
  length_ = length;
  parents_.clear();
}

void RecurrentState::save_at(int length, std::shared_ptr<RecurrentState> copy) {
  check_partner(copy.get());
  const DeviceLock lock(*device);
  require(length > length_, "the state is already past that length");
  saves_[length] = std::move(copy);
}

void RecurrentState::save_each_page(std::shared_ptr<RecurrentState> copy) {
  check_partner(copy.get());
  const DeviceLock lock(*device);
  latest_page_ = std::move(copy);
}

void RecurrentState::find_due(int end) {
  due.clear();
  for (const auto& [length, copy] : saves_)
    if (length > length_ && length <= end) due.push_back({length, copy.get()});
  if (const int boundary = end / kPageSlots * kPageSlots; latest_page_ && boundary > length_)
    due.push_back({boundary, latest_page_.get()});
}

void RecurrentState::advance(int end) {
  for (const Save& save : due) {
    save.copy->length_ = save.length;
    save.copy->parents_.clear();
  }
  due.clear();
  saves_.erase(saves_.begin(), saves_.upper_bound(end));
  length_ = end;
}

void RecurrentState::begin(const Span& span) {
  if (span.start == 0) {
    std::memset(values(), 0, shape.bytes());
    length_ = 0;
  }
  const int known = std::max(span.start - span.trunk(), 0);  // nodes that earlier passes ran
  require(std::min(span.start, span.trunk()) == length_, "a span does not start where its recurrent state stands");
  require(size_t(known) <= parents_.size() &&
              std::equal(span.parents.begin(), span.parents.begin() + known, parents_.begin()),
          "a span's earlier nodes are not those that its recurrent state has seen");
  records_.resize(std::max(records_.size(), span.parents.size() * shape.layers * record_size()));
  find_due(span.trunk());
  plan(span);
}

// Depth first, so that only the states along one branch are needed at once. A last child overwrites its parent's.
void RecurrentState::plan(const Span& span) {
  const int trunk = span.trunk(), nodes = int(span.parents.size());
  steps.clear();
  places = 1;
  for (int slot = span.start; slot < trunk; ++slot) steps.push_back({slot, 0, 0});
  std::vector<std::vector<int>> children(nodes + 1);  // last first, of the root and of each node; only those needed
  for (int node = nodes - 1; node >= 0; --node)
    if (trunk + node >= span.start || !children[node + 1].empty()) children[span.parents[node] + 1].push_back(node);
  std::vector<std::pair<int, int>> waiting;  // nodes, each with its parent's place
  for (int child : children[0]) waiting.emplace_back(child, 0);
  while (!waiting.empty()) {
    const auto [node, from] = waiting.back();
    waiting.pop_back();
    const bool is_last = children[span.parents[node] + 1].front() == node;
    const int to = children[node + 1].empty() ? -1 : from > 0 && is_last ? from : from + 1;
    steps.push_back({trunk + node, from, to});
    places = std::max(places, to + 1);
    for (int child : children[node + 1]) waiting.emplace_back(child, to);
  }
}

void RecurrentState::commit(const std::vector<int>& path) {
  const DeviceLock lock(*device);
  for (size_t depth = 0; depth < path.size(); ++depth)
    require(path[depth] >= 0 && size_t(path[depth]) < parents_.size() &&
                parents_[path[depth]] == (depth ? path[depth - 1] : -1),
            "the path is not one from the root of the last tree");
  parents_.clear();
  if (path.empty()) return;
  const int end = length_ + int(path.size()), tasks = shape.heads + 1;  // of a layer; its last is the history
  find_due(end);
  device->pool.parallel_for(shape.layers * tasks, [&](int index, int) {
    const int layer = index / tasks, head = index % tasks;
    if (head == shape.heads)
      return extend_history(layer, end, [&](int position) { return record(layer, path[position - length_]).input; });
    for (int part = 0; part < shape.tiles(); ++part)
      for (int position = length_; position < end; ++position) {
        const Record node = record(layer, path[position - length_]);
        float* cells = tile(layer, head, part);
        device->kernels.delta_write(cells, node.keys + shape.key_head(head) * shape.key_dim, shape.key_dim,
                                    node.updates + (head * shape.tiles() + part) * kStateColumns, node.decays[head],
                                    cells);
        save_tile(position + 1, layer, head, part);
      }
  });
  advance(end);
}

}  // namespace forerun
