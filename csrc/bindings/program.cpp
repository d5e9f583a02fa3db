// Programs, and the recurrent states that they work on.
#include "runtime/program.h"

#include "common.h"

using namespace forerun;

namespace {

using Rows = nb::ndarray<float, nb::device::cpu>;
using MaybeRows = std::optional<Rows>;
using ImageFields = std::tuple<int, nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>, int>;
using SpanFields = std::tuple<Ids, int, Ids, Ids, int, std::optional<std::shared_ptr<RecurrentState>>, int, Ids,
                              std::vector<ImageFields>>;
using ShapeFields = std::tuple<int, int, int, int, int, int, int, bool>;
using RoutingFields = std::tuple<int, int, bool, bool, int, int, float, float>;

Buffer buffer(const Rows& array, size_t dimensions = 2) {
  require(array.ndim() == dimensions, dimensions == 2 ? "expected a matrix" : "expected a vector");
  const size_t rows = dimensions == 2 ? array.shape(0) : 1, width = array.shape(dimensions - 1);
  require(is_dimension(rows) && is_dimension(width), "an array is empty or too large");
  require(is_aligned(array.data()), "an array is not aligned");
  const int64_t stride = rows > 1 ? array.stride(0) : int64_t(width);
  require((width == 1 || array.stride(dimensions - 1) == 1) && stride >= int64_t(width) && is_dimension(stride),
          "an array's rows are not contiguous");
  return {array.data(), int(rows), int(width), std::make_shared<Rows>(array), int(stride)};
}

std::optional<Buffer> buffer(const MaybeRows& array, size_t dimensions) {
  return array ? std::optional(buffer(*array, dimensions)) : std::nullopt;
}

// It points into the fields' arrays.
Span span_of(SpanFields& fields) {
  auto& [tokens, start, pages, parents, outputs, state, delta, positions, images] = fields;
  Span span{std::move(tokens),       start, std::move(pages),    std::move(parents), outputs,
            state.value_or(nullptr), delta, std::move(positions)};
  for (const auto& [first, rows, attention] : images) {
    require(is_dimension(rows.shape(0)) && is_dimension(rows.shape(1)) && is_aligned(rows.data()),
            "a picture's array is empty, too large or not aligned");
    span.images.push_back({first, int(rows.shape(0)), rows.data(), int(rows.shape(1)), attention});
  }
  return span;
}

void bind_state(nb::module_& module) {
  nb::class_<RecurrentState>(module, "RecurrentState")
      .def(
          "__init__",
          [](RecurrentState* self, std::shared_ptr<Device> device, ShapeFields shape) {
            new (self) RecurrentState(std::move(device), from_tuple<StateShape>(shape));
          },
          "device"_a, "shape"_a)
      .def_prop_ro("length", &RecurrentState::length)
      .def_prop_ro("values",
                   [](RecurrentState& self) {
                     const size_t count = self.shape.bytes() / sizeof(float);
                     return nb::ndarray<nb::numpy, const float, nb::ndim<1>>(self.values(), {count}, nb::find(self));
                   })
      .def("clear", &RecurrentState::clear, WithoutGil())
      .def(
          "restore",
          [](RecurrentState& self, nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> saved,
             int length) { self.restore(saved.data(), saved.size(), length); },
          "saved"_a, "length"_a, WithoutGil())
      .def("copy_from", &RecurrentState::copy_from, "other"_a, WithoutGil())
      .def("save_at", &RecurrentState::save_at, "length"_a, "copy"_a, WithoutGil())
      .def("save_each_page", &RecurrentState::save_each_page, "copy"_a, WithoutGil())
      .def("commit", &RecurrentState::commit, "path"_a, WithoutGil());
}

}  // namespace

