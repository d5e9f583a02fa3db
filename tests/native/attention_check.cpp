// Checks attention in every instruction set and format of the cache, against float64 and for row invariance.
// It needs no Python and does little work, so that it can be cross-compiled and run under an emulator.
#include <cstdio>
#include <numeric>
#include <random>

#include "runtime/program.h"

using namespace forerun;

namespace {

using Row = std::vector<float>;  // queries, keys and values, or the results
using Rows = std::vector<Row>;
constexpr int kPages = 32;

struct Shape {
  int dim, heads, group, window = 0;
  float cap = 0;
  bool has_sinks = false;
};

Buffer buffer(const Rows& rows) {
  auto numbers = std::make_shared<Row>();
  for (const Row& row : rows) numbers->insert(numbers->end(), row.begin(), row.end());
  return {numbers->data(), int(rows.size()), int(rows[0].size()), numbers};
}

Rows part(const Rows& rows, int first, int end) { return {rows.begin() + first, rows.begin() + end}; }
bool same_bits(const Row& a, const Row& b) { return !std::memcmp(a.data(), b.data(), sizeof(float) * a.size()); }
bool is_finite(const Row& row) { return std::isfinite(std::accumulate(row.begin(), row.end(), 0.f)); }

// One sequence in one layer.
class Layer {
 public:
  Layer(std::shared_ptr<Device> device, KVFormat format, Shape shape)
      : shape_(shape),
        width_(shape.heads * shape.group * shape.dim),
        params_{2 / std::sqrt(float(shape.dim)), shape.window, shape.cap},
        store_(std::make_shared<KVStore>(device, format, kPages, 1, shape.heads, shape.dim)) {
    for (int page = 0; page < kPages; ++page) pages_.push_back((page * 11 + 5) % kPages);
    for (int head = 0; head < shape.heads * shape.group; ++head) sinks_.push_back(5.f - 2 * head);
  }

  Rows random_rows(int count) const {
    std::minstd_rand random(count);
    Rows rows(count, Row(width_ + 2 * shape_.heads * shape_.dim));
    for (Row& row : rows)
      for (float& x : row) x = int(random()) * 0x1p-29f - 2;
    return rows;
  }

  void cache(const Rows& rows, int start = 0) {
    Program program(store_->device);
    program.cache_kv(buffer(rows), store_, 0);
    program.run(Batch({Span{std::vector<int32_t>(rows.size()), start, pages_, {}, 0}}));
  }

  Rows attend(const Rows& rows, int start, const std::vector<int32_t>& parents = {}) {
    Rows results(rows.size(), Row(width_, NAN));
    const Buffer out = buffer(results);
    Program program(store_->device);
    program.attention(buffer(rows), store_, 0, params_, true,
                      shape_.has_sinks ? std::optional(buffer({sinks_})) : std::nullopt, out);
    program.run(Batch({Span{std::vector<int32_t>(rows.size()), start, pages_, parents, 0}}));
    for (int row = 0; row < out.rows; ++row) results[row].assign(out.row(row), out.row(row + 1));
    return results;
  }

  Row decode(const Row& row, int position) { return attend({row}, position)[0]; }

  void move(int source, int target) {
    const auto in_pool = [&](int slot) { return pages_[slot / kPageSlots] * kPageSlots + slot % kPageSlots; };
    store_->move({in_pool(source)}, {in_pool(target)});
  }

  // Whether `got` is near the last row's result in float64, for the length of that.
  bool is_close(const Row& got, const Rows& text) const {
    const int dim = shape_.dim, end = int(text.size()), first = shape_.window ? std::max(end - shape_.window, 0) : 0;
    double errors = 0, squares = 0;
    for (int head = 0; head < width_ / dim; ++head) {
      const int key = width_ + head / shape_.group * dim, value = key + shape_.heads * dim;
      std::vector<double> scores(end, -INFINITY), totals(dim);
      for (int at = first; at < end; ++at) {
        double score = 0;
        for (int d = 0; d < dim; ++d) score += double(text.back()[head * dim + d]) * text[at][key + d];
        scores[at] = shape_.cap ? shape_.cap * std::tanh(score * params_.scale / shape_.cap) : score * params_.scale;
      }
      const double top = *std::max_element(scores.begin(), scores.end());
      double sum = shape_.has_sinks ? std::exp(sinks_[head] - top) : 0;
      for (int at = first; at < end; ++at) {
        const double weight = std::exp(scores[at] - top);
        sum += weight;
        for (int d = 0; d < dim; ++d) totals[d] += weight * text[at][value + d];
      }
      for (int d = 0; d < dim; ++d) {
        const double expected = totals[d] / sum, error = got[head * dim + d] - expected;
        errors += error * error;
        squares += expected * expected;
      }
    }
    const double tolerance = store_->format == KVFormat::float32 ? 1e-5
                             : store_->format == KVFormat::int16 ? 1e-3
                                                                 : 0.06;
    return std::sqrt(errors / squares) < tolerance;
  }

