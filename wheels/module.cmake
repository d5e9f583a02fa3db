# The Python module for another system's Python, which cannot be run to ask how. wheels/build.py gives the variables.
add_library(_native MODULE ${BINDINGS} ${NANOBIND}/src/nb_combined.cpp)
set_source_files_properties(${NANOBIND}/src/nb_combined.cpp PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
set_target_properties(_native PROPERTIES PREFIX "" SUFFIX .module)
target_include_directories(_native SYSTEM PRIVATE ${PYTHON_INCLUDE} ${NANOBIND}/include ${NANOBIND}/ext/robin_map/include)
target_compile_definitions(_native PRIVATE NB_COMPACT_ASSERTIONS $<$<BOOL:${STABLE_ABI}>:Py_LIMITED_API=0x030C0000>)
target_link_libraries(_native PRIVATE runtime ${PYTHON_LIBRARY})
