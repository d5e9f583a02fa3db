// Devices, matrices and the KV cache.
#include "common.h"
#include "runtime/kv_store.h"
#include "runtime/matrix.h"
#include "runtime/sampler.h"

using namespace forerun;

namespace {

using Logits = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using TokenIds = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using RawRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using PackedBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using RuleFields = std::tuple<float, int, float, float, uint64_t, uint32_t, float, Ids, Ids, std::vector<float>,
                              std::vector<uint32_t>>;
using Codebook = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

int vocabulary_of(const Logits& logits) {
  require(is_dimension(logits.shape(0)) && is_aligned(logits.data()), "the logits are empty, too many or not aligned");
  return int(logits.shape(0));
}

FloatRows float_rows(const RawRows& rows, Format format) {
  const size_t size = element_bytes(format);
  require(rows.shape(1) % size == 0, "a row is not a whole number of weights");
  return {rows.data(), format, rows.shape(0), rows.shape(1) / size};
}

QuantisedRows quantised_rows(const ByteRows& quants, const Floats& scales, const ByteRows& zero_points) {
  const size_t outputs = zero_points.shape(0), groups = zero_points.shape(1);
  require(scales.ndim() == 2 && scales.shape(0) == outputs && scales.shape(1) == groups && is_aligned(scales.data()) &&
              quants.shape(0) == outputs && quants.shape(1) == groups * kQuantGroup,
          "each group of codes needs one scale and one zero");
  return {{quants.data(), scales.data(), zero_points.data()}, outputs, groups};
}

std::shared_ptr<std::byte> shared(const PackedBytes& packed) {
  return {std::make_shared<PackedBytes>(packed), reinterpret_cast<std::byte*>(packed.data())};
}

BlockRows block_rows(const RawRows& rows, Format format, const Codebook& codebook) {
  return {format, rows.data(), rows.shape(0), rows.shape(1), codebook.data(), codebook.size()};
}

}  // namespace

