// Memory and mappings of files, as NumPy's arrays.
#include "common.h"
#include "runtime/memory.h"

using namespace forerun;

namespace {

template <class Byte> auto array_of(std::shared_ptr<std::byte> memory, size_t bytes) {
  using Memory = std::shared_ptr<std::byte>;
  auto* held = new Memory(std::move(memory));
  const nb::capsule owner(held, [](void* pointer) noexcept { delete static_cast<Memory*>(pointer); });
  return nb::ndarray<nb::numpy, Byte, nb::ndim<1>>(reinterpret_cast<Byte*>(held->get()), {bytes}, owner);
}

}  // namespace

void bind_files(nb::module_& module) {
  using sys::MappedFile;
  module.def(
      "map_memory",
      [](size_t bytes, bool huge_pages) { return array_of<uint8_t>(map_memory(bytes, huge_pages), bytes); }, "bytes"_a,
      "huge_pages"_a);
  nb::class_<MappedFile>(module, "MappedFile")
      .def(nb::init<intptr_t>(), "file"_a)
      .def_prop_ro("has_lost_pages", &MappedFile::has_lost_pages)
      .def(
          "map",
          [](const MappedFile& file, size_t offset, size_t bytes) {
            return array_of<uint8_t>(file.map(offset, bytes, true), bytes);
          },
          "offset"_a, "bytes"_a)
      .def(
          "view",
          [](const MappedFile& file, size_t bytes) {
            return array_of<const uint8_t>(file.map(0, bytes, false), bytes);
          },
          "bytes"_a);
}
