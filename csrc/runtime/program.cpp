#include "program.h"

#include <cstring>

#include "elementary.h"

namespace forerun {

void Program::record(std::initializer_list<const Buffer*> row_buffers, Operator run) {
  const DeviceLock lock(*device_);
  int& limit = selected_ ? max_outputs_ : max_rows_;
  for (const Buffer* buffer : row_buffers) limit = std::min(limit, buffer->rows);
  operators_.push_back({std::move(run), selected_, pauses_});
  last_gate_.reset();
}

void Program::run(const Batch& batch, int segment) {
  const DeviceLock lock(*device_);
  const int rows = int(batch.tokens.size()), outputs = int(batch.outputs.size());
  require(rows <= max_rows_ && outputs <= max_outputs_, "the batch has more rows than the buffers");
  require(batch.last_page < pages_, "a page is outside the cache");
  for (int32_t token : batch.tokens) require(token >= 0 && token < vocabulary_, "a token id is outside the vocabulary");
  if (segment == 0) {
    if (state_shape_) begin_states(batch);
    products_.clear();
    experts_read_ = 0;
  }
  for (const RecordedOperator& recorded : operators_)
    if (const int count = recorded.on_outputs ? outputs : rows; count && recorded.segment == segment)
      recorded.run(batch, count);
  if (state_shape_ && segment == pauses_)
    for (const Span& span : batch.spans) span.state->finish(span);
}

void Program::embed(std::shared_ptr<Matrix> table, Buffer out, float scale) {
  require(table->device == device_, "the matrix belongs to another device");
  require(!selected_, "embed needs every row of the batch");
  require(out.width == table->packed.inputs, "embed: the output is not as wide as the table");
  vocabulary_ = std::min(vocabulary_, table->packed.outputs);
  record({&out}, [this, table, out, scale](const Batch& batch, int rows) {
    device_->pool.parallel_for(rows, [&](int row, int) {
      table->kernels.unpack_row(table->packed, batch.tokens[row], out.row(row));
      for (int i = 0; i < out.width; ++i) out.row(row)[i] *= scale;
    });
  });
}

void Program::embed_images(Buffer out, int part) {
  require(part >= 0, "embed_images: the part is negative");
  record({&out}, [out, part, on_outputs = selected_](const Batch& batch, int rows) {
    for (int index = 0; index < rows; ++index) {
      const size_t row = on_outputs ? batch.outputs[index] : index;
      if (row >= batch.image_rows.size()) return;
      const ImageRows* image = batch.image_rows[row];
      if (!image) continue;
      require(image->width % out.width == 0, "embed_images: a picture's rows do not fit the buffer");
      if (part >= image->width / out.width) continue;
      const float* x = image->embeddings + size_t(batch.mask_rows[row].slot - image->start) * image->width;
      x += part * out.width;
      if (part == 0) std::copy_n(x, out.width, out.row(index));
      else std::transform(x, x + out.width, out.row(index), out.row(index), std::plus<>());
    }
  });
}

void Program::embed_positions(std::shared_ptr<Matrix> table, Buffer out) {
  require(table->device == device_, "the matrix belongs to another device");
  require(!selected_, "embed_positions needs every row of the batch");
  require(out.width == table->packed.inputs, "embed_positions: the output is not as wide as the table");
  record({&out}, [this, table, out](const Batch& batch, int rows) {
    device_->pool.parallel_for(rows, [&](int row, int) {
      table->kernels.unpack_row(table->packed, std::min(batch.position(row), table->packed.outputs - 1), out.row(row));
    });
  });
}

void Program::linear(Buffer x, MatrixStack weights, Buffer out, std::optional<Buffer> bias, bool accumulate) {
  require(weights.device() == device_, "the matrix belongs to another device");
  require(x.width == weights.inputs && out.width == weights.outputs, "linear: the buffers do not fit the matrix");
  require(!bias || bias->width == out.width, "linear: the bias is not as wide as the output");
  linears_.push_back(std::move(weights));
  // A gate that has just written x runs as x is packed, which saves a loop and keeps its results in one core.
  std::optional<Gate> gate = last_gate_;
  if (gate && gate->out.data == x.data && gate->out.stride == x.stride && gate->out.width == x.width &&
      operators_.back().segment == pauses_)
    operators_.pop_back();
  else gate.reset();
  record({&x, &out}, [this, x, gate, next = linears_.size(), out, bias, accumulate](const Batch&, int rows) {
    const auto input = [&](int row, Columns columns) {
      if (gate) gate->run(device_->kernels, row, columns);
      return x.row(row);
    };
    products_.add(linears_[next - 1], rows, bias ? bias->data : nullptr, accumulate, out.data, out.stride);
    products_.run(input, &linears_[next % linears_.size()]);
  });
}

void Program::linear_heads(Buffer x, std::vector<MatrixStack> weights, Buffer out) {
  const int heads = int(weights.size());
  require(heads > 0 && x.width % heads == 0 && out.width % heads == 0, "linear_heads: the buffers lack whole heads");
  const int from = x.width / heads, to = out.width / heads;
  const int skipped = from - weights[0].inputs, copied = to - weights[0].outputs;
  require(copied >= 0 && copied <= skipped && x.data != out.data, "linear_heads: the buffers do not fit the matrices");
  for (const MatrixStack& one : weights) {
    require(one.device() == device_, "the matrix belongs to another device");
    require(one.inputs == from - skipped && one.outputs == to - copied, "linear_heads: the matrices differ in size");
  }
  record({&x, &out}, [=](const Batch&, int rows) {
    for (int head = 0; head < heads; ++head)
      products_.add(weights[head], rows, nullptr, false, out.data + head * to + copied, out.stride);
    products_.run([&](int index, Columns columns) {
      const int head = index / rows, row = index % rows;
      if (columns.first == 0) std::copy_n(x.row(row) + head * from, copied, out.row(row) + head * to);
      return x.row(row) + head * from + skipped;
    });
  });
}

void Program::rms_norm(Buffer x, Buffer weight, float eps, Buffer out) {
  require(weight.width == x.width && out.width == x.width, "rms_norm: the widths differ");
  record({&x, &out}, [this, x, weight, eps, out](const Batch&, int rows) {
    device_->for_rows(rows, x.width,
                      [&](int row) { device_->kernels.rms_norm(x.row(row), weight.data, eps, x.width, out.row(row)); });
  });
}

void Program::layer_norm(Buffer x, Buffer weight, Buffer bias, float eps, Buffer out) {
  require(weight.width == x.width && bias.width == x.width && out.width == x.width, "layer_norm: the widths differ");
  record({&x, &out}, [this, x, weight, bias, eps, out](const Batch&, int rows) {
    device_->for_rows(rows, x.width, [&](int row) {
      device_->kernels.layer_norm(x.row(row), weight.data, bias.data, eps, x.width, out.row(row));
    });
  });
}

void Program::norm_heads(Buffer x, Buffer weights, float eps) {
  require(weights.rows <= x.width / weights.width, "norm_heads: the heads do not fit in the buffer");
  record({&x}, [this, x, weights, eps](const Batch&, int rows) {
    device_->for_rows(rows, x.width, [&](int row) {
      for (int head = 0; head < weights.rows; ++head) {
        float* values = x.row(row) + head * weights.width;
        device_->kernels.rms_norm(values, weights.row(head), eps, weights.width, values);
      }
    });
  });
}

void Program::rotations(Buffer frequencies, float scale, int offset, std::vector<int32_t> axes, Buffer out) {
  require(!selected_, "rotations needs every row of the batch");
  require(out.width == 2 * frequencies.width, "rotations: the output needs two numbers for each frequency");
  require(offset >= 0 && offset <= kMaxDimension, "rotations: the offset is out of range");
  require(axes.empty() || int(axes.size()) == frequencies.width, "rotations: each frequency needs an axis");
  for (int32_t axis : axes) require(axis >= 0 && axis < Span::kAxes, "rotations: there is no such axis");
  axes.resize(frequencies.width);
  record({&out}, [frequencies, scale, offset, axes, out](const Batch& batch, int) {
    int row = 0;
    for (const Span& span : batch.spans)
      for (size_t at = 0; at < span.tokens.size() * Span::kAxes; at += Span::kAxes, ++row) {
        const int64_t usual = int64_t(batch.position(row)) + span.position_delta;
        for (int d = 0; d < frequencies.width; ++d) {
          const int64_t position = at < span.positions.size() ? span.positions[at + axes[d]] : usual;
          const double angle = float(position + offset) * frequencies.data[d];  // rounded to float, as in training
          const auto [cos, sin] = elementary::cos_sin(angle);
          out.row(row)[d] = float(cos) * scale;
          out.row(row)[frequencies.width + d] = float(sin) * scale;
        }
      }
  });
}

void Program::scale_by_position(Buffer x, float beta, int period) {
  require(!selected_, "scale_by_position needs every row of the batch");
  require(period > 0, "scale_by_position: the period must be positive");
  record({&x}, [this, x, beta, period](const Batch& batch, int rows) {
    for (int row = 0; row < rows; ++row)
      if (const int periods = batch.position(row) / period)
        device_->kernels.scale(1 + beta * float(elementary::log(1. + periods)), x.width, x.row(row));
  });
}

void Program::rope(Buffer x, Buffer rotations, int heads, int dim) {
  const int half = rotations.width / 2;
  require(rotations.width % 2 == 0 && rotations.width <= dim, "rope: the rotations do not fit in a head");
  require(heads > 0 && heads <= x.width / dim, "rope: the heads do not fit in the buffer");
  record({&x, &rotations}, [this, x, rotations, heads, dim, half](const Batch&, int rows) {
    device_->for_rows(rows, heads * dim, [&](int row) {
      for (int head = 0; head < heads; ++head)
        device_->kernels.rope_head(x.row(row) + head * dim, rotations.row(row), rotations.row(row) + half, half);
    });
  });
}

void Program::convolve(Buffer x, Buffer kernel, Buffer shifts, int block, Buffer out) {
  const int taps = kernel.rows, groups = shifts.width / taps;
  require(kernel.width == x.width && out.width == x.width && x.data != out.data, "convolve: the buffers do not fit");
  require(block > 0 && shifts.width % taps == 0 && x.width % groups == 0, "convolve: the shifts do not fit");
  record({&x, &shifts, &out}, [this, x, kernel, shifts, block, out, taps, groups](const Batch&, int rows) {
    device_->for_rows(rows, x.width, [&](int row) {
      std::fill_n(out.row(row), x.width, 0.f);
      for (int tap = 0; tap < taps && tap <= row % block; ++tap)
        device_->kernels.add_weighted(x.row(row - tap), kernel.row(tap), shifts.row(row) + tap * groups,
                                      x.width / groups, x.width, out.row(row));
    });
  });
}

void Program::gate(Buffer gate_and_up, Activation activation, Buffer out) {
  require(gate_and_up.width == 2 * out.width, "gate: the input must be twice as wide as the output");
  const Gate gate{gate_and_up, activation, out};
  record({&gate_and_up, &out}, [this, gate](const Batch&, int rows) {
    device_->for_rows(rows, gate.x.width, [&](int row) { gate.run(device_->kernels, row, {0, gate.out.width}); });
  });
  last_gate_ = gate;
}

void Program::activate(Buffer x, Activation activation, Buffer out) {
  require(x.width == out.width, "activate: the widths differ");
  record({&x, &out}, [this, x, activation, out](const Batch&, int rows) {
    device_->for_rows(rows, x.width, [&](int row) {
      device_->kernels.gated_activation(activation, x.row(row), nullptr, x.width, out.row(row));
    });
  });
}

void Program::soft_cap(Buffer x, float cap) {
  require(cap > 0, "soft_cap: the cap must be positive");
  record({&x}, [this, x, cap](const Batch&, int rows) {
    device_->for_rows(rows, x.width, [&](int row) { device_->kernels.soft_cap(x.row(row), x.width, 1, cap); });
  });
}

void Program::clamp(Buffer x, float low, float high, Buffer out) {
  require(x.width == out.width, "clamp: the widths differ");
  record({&x, &out}, [this, x, low, high, out](const Batch&, int rows) {
    device_->for_rows(rows, x.width,
                      [&](int row) { device_->kernels.clamp(x.row(row), low, high, x.width, out.row(row)); });
  });
}

void Program::add(Buffer x, Buffer out, float scale) {
  require(x.width == out.width, "add: the widths differ");
  record({&x, &out}, [this, x, out, scale](const Batch&, int rows) {
    device_->for_rows(rows, x.width,
                      [&](int row) { device_->kernels.add_scaled(x.row(row), scale, x.width, out.row(row)); });
  });
}

void Program::scale(Buffer x, float factor) {
  record({&x}, [this, x, factor](const Batch&, int rows) {
    device_->for_rows(rows, x.width, [&](int row) { device_->kernels.scale(factor, x.width, x.row(row)); });
  });
}

void Program::multiply(Buffer x, Buffer out) {
  require(x.width == out.width || x.width == 1, "multiply: the widths differ");
  record({&x, &out}, [this, x, out](const Batch&, int rows) {
    device_->for_rows(rows, out.width, [&](int row) {
      if (x.width == 1) device_->kernels.scale(*x.row(row), out.width, out.row(row));
      else device_->kernels.multiply(x.row(row), out.width, out.row(row));
    });
  });
}

void Program::copy(Buffer x, Buffer out, int first) {
  require(first >= 0 && first <= x.width - out.width, "copy: the input lacks some of the columns");
  record({&x, &out}, [x, out, first](const Batch&, int rows) {
    for (int row = 0; row < rows; ++row) std::memmove(out.row(row), x.row(row) + first, sizeof(float) * out.width);
  });
}

void Program::select_outputs(Buffer x, Buffer out) {
  require(x.width == out.width, "select_outputs: the widths differ");
  max_rows_ = std::min(max_rows_, x.rows);
  selected_ = true;
  record({&out}, [x, out](const Batch& batch, int rows) {
    for (int row = 0; row < rows; ++row) std::memmove(out.row(row), x.row(batch.outputs[row]), sizeof(float) * x.width);
  });
}

}  // namespace forerun
