// The operators of recurrent layers. A row's result depends only on its own inputs and on those of its ancestors.
#include "program.h"

namespace forerun {

void Program::use_states(const StateShape& shape, int layer) {
  shape.check();
  require(!selected_, "a recurrent layer needs every row of the batch");
  require(layer >= 0 && layer < shape.layers, "the state has no such layer");
  require(!state_shape_ || *state_shape_ == shape, "a program's recurrent layers must share one shape of state");
  state_shape_ = shape;
}

void Program::begin_states(const Batch& batch) {
  for (const Span& span : batch.spans) {
    require(span.state && span.state->device == device_ && span.state->shape == *state_shape_,
            "a span has no recurrent state of this model's");
    for (const Span* earlier = batch.spans.data(); earlier != &span; ++earlier)
      require(earlier->state != span.state, "two spans share a recurrent state");
  }
  for (const Span& span : batch.spans) span.state->begin(span);
}

void Program::short_conv(Buffer x, Buffer weights, StateShape shape, int layer, Buffer out) {
  require(x.width == shape.channels && out.width == x.width && weights.width == x.width && weights.rows == shape.taps &&
              x.data != out.data,
          "short_conv: the buffers do not fit the state");
  use_states(shape, layer);
  record({&x, &out}, [this, x, weights, layer, out](const Batch& batch, int) {
    int first_row = 0;
    for (const Span& span : batch.spans) {
      RecurrentState& state = *span.state;
      const int trunk = span.trunk();
      const auto input = [&](int slot) {
        if (slot >= span.start) return x.row(first_row + slot - span.start);
        return slot >= trunk ? state.record(layer, slot - trunk).input : state.history(layer, slot);
      };
      device_->for_rows(int(span.tokens.size()), x.width, [&](int index) {
        const int row = first_row + index, position = batch.position(row);
        const MaskRow& mask = batch.mask_rows[row];
        std::fill_n(out.row(row), x.width, 0.f);
        for (int at = std::max(position - weights.rows + 1, 0); at <= position; ++at)
          device_->kernels.add_product(input(at < mask.prefix_length ? at : mask.path[at - mask.prefix_length]),
                                       weights.row(at - position + weights.rows - 1), x.width, out.row(row));
        if (mask.slot >= trunk) std::copy_n(x.row(row), x.width, state.record(layer, mask.slot - trunk).input);
      });
      if (span.start < trunk) state.extend_history(layer, trunk, input);
      first_row += int(span.tokens.size());
    }
  });
}

void Program::delta_rule(Buffer qkv, Buffer gates, Buffer constants, StateShape shape, int layer, Buffer out) {
  use_states(shape, layer);
  const int keys = shape.key_heads * shape.key_dim, heads = shape.heads;
  require(out.width == heads * shape.value_dim && qkv.width == 2 * keys + out.width && gates.width == 2 * heads &&
              constants.rows == 2 && constants.width == heads,
          "delta_rule: the buffers do not fit the state");
  record({&qkv, &gates, &out}, [=](const Batch& batch, int rows) {
    const Kernels& kernels = device_->kernels;
    std::vector<int> first_rows{0};
    int places = 1;
    for (int row = 0; row < rows; ++row)
      kernels.delta_gates(gates.row(row), gates.row(row) + heads, constants.row(0), constants.row(1), heads);
    for (const Span& span : batch.spans) {
      for (int slot = std::max(span.start, span.trunk()); slot < span.end(); ++slot) {
        const int row = first_rows.back() + slot - span.start;
        const RecurrentState::Record node = span.state->record(layer, slot - span.trunk());
        std::copy_n(qkv.row(row) + keys, keys, node.keys);
        std::copy_n(gates.row(row) + heads, heads, node.decays);
      }
      first_rows.push_back(first_rows.back() + int(span.tokens.size()));
      places = std::max(places, span.state->places);
    }
    float* scratch = device_->scratch.reserve<float>(device_->pool.threads() * places * shape.tile_size());

    // All of a span's rows go through one tile while it is in the processor's cache.
    device_->pool.parallel_for(int(batch.spans.size()) * heads, [&](int index, int thread) {
      const Span& span = batch.spans[index / heads];
      RecurrentState& state = *span.state;
      const int head = index % heads, key_column = shape.key_head(head) * shape.key_dim, trunk = span.trunk();
      for (int part = 0; part < shape.tiles(); ++part) {
        const int column = head * shape.value_dim + part * kStateColumns;
        const int columns = std::min(kStateColumns, shape.value_dim - part * kStateColumns);
        const auto place = [&](int number) {
          return number ? scratch + (size_t(thread) * places + number) * shape.tile_size()
                        : state.tile(layer, head, part);
        };
        for (const auto [slot, from, to] : state.steps) {
          const int row = first_rows[index / heads] + slot - span.start;
          float own_update[kStateColumns], *update = own_update, decay;
          const float* key;
          if (slot < trunk) {
            key = qkv.row(row) + keys + key_column;
            decay = gates.row(row)[heads + head];
          } else {
            const RecurrentState::Record node = state.record(layer, slot - trunk);
            key = node.keys + key_column;
            decay = node.decays[head];
            update = node.updates + (head * shape.tiles() + part) * kStateColumns;
          }
          if (slot >= span.start) {
            const float *x = qkv.row(row), beta = gates.row(row)[head];
            const DeltaInput input{x + key_column, key, x + 2 * keys + column, shape.key_dim, columns, beta, decay};
            kernels.delta_read(place(from), input, update, out.row(row) + column);
          }
          if (to >= 0) kernels.delta_write(place(from), key, shape.key_dim, update, decay, place(to));
          if (to == 0) state.save_tile(slot + 1, layer, head, part);
        }
      }
    });
  });
}

}  // namespace forerun
