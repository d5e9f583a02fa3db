#pragma once

#include <functional>
#include <optional>

#include "batch.h"
#include "kv_store.h"
#include "products.h"
#include "recurrent_state.h"

namespace forerun {

// A row-major float array that the caller owns, or some columns of one.
struct Buffer {
  float* data;
  int rows, width;
  std::shared_ptr<void> owner;
  int stride = width;

  float* row(int index) const { return data + size_t(index) * stride; }
};

// `forerun.ops.Routing` describes the fields.
struct Routing {
  int experts, chosen;
  bool normalise, is_sigmoid;
  int groups, chosen_groups;
  float scale, eps;
};

// A mixture of experts. Each is a gated MLP. `forerun.ops.Experts` describes the fields.
struct Experts {
  std::vector<MatrixStack> gate_and_up, down;
  Routing routing;
  Activation activation;
  std::optional<Buffer> choice_bias, scales, gate_and_up_bias, down_bias;
};

// A list of operators bound to their buffers. Shapes are checked once, as each is recorded, and a
// whole forward pass is then one call. `forerun.ops.Program` describes the operators.
class Program {
 public:
  explicit Program(std::shared_ptr<Device> device) : device_(std::move(device)), products_(*device_) {}

  void embed(std::shared_ptr<Matrix> table, Buffer out, float scale);
  void embed_images(Buffer out, int part);
  void embed_positions(std::shared_ptr<Matrix> table, Buffer out);
  void linear(Buffer x, MatrixStack weights, Buffer out, std::optional<Buffer> bias, bool accumulate);
  void linear_heads(Buffer x, std::vector<MatrixStack> weights, Buffer out);
  void rms_norm(Buffer x, Buffer weight, float eps, Buffer out);
  void layer_norm(Buffer x, Buffer weight, Buffer bias, float eps, Buffer out);
  void norm_heads(Buffer x, Buffer weights, float eps);
  void rotations(Buffer frequencies, float scale, int offset, std::vector<int32_t> axes, Buffer out);
  void scale_by_position(Buffer x, float beta, int period);
  void rope(Buffer x, Buffer rotations, int heads, int dim);
  void attention(Buffer qkv, std::shared_ptr<KVStore> store, int layer, AttentionParams params, bool causal,
                 std::optional<Buffer> sinks, Buffer out);
  void cache_kv(Buffer x, std::shared_ptr<KVStore> store, int layer);
  void convolve(Buffer x, Buffer kernel, Buffer shifts, int block, Buffer out);
  void short_conv(Buffer x, Buffer weights, StateShape shape, int layer, Buffer out);
  void delta_rule(Buffer qkv, Buffer gates, Buffer constants, StateShape shape, int layer, Buffer out);
  void gate(Buffer gate_and_up, Activation activation, Buffer out);
  void activate(Buffer x, Activation activation, Buffer out);
  void mix_experts(Buffer x, Buffer router_logits, Experts experts, Buffer out);
  void soft_cap(Buffer x, float cap);
  void clamp(Buffer x, float low, float high, Buffer out);
  void add(Buffer x, Buffer out, float scale);
  void scale(Buffer x, float factor);
  void multiply(Buffer x, Buffer out);
  void copy(Buffer x, Buffer out, int first);
  void select_outputs(Buffer x, Buffer out);

  // Pauses cut a program into segments, between which the device is free. A pass runs each of them in turn.
  void pause() { ++pauses_; }
  int pauses() const { return pauses_; }
  void run(const Batch& batch, int segment = 0);
  int experts_read() const { return experts_read_; }

 private:
  using Operator = std::function<void(const Batch&, int rows)>;
  struct RecordedOperator {
    Operator run;
    bool on_outputs;
    int segment;
  };
  struct Gate {
    Buffer x;
    Activation activation;
    Buffer out;

    void run(const Kernels& kernels, int row, Columns columns) const {
      const float* gate = x.row(row) + columns.first;
      kernels.gated_activation(activation, gate, gate + out.width, columns.end - columns.first,
                               out.row(row) + columns.first);
    }
  };

  void record(std::initializer_list<const Buffer*> row_buffers, Operator run);
  void use_cache(const KVStore& store, int layer);
  void use_states(const StateShape& shape, int layer);
  void begin_states(const Batch& batch);

  std::shared_ptr<Device> device_;
  Products products_;
  std::vector<RecordedOperator> operators_;
  std::vector<MatrixStack> linears_;  // the weights of each `linear`, so that one can prefetch the next
  std::optional<Gate> last_gate_;     // if it is the last of the operators
  int pauses_ = 0;
  std::optional<StateShape> state_shape_;  // if it has recurrent layers
  int experts_read_ = 0;                   // by the last run, summed over layers
  bool selected_ = false;                  // whether `select_outputs` has been recorded
  // The largest batch that every recorded operator can take.
  int max_rows_ = kMaxDimension, max_outputs_ = kMaxDimension;
  int vocabulary_ = INT32_MAX, pages_ = INT32_MAX;
};

}  // namespace forerun
