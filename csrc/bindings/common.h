// What the bindings of the operators share. Arrays are never converted: a copy would take the writes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using namespace nb::literals;

using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Ids = std::vector<int32_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % alignof(float) == 0; }

template <class Struct, class Fields> Struct from_tuple(Fields& fields) {
  return std::apply([](auto&... field) { return Struct{std::move(field)...}; }, fields);
}