 private:
  Shape shape_;
  int width_;  // of the queries
  AttentionParams params_;
  std::shared_ptr<KVStore> store_;
  std::vector<int32_t> pages_;
  Row sinks_;
};

// One instruction set, with one format.
class Checks {
 public:
  Checks(const std::string& instruction_set, KVFormat format) : format_(format) {
    for (int threads : {1, 2, 7}) devices_.push_back(std::make_shared<Device>(instruction_set, threads));
  }

  int run() {
    tree({18, 2, 3}, 1, 9);
    tree({18, 1, 1}, 250, 100);  // its slots lie pages beyond its positions' chunk
    tree({18, 1, 2, 3, 1.5f}, 254, 20);
    tree({18, 1, 5, 40, 0, true}, 290, 12);
    tree({64, 1, 1}, 258, 10);  // one tile has the end of a chunk, the start of the next, and nodes
    // These are long enough for threads to share a context.
    tree({64, 1, 4, 0, 0, true}, 509, 8);
    tree({128, 1, 1, 258, 5}, 766, 16);
    tree({576, 1, 2}, 255, 4);
    tile_heights();
    for (int dim : {64, 128, 576})
      for (int channels : {1, 2, dim}) parallel_vectors(dim, channels);
    path_in_low_halves();
    for (float fault : {NAN, INFINITY})
      for (int column : {0, 18, 36}) not_finite(fault, column);
    return failures_;
  }

 private:
  void expect(bool holds, const char* what, const Shape& shape, int row) {
    if (!holds && ++failures_ <= 10)
      std::printf("  %s: dim %d, group %d, window %d, row %d\n", what, shape.dim, shape.group, shape.window, row);
  }

  // One pass has the trunk's last rows and a random tree.
  void tree(const Shape& shape, int trunk, int nodes) {
    std::minstd_rand random(nodes);
    std::vector<int32_t> parents;
    for (int node = 0; node < nodes; ++node) parents.push_back(node - 1 - int(random() % std::min(node + 1, 4)));
    const int start = std::max(trunk - 3, 0);
    Layer layer(devices_[0], format_, shape);
    const Rows rows = layer.random_rows(trunk + nodes), context = part(rows, 0, start);
    const auto pass = [&](Layer& on) {
      if (start) on.cache(context);
      // What an earlier sequence left in a page must not be read.
      on.cache(Rows(nodes + kPageSlots, Row(rows[0].size(), NAN)), trunk);
      return on.attend(part(rows, start, trunk + nodes), start, parents);
    };
    const Rows got = pass(layer);

    std::vector<int> path;  // the slots of the last node and its ancestors
    for (int node = nodes - 1; node >= 0; node = parents[node]) path.insert(path.begin(), trunk + node);
    Rows text = part(rows, 0, trunk);
    expect(layer.is_close(got[trunk - 1 - start], text), "far from float64", shape, trunk - 1);
    for (int slot : path) text.push_back(rows[slot]);
    expect(layer.is_close(got.back(), text), "far from float64", shape, path.back());

    for (size_t index = 1; index < devices_.size(); ++index) {
      Layer threaded(devices_[index], format_, shape);
      const Rows again = pass(threaded);
      for (size_t row = 0; row < got.size(); ++row)
        expect(same_bits(again[row], got[row]), "threads change bits", shape, start + int(row));
      for (size_t depth = 0; depth < path.size(); ++depth) threaded.move(path[depth], trunk + int(depth));
      expect(same_bits(threaded.decode(rows.back(), int(text.size()) - 1), got.back()), "a moved path changes bits",
             shape, path.back());
    }

    for (int row = start; row < trunk; ++row)
      expect(same_bits(layer.decode(rows[row], row), got[row - start]), "the trunk is not as decoded", shape, row);
    const std::function<void(int, int)> decode_children = [&](int parent, int position) {
      for (int row = trunk; row < trunk + nodes; ++row) {
        if (parents[row - trunk] != parent) continue;
        expect(same_bits(layer.decode(rows[row], position), got[row - start]), "a node is not as decoded", shape, row);
        decode_children(row - trunk, position + 1);
      }
    };
    decode_children(-1, trunk);
  }

