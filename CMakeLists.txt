cmake_minimum_required(VERSION 3.18...3.31)
project(forerun LANGUAGES CXX)

option(FORERUN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(FORERUN_ISAS "" CACHE STRING "Build only these instruction sets, such as avx2, beside the portable one")
set(FORERUN_CUDA AUTO CACHE STRING "Compile the suffix automaton for GPUs: ON, OFF, or AUTO if CUDA 12 or later is found")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# Left alone, the compiler fuses a multiply and an add in one copy of a loop and not in another,
# and a row's bits would depend on its tile. The kernels fuse by hand.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag("-Werror -ffp-contract=off" HAS_FP_CONTRACT)
if(MSVC OR NOT HAS_FP_CONTRACT)
  message(FATAL_ERROR "Forerun is exact only with -ffp-contract=off, which ${CMAKE_CXX_COMPILER} does not take. "
    "Use GCC or Clang, or install a wheel.")
endif()
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno)
set(WARNINGS -Wall -Wextra -Wno-psabi)
if(FORERUN_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -DFORERUN_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(runtime STATIC
  csrc/runtime/attention.cpp csrc/runtime/device.cpp csrc/runtime/gguf_blocks.cpp
  csrc/runtime/moe.cpp csrc/runtime/program.cpp csrc/runtime/recurrent.cpp
  csrc/runtime/recurrent_state.cpp csrc/runtime/sampler.cpp csrc/runtime/thread_pool.cpp csrc/suffix/speculate.cpp
  csrc/suffix/tree.cpp)
target_sources(runtime PRIVATE csrc/system/$<IF:$<BOOL:${WIN32}>,windows,posix>.cpp)
target_compile_options(runtime PRIVATE ${WARNINGS})
target_include_directories(runtime PUBLIC csrc)
target_link_libraries(runtime PUBLIC Threads::Threads)

# The same source for each instruction set; device.cpp chooses among them at run time.
function(add_kernels isa)
  if(FORERUN_ISAS AND NOT isa IN_LIST FORERUN_ISAS AND NOT isa STREQUAL portable)
    return()
  endif()
  string(TOUPPER ${isa} upper)
  target_compile_definitions(runtime PRIVATE FORERUN_HAS_${upper})
  add_library(kernels_${isa} OBJECT csrc/kernels/kernels.cpp csrc/kernels/attention/attention.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE FORERUN_ISA=${isa} FORERUN_${upper})
  target_compile_options(kernels_${isa} PRIVATE ${WARNINGS} ${ARGN})
  target_sources(runtime PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(portable)
set(PROCESSOR ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "Forerun's kernels are built for one architecture at a time. Set ARCHFLAGS to \"-arch arm64\".")
elseif(CMAKE_OSX_ARCHITECTURES)
  set(PROCESSOR ${CMAKE_OSX_ARCHITECTURES})
endif()
if(PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_options(runtime PRIVATE -mprfchw)  # processors that lack it ignore it
  add_kernels(avx2 -mavx2 -mfma -mf16c -mprfchw)
  # The instruction itself is tried, since some compilers take the flag with an assembler that lacks it.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mavxvnni)
  check_cxx_source_compiles([=[int main() { asm("%{vex%} vpdpbusd %%ymm0, %%ymm1, %%ymm2" ::: "xmm2"); }]=] HAS_AVX_VNNI)
  unset(CMAKE_REQUIRED_FLAGS)
  if(HAS_AVX_VNNI)
    add_kernels(avx_vnni -mavx2 -mfma -mf16c -mprfchw -mavxvnni)
  endif()
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprfchw)
  add_kernels(avx512_bw ${AVX512})
  add_kernels(avx512 ${AVX512} -mavx512vnni)
elseif(PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
  if(APPLE)  # all of its cores have the dot product, and their i8mm is no faster
    add_kernels(neon_dot)
  else()
    add_kernels(neon_dot -march=armv8.2-a+dotprod)
    check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm HAS_NEON_I8MM)
    if(HAS_NEON_I8MM)
      add_kernels(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
    endif()
  endif()
endif()

set(BINDINGS csrc/bindings/files.cpp csrc/bindings/module.cpp csrc/bindings/operators.cpp csrc/bindings/program.cpp
  csrc/bindings/search.cpp csrc/bindings/suffix.cpp)
if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_STATIC NOMINSIZE STABLE_ABI ${BINDINGS})
  target_link_libraries(_native PRIVATE runtime)
  include(csrc/suffix/cuda.cmake)
  install(TARGETS _native LIBRARY DESTINATION forerun)
elseif(PYTHON_INCLUDE)
  include(wheels/module.cmake)
else()
  # Without Python, as when cross-compiling: programs that check each instruction set.
  foreach(check cross_check attention_check)
    add_executable(${check} tests/native/${check}.cpp)
    target_link_libraries(${check} PRIVATE runtime)
  endforeach()
endif()

add_executable(kernel_bench EXCLUDE_FROM_ALL benchmarks/kernels.cpp)
target_link_libraries(kernel_bench PRIVATE runtime)
