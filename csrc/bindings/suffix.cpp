// The text indexes. Their calls take microseconds and keep the GIL, which makes them safe to share.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "suffix/extend.h"
#include "suffix/growing_automaton.h"
#include "suffix/speculate.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace forerun;
using namespace forerun::suffix;

namespace {

// The last `max_tokens` tokens of a sequence of ints, or of a buffer of int32 such as a NumPy array.
std::vector<Token> last_tokens(nb::handle tokens, size_t max_tokens = SIZE_MAX) {
  if (PyObject_CheckBuffer(tokens.ptr())) {
    Py_buffer view;
    if (PyObject_GetBuffer(tokens.ptr(), &view, PyBUF_RECORDS_RO) != 0) throw nb::python_error();
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
    require(view.ndim == 1, "an array of tokens must have ndim=1");
    const char* format = view.format + (view.format[0] == '=' || view.format[0] == '@');
    require(view.itemsize == 4 && (!std::strcmp(format, "i") || !std::strcmp(format, "l")),
            "an array of tokens must have dtype=int32");
    require(PyBuffer_IsContiguous(&view, 'C'), "an array of tokens must be contiguous");
    std::vector<Token> last(std::min(size_t(view.shape[0]), max_tokens));
    if (!last.empty())
      std::memcpy(last.data(), static_cast<const char*>(view.buf) + view.len - 4 * last.size(), 4 * last.size());
    return last;
  }
  const Py_ssize_t length = PySequence_Size(tokens.ptr());
  if (length < 0) throw nb::python_error();
  std::vector<Token> last(std::min(size_t(length), max_tokens));
  for (size_t i = 0; i < last.size(); ++i) {
    const nb::object item = nb::steal(PySequence_GetItem(tokens.ptr(), length - last.size() + i));
    const long long token = item.is_valid() ? PyLong_AsLongLong(item.ptr()) : -1;
    if (token == -1 && PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_OverflowError)) throw nb::python_error();
    const bool overflowed = token == -1 && PyErr_Occurred();
    if (overflowed) PyErr_Clear();
    require(!overflowed && token >= INT32_MIN && token <= INT32_MAX, "a token id does not fit in 32 bits");
    last[i] = Token(token);
  }
  return last;
}

// The arrays are given by address, since they may be on a GPU. `forerun.suffix.device` has checked them.
void extend_automata(std::array<uintptr_t, 6> arrays, int requests, int draft_width, int accepted_width, int gpu,
                     [[maybe_unused]] uintptr_t stream) {
  auto ints = [&](int index) { return reinterpret_cast<int32_t*>(arrays[index]); };
  const ExtendArgs args{reinterpret_cast<Automaton**>(arrays[0]),
                        ints(1),
                        ints(2),
                        ints(3),
                        ints(4),
                        ints(5),
                        requests,
                        draft_width,
                        accepted_width};
  if (gpu < 0) {
    for (int row = 0; row < requests; ++row) extend_request(args, row);
    return;
  }
  const char* failure = "this build has no CUDA kernel";
#if defined(FORERUN_CUDA)
  failure = extend_on_gpu(args, gpu, reinterpret_cast<void*>(stream));
#endif
  if (failure) throw std::runtime_error(failure);
}

void build_automaton(nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> block, int capacity,
                     nb::handle tokens) {
  const std::vector<Token> all = last_tokens(tokens);
  require(capacity > 0 && capacity <= Automaton::kMaxCapacity && all.size() <= size_t(capacity),
          "the automaton's capacity is out of range");
  require(block.size() == Automaton::bytes_for(capacity) && reinterpret_cast<uintptr_t>(block.data()) % 4 == 0,
          "the block does not fit the automaton");
  std::memset(block.data(), 0, block.size());
  Automaton* automaton = Automaton::start(block.data(), capacity);
  for (Token token : all) automaton->append(token);
}

}  // namespace

void bind_suffix(nb::module_& module) {
#if defined(FORERUN_CUDA)
  module.attr("HAS_CUDA") = true;
#else
  module.attr("HAS_CUDA") = false;
#endif
  module.def("automaton_bytes", &Automaton::bytes_for, "capacity"_a);
  module.def("build_automaton", &build_automaton, "block"_a.noconvert(), "capacity"_a, "tokens"_a);
  module.def("extend_automata", &extend_automata, "arrays"_a, "requests"_a, "draft_width"_a, "accepted_width"_a,
             "gpu"_a, "stream"_a);

  nb::class_<Tree>(module, "SuffixTree")
      .def(nb::init<int>(), "max_depth"_a)
      .def_prop_ro("nbytes", &Tree::bytes)
      .def("open", &Tree::open)
      .def("close", &Tree::close, "text"_a)
      .def("remove", &Tree::remove, "text"_a)
      .def(
          "append",
          [](Tree& self, int text, nb::handle tokens, Tree* other, int other_text) {
            const std::vector<Token> all = last_tokens(tokens);
            self.append(text, all.data(), all.size());
            if (other) other->append(other_text, all.data(), all.size());
          },
          "text"_a, "tokens"_a, "other"_a.none() = nb::none(), "other_text"_a = 0)
      .def(
          "speculate",
          [](const Tree& self, const Tree* other, nb::handle context, int max_tokens, float factor, float offset,
             float min_token_prob, bool branch) {
            const std::vector<Token> last = last_tokens(context, self.max_depth());
            const SpeculationParams params{max_tokens, factor, offset, min_token_prob, branch};
            Draft best = speculate(self, last.data(), last.size(), params);
            if (other)
              if (Draft theirs = speculate(*other, last.data(), last.size(), params); theirs.score > best.score)
                best = std::move(theirs);
            return nb::make_tuple(best.tokens, best.parents, best.probs, best.score, best.match_length);
          },
          "other"_a.none(), "context"_a, "max_tokens"_a, "factor"_a, "offset"_a, "min_chance"_a, "branch"_a);

  nb::class_<GrowingAutomaton>(module, "SuffixAutomaton")
      .def(nb::init<>())
      .def("__len__", [](GrowingAutomaton& self) { return self.automaton().length(); })
      .def(
          "append",
          [](GrowingAutomaton& self, nb::handle tokens) {
            const std::vector<Token> all = last_tokens(tokens);
            self.append(all.data(), all.size());
          },
          "tokens"_a)
      .def(
          "draft",
          [](GrowingAutomaton& self, int max_tokens) {
            Automaton& automaton = self.automaton();
            std::vector<Token> tokens(std::clamp(max_tokens, 0, automaton.length()));
            tokens.resize(automaton.draft(tokens.data(), int32_t(tokens.size())));
            return std::pair(automaton.match().length, tokens);
          },
          "most"_a);
}
