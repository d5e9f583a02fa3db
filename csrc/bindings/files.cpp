// Mappings of model files.
#include "common.h"
#include "runtime/mapped_file.h"

using namespace forerun;

void bind_files(nb::module_& module) {
  using Memory = std::shared_ptr<std::byte>;
  nb::class_<MappedFile>(module, "MappedFile")
      .def(nb::init<int>(), "descriptor"_a)
      .def_prop_ro("has_lost_pages", &MappedFile::has_lost_pages)
      .def(
          "map",
          [](const MappedFile& file, size_t offset, size_t bytes) {
            auto* memory = new Memory(file.map(offset, bytes));
            const nb::capsule owner(memory, [](void* held) noexcept { delete static_cast<Memory*>(held); });
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(memory->get(), {bytes}, owner);
          },
          "offset"_a, "bytes"_a);
}
