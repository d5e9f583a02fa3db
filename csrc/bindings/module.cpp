// The Python module `forerun._native`.
#include <nanobind/nanobind.h>

void bind_files(nanobind::module_& module);
void bind_operators(nanobind::module_& module);
void bind_program(nanobind::module_& module);
void bind_search(nanobind::module_& module);
void bind_suffix(nanobind::module_& module);

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // a model that is still alive when Python exits is no leak
  bind_files(module);
  bind_operators(module);
  bind_program(module);
  bind_search(module);
  bind_suffix(module);
}
