#pragma once

#include <functional>
#include <optional>

#include "batch.h"
#include "kv_store.h"
#include "matrix.h"

namespace forerun {

// A row-major float array that somebody else owns.
struct Buffer {
  float* data;
  int rows, width;
  std::shared_ptr<void> owner;

  float* row(int index) const { return data + size_t(index) * width; }
};

// A list of operators bound to their buffers. Shapes are checked once, as each is recorded, and a
// whole forward pass is then one call. `forerun.ops.Program` describes the operators.
class Program {
 public:
  explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  void embed(std::shared_ptr<Matrix> table, Buffer out);
  void linear(Buffer x, std::shared_ptr<Matrix> weights, Buffer out, std::optional<Buffer> bias, bool accumulate);
  void rms_norm(Buffer x, Buffer weight, float eps, Buffer out);
  void rotations(Buffer frequencies, float scale, Buffer out);
  void rope(Buffer x, Buffer rotations, int heads);
  void attention(Buffer qkv, std::shared_ptr<KVStore> store, int layer, float scale, Buffer out);
  void gate(Buffer gate_and_up, Activation activation, Buffer out);
  void copy(Buffer x, Buffer out);
  void select_outputs(Buffer x, Buffer out);

  void run(const Batch& batch);

 private:
  using Operator = std::function<void(const Batch&, int rows)>;
  struct Recorded {
    Operator run;
    bool on_outputs;
  };

  void record(std::initializer_list<const Buffer*> row_buffers, Operator run);
  template <class Task> void for_rows(int rows, int width, const Task& task);

  std::shared_ptr<Device> device_;
  std::vector<Recorded> operators_;
  bool selected_ = false;  // whether `select_outputs` has been recorded
  // The largest batch that every recorded operator can take.
  int max_rows_ = kMaxDimension, max_outputs_ = kMaxDimension;
  int vocabulary_ = INT32_MAX, pages_ = INT32_MAX;
};

}  // namespace forerun