void bind_operators(nb::module_& module) {
  module.attr("PAGE_SLOTS") = kPageSlots;
  module.attr("QUANT_GROUP") = kQuantGroup;
  module.def("instruction_sets", &instruction_sets);

  nb::enum_<Format> formats(module, "Format");
  for (int index = 0; index < kFormatCount; ++index) formats.value(kFormats[index].name, Format(index));
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("gelu", Activation::gelu)
      .value("sigmoid", Activation::sigmoid)
      .value("swiglu_oai", Activation::swiglu_oai);

  module.def(
      "block_sizes",
      [](Format format) {
        const size_t in_file = block_decoder(format).block_bytes;
        return std::tuple(layout_of(format).block, in_file, packed_block_bytes(format));
      },
      "format"_a);
  module.def(
      "dequantise",
      [](const RawRows& rows, Format format, const Codebook& codebook, const Floats& out) {
        const BlockRows source = block_rows(rows, format, codebook);
        require(out.size() == source.outputs * source.inputs && is_aligned(out.data()),
                "the output does not fit the blocks");
        dequantise(source, out.data());
      },
      "rows"_a.noconvert(), "format"_a, "codebook"_a.noconvert(), "out"_a.noconvert(), WithoutGil());

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def(
          "rank",
          [](Device& self, const Logits& logits, RuleFields rule, int count, const std::optional<TokenIds>& tokens) {
            require(!tokens || (tokens->shape(0) == logits.shape(0) && is_aligned(tokens->data())),
                    "each logit needs one token");
            return rank(self, logits.data(), vocabulary_of(logits), from_tuple<SamplingRule>(rule), count,
                        tokens ? tokens->data() : nullptr);
          },
          "logits"_a.noconvert(), "rule"_a, "count"_a, "tokens"_a.noconvert() = nb::none(), WithoutGil())
      .def(
          "weigh",
          [](Device& self, const Logits& logits, RuleFields rule, const Floats& out) {
            require(out.ndim() == 1 && out.shape(0) == logits.shape(0) && is_aligned(out.data()),
                    "the output does not fit the logits");
            return weigh(self, logits.data(), vocabulary_of(logits), from_tuple<SamplingRule>(rule), out.data());
          },
          "logits"_a.noconvert(), "rule"_a, "out"_a.noconvert(), WithoutGil())
      .def(
          "quantise",
          [](Device& self, const RawRows& rows, Format stored, Format format, const ByteRows& quants,
             const Floats& scales, const ByteRows& zero_points) {
            quantise(self, float_rows(rows, stored), format, quantised_rows(quants, scales, zero_points));
          },
          "rows"_a.noconvert(), "stored"_a, "format"_a, "codes"_a.noconvert(), "scales"_a.noconvert(),
          "zeros"_a.noconvert(), WithoutGil())
      .def(
          "can_compress",
          [](Device& self, const RawRows& rows, Format stored) { return can_compress(self, float_rows(rows, stored)); },
          "rows"_a.noconvert(), "stored"_a, WithoutGil())
      .def("noise", &noise, "key"_a, "position"_a, "tokens"_a, WithoutGil())
      .def(
          "log_probabilities",
          [](Device& self, const Logits& logits, int token, int count) {
            return log_probabilities(self, logits.data(), vocabulary_of(logits), token, count);
          },
          "logits"_a.noconvert(), "token"_a, "count"_a, WithoutGil());

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::shared_ptr<Device>, Format, int, int>(), "device"_a, "format"_a, "outputs"_a, "inputs"_a)
      .def(
          "__init__",
          [](Matrix* self, std::shared_ptr<Device> device, Format format, int outputs, int inputs,
             const PackedBytes& packed) {
            new (self) Matrix(std::move(device), format, outputs, inputs, shared(packed), packed.size());
          },
          "device"_a, "format"_a, "outputs"_a, "inputs"_a, "packed"_a.noconvert())
      .def(
          "point_at", [](Matrix& self, const PackedBytes& packed) { self.point_at(shared(packed), packed.size()); },
          "packed"_a.noconvert())
      .def_ro("nbytes", &Matrix::bytes)
      .def_prop_ro("format", [](const Matrix& self) { return self.packed.format; })
      .def_prop_ro("outputs", [](const Matrix& self) { return self.packed.outputs; })
      .def_prop_ro("inputs", [](const Matrix& self) { return self.packed.inputs; })
      .def_prop_ro("packed",
                   [](Matrix& self) {
                     return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(self.memory.get(), {self.bytes},
                                                                         nb::find(self));
                   })
      .def(
          "fill",
          [](Matrix& self, int first, const RawRows& rows, Format format) {
            self.fill(first, float_rows(rows, format));
          },
          "first"_a, "rows"_a.noconvert(), "format"_a, WithoutGil())
      .def(
          "fill_blocks",
          [](Matrix& self, int first, const RawRows& rows, Format format, const Codebook& codebook) {
            self.fill(first, block_rows(rows, format, codebook));
          },
          "first"_a, "rows"_a.noconvert(), "format"_a, "codebook"_a.noconvert(), WithoutGil())
      .def(
          "fill_codes",
          [](Matrix& self, int first, const ByteRows& quants, const Floats& scales, const ByteRows& zero_points) {
            self.fill(first, quantised_rows(quants, scales, zero_points));
          },
          "first"_a, "codes"_a.noconvert(), "scales"_a.noconvert(), "zeros"_a.noconvert(), WithoutGil());

  nb::class_<MatrixStack>(module, "MatrixStack")
      .def(nb::init_implicit<std::shared_ptr<Matrix>>(), "matrix"_a)
      .def(nb::init<std::vector<std::shared_ptr<Matrix>>>(), "parts"_a)
      .def_ro("parts", &MatrixStack::parts);

  nb::enum_<KVFormat>(module, "KVFormat")
      .value("float32", KVFormat::float32)
      .value("int16", KVFormat::int16)
      .value("int8", KVFormat::int8);

  nb::class_<KVStore>(module, "KVStore")
      .def(nb::init<std::shared_ptr<Device>, KVFormat, int, int, int, int>(), "device"_a, "format"_a, "pages"_a,
           "layers"_a, "heads"_a, "dim"_a)
      .def_static("page_bytes", &KVStore::page_bytes, "format"_a, "layers"_a, "heads"_a, "dim"_a)
      .def(
          "page",
          [](KVStore& self, int number) {
            const auto [data, bytes] = self.page(number);
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(data, {bytes}, nb::find(self));
          },
          "number"_a)
      .def(
          "scale_channels",
          [](KVStore& self, int layer, const Floats& scales) {
            require(is_aligned(scales.data()), "the scales are not aligned");
            self.scale_channels(layer, scales.data(), scales.size());
          },
          "layer"_a, "scales"_a.noconvert(), WithoutGil())
      .def("move", &KVStore::move, "sources"_a, "targets"_a, WithoutGil())
      .def("discard", &KVStore::discard, "pages"_a, WithoutGil());
}