void bind_program(nb::module_& module) {
  bind_state(module);
  const auto x = "x"_a.noconvert(), out = "out"_a.noconvert();
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Device>>(), "device"_a)
      .def(
          "embed",
          [](Program& self, std::shared_ptr<Matrix> table, Rows out, float scale) {
            self.embed(table, buffer(out), scale);
          },
          "table"_a, out, "scale"_a = 1.f)
      .def(
          "embed_images", [](Program& self, Rows out, int part) { self.embed_images(buffer(out), part); }, out,
          "part"_a)
      .def(
          "embed_positions",
          [](Program& self, std::shared_ptr<Matrix> table, Rows out) { self.embed_positions(table, buffer(out)); },
          "table"_a, out)
      .def(
          "linear",
          [](Program& self, Rows x, const MatrixStack& weights, Rows out, MaybeRows bias, bool accumulate) {
            self.linear(buffer(x), weights, buffer(out), buffer(bias, 1), accumulate);
          },
          x, "weights"_a, out, "bias"_a.noconvert().none(), "accumulate"_a)
      .def(
          "linear_heads",
          [](Program& self, Rows x, std::vector<MatrixStack> weights, Rows out) {
            self.linear_heads(buffer(x), std::move(weights), buffer(out));
          },
          x, "weights"_a, out)
      .def(
          "rms_norm",
          [](Program& self, Rows x, Rows weight, float eps, Rows out) {
            self.rms_norm(buffer(x), buffer(weight, 1), eps, buffer(out));
          },
          x, "weight"_a.noconvert(), "eps"_a, out)
      .def(
          "layer_norm",
          [](Program& self, Rows x, Rows weight, Rows bias, float eps, Rows out) {
            self.layer_norm(buffer(x), buffer(weight, 1), buffer(bias, 1), eps, buffer(out));
          },
          x, "weight"_a.noconvert(), "bias"_a.noconvert(), "eps"_a, out)
      .def(
          "norm_heads",
          [](Program& self, Rows x, Rows weights, float eps) { self.norm_heads(buffer(x), buffer(weights), eps); }, x,
          "weights"_a.noconvert(), "eps"_a)
      .def(
          "rotations",
          [](Program& self, Rows frequencies, float scale, Rows out, int offset, Ids axes) {
            self.rotations(buffer(frequencies, 1), scale, offset, std::move(axes), buffer(out));
          },
          "frequencies"_a.noconvert(), "scale"_a, out, "offset"_a = 0, "axes"_a = Ids())
      .def(
          "scale_by_position",
          [](Program& self, Rows x, float beta, int period) { self.scale_by_position(buffer(x), beta, period); }, x,
          "beta"_a, "period"_a)
      .def(
          "rope",
          [](Program& self, Rows x, Rows rotations, int heads, int dim) {
            self.rope(buffer(x), buffer(rotations), heads, dim);
          },
          x, "rotations"_a.noconvert(), "heads"_a, "dim"_a)
      .def(
          "attention",
          [](Program& self, Rows x, std::shared_ptr<KVStore> store, int layer, float scale, Rows out, int window,
             float soft_cap, bool causal, MaybeRows sinks) {
            self.attention(buffer(x), store, layer, {scale, window, soft_cap}, causal, buffer(sinks, 1), buffer(out));
          },
          x, "store"_a, "layer"_a, "scale"_a, out, "window"_a = 0, "soft_cap"_a = 0.f, "causal"_a = true,
          "sinks"_a.noconvert() = nb::none())
      .def(
          "cache_kv",
          [](Program& self, Rows x, std::shared_ptr<KVStore> store, int layer) {
            self.cache_kv(buffer(x), store, layer);
          },
          x, "store"_a, "layer"_a)
      .def(
          "convolve",
          [](Program& self, Rows x, Rows kernel, Rows shifts, int block, Rows out) {
            self.convolve(buffer(x), buffer(kernel), buffer(shifts), block, buffer(out));
          },
          x, "kernel"_a.noconvert(), "shifts"_a.noconvert(), "block"_a, out)
      .def(
          "short_conv",
          [](Program& self, Rows x, Rows weights, ShapeFields shape, int layer, Rows out) {
            self.short_conv(buffer(x), buffer(weights), from_tuple<StateShape>(shape), layer, buffer(out));
          },
          x, "weights"_a.noconvert(), "shape"_a, "layer"_a, out)
      .def(
          "delta_rule",
          [](Program& self, Rows x, Rows gates, Rows constants, ShapeFields shape, int layer, Rows out) {
            self.delta_rule(buffer(x), buffer(gates), buffer(constants), from_tuple<StateShape>(shape), layer,
                            buffer(out));
          },
          x, "gates"_a.noconvert(), "constants"_a.noconvert(), "shape"_a, "layer"_a, out)
      .def(
          "gate",
          [](Program& self, Rows x, Activation activation, Rows out) { self.gate(buffer(x), activation, buffer(out)); },
          x, "activation"_a, out)
      .def(
          "activate",
          [](Program& self, Rows x, Activation activation, Rows out) {
            self.activate(buffer(x), activation, buffer(out));
          },
          x, "activation"_a, out)
      .def(
          "mix_experts",
          [](Program& self, Rows x, Rows router_logits, Rows out, std::vector<MatrixStack> gate_and_up,
             std::vector<MatrixStack> down, RoutingFields routing, Activation activation, MaybeRows choice_bias,
             MaybeRows scales, MaybeRows gate_and_up_bias, MaybeRows down_bias) {
            self.mix_experts(
                buffer(x), buffer(router_logits),
                {std::move(gate_and_up), std::move(down), from_tuple<Routing>(routing), activation,
                 buffer(choice_bias, 1), buffer(scales, 1), buffer(gate_and_up_bias, 2), buffer(down_bias, 2)},
                buffer(out));
          },
          x, "router_logits"_a.noconvert(), out, "gate_and_up"_a, "down"_a, "routing"_a, "activation"_a,
          "choice_bias"_a.noconvert() = nb::none(), "scales"_a.noconvert() = nb::none(),
          "gate_and_up_bias"_a.noconvert() = nb::none(), "down_bias"_a.noconvert() = nb::none())
      .def(
          "soft_cap", [](Program& self, Rows x, float cap) { self.soft_cap(buffer(x), cap); }, x, "cap"_a)
      .def(
          "clamp",
          [](Program& self, Rows x, float low, float high, Rows out) { self.clamp(buffer(x), low, high, buffer(out)); },
          x, "low"_a, "high"_a, out)
      .def(
          "add", [](Program& self, Rows x, Rows out, float scale) { self.add(buffer(x), buffer(out), scale); }, x, out,
          "scale"_a = 1.f)
      .def(
          "scale", [](Program& self, Rows x, float factor) { self.scale(buffer(x), factor); }, x, "factor"_a)
      .def(
          "multiply", [](Program& self, Rows x, Rows out) { self.multiply(buffer(x), buffer(out)); }, x, out)
      .def(
          "copy", [](Program& self, Rows x, Rows out, int first) { self.copy(buffer(x), buffer(out), first); }, x, out,
          nb::arg("first") = 0)
      .def(
          "select_outputs", [](Program& self, Rows x, Rows out) { self.select_outputs(buffer(x), buffer(out)); }, x,
          out)
      .def("pause", &Program::pause)
      .def(
          "run",
          [](Program& self, std::vector<SpanFields> fields, nb::handle at_pause) {
            std::vector<Span> spans;
            for (SpanFields& one : fields) spans.push_back(span_of(one));
            const Batch batch(std::move(spans));
            for (int segment = 0; segment <= self.pauses(); ++segment) {
              if (segment > 0) at_pause(segment - 1);
              const nb::gil_scoped_release released;
              self.run(batch, segment);
            }
          },
          "spans"_a, "at_pause"_a = nb::none())
      .def_prop_ro("experts_read", &Program::experts_read);
}