  // Passes of each height, and then one that is more than a block of tiles.
  void tile_heights() {
    const Shape shape{18, 1, 1};
    Layer layer(devices_[0], format_, shape), alone(devices_[0], format_, shape);
    for (int pass = 1, start = 0; pass <= kMaxQueries + 1; ++pass) {
      const int count = pass <= kMaxQueries ? pass : kMostBlockTiles * kMaxQueries + 1;
      const Rows rows = layer.random_rows(count), got = layer.attend(rows, start);
      for (int row = 0; row < count; ++row, ++start)
        expect(same_bits(alone.decode(rows[row], start), got[row]), "a tile changes bits", shape, start);
    }
  }

  // Scores are as large as their integers allow. So is the first chunk's sum of values, which all weigh alike.
  void parallel_vectors(int dim, int channels) {
    const Shape shape{dim, 1, 1};
    Layer layer(devices_[0], format_, shape);
    Row row(3 * dim);
    for (int at = 0; at < 3 * dim; ++at) row[at] = at % dim < channels ? 3 : 0;
    Rows text(kChunkPositions + 4, row);
    // A score of the wrong sign would give these the weight.
    for (int at = kChunkPositions; at < kChunkPositions + 3; ++at)
      for (int d = dim; d < 3 * dim; ++d) text[at][d] *= -1;
    layer.cache(part(text, kChunkPositions - 1, kChunkPositions + 3), kChunkPositions - 1);
    for (int slot = 0; slot < kChunkPositions - 1; ++slot) layer.move(kChunkPositions - 1, slot);
    expect(layer.is_close(layer.decode(row, kChunkPositions + 3), text), "parallel vectors overflow", shape, channels);
  }

  // By position, a path's equal weights are shared between the halves of words. Its slots are all in the low ones.
  void path_in_low_halves() {
    const Shape shape{64, 1, 1};
    Layer layer(devices_[0], format_, shape), plain(devices_[0], format_, shape);
    const Rows rows(14, Row(3 * 64, 1));
    const Row got = layer.attend(rows, 0, {-1, -1, -1, 0, 3, -1, -1, 4, 7, -1, -1, 8, 11}).back();
    expect(same_bits(got, plain.attend(part(rows, 0, 8), 0).back()), "a path's weights overflow", shape, 13);
  }

  // `column` is in a query, a key or a value, of a row that leaves the window and of a node that has a sibling.
  void not_finite(float fault, int column) {
    const Shape shape{18, 1, 1, 5};
    Layer layer(devices_[0], format_, shape);
    Rows rows = layer.random_rows(24);
    for (Row& row : rows) row[0] = std::fabs(row[0]);  // a score of minus infinity would only hide its key
    rows[3][column] = rows[20][column] = fault;
    rows[3][18] = std::fabs(rows[3][18]);
    rows[20][18] = std::fabs(rows[20][18]);
    const Rows got = layer.attend(rows, 0, {-1, -1, 0, 1});
    for (int row = 0; row < 24; ++row) {
      const bool reads_it = row == 3 || row == 20 || (column > 0 && ((row > 3 && row < 8) || row == 22));
      expect(is_finite(got[row]) != reads_it, reads_it ? "a fault is hidden" : "a fault spreads", shape, row);
    }
  }

  KVFormat format_;
  std::vector<std::shared_ptr<Device>> devices_;
  int failures_ = 0;
};

}  // namespace

int main() {
  constexpr const char* kFormatNames[] = {"float32", "int16", "int8"};
  bool all_pass = true;
  for (const std::string& name : instruction_sets())
    for (KVFormat format : {KVFormat::float32, KVFormat::int16, KVFormat::int8}) {
      const bool passes = Checks(name, format).run() == 0;
      std::printf("%s, attention in %s: %s\n", name.c_str(), kFormatNames[int(format)], passes ? "passes" : "FAILS");
      std::fflush(stdout);
      all_pass &= passes;
    }
  return !all_pass;
}
