cmake_minimum_required(VERSION 3.24)
project(unghost LANGUAGES CXX)

set(UNGHOST_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
set_property(CACHE UNGHOST_CUDA PROPERTY STRINGS AUTO ON OFF)
option(UNGHOST_SANITIZE "Build the CPU code with ASan and UBSan, for .ci/sanitize" OFF)

set(CPU_KERNELS csrc/attention/cpu.cpp csrc/descend/cpu.cpp csrc/gelu/cpu.cpp csrc/omp/cpu.cpp
  csrc/semi_nmf/cpu.cpp csrc/unit_rows/cpu.cpp)
set(CUDA_KERNELS csrc/attention/cuda.cu csrc/common/cuda_device.cu csrc/descend/cuda.cu
  csrc/omp/cuda.cu csrc/semi_nmf/cuda.cu csrc/unit_rows/cuda.cu)

if(MSVC)
  message(FATAL_ERROR "unghost needs GCC or Clang, on Linux or macOS. On Windows, use WSL.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(UNGHOST_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # -O1 compiles several times faster than -O3, and removes fewer of the faulty accesses.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1;-fno-omit-frame-pointer>")
  add_link_options(${sanitizers})
  set_source_files_properties(csrc/bindings.cpp PROPERTIES COMPILE_OPTIONS -O0) # faster still
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# NO_EXTRAS: link-time optimisation could move code between the instruction sets.
pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp csrc/common/isa.cpp csrc/common/threads.cpp)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION unghost)

# The CPU kernels are compiled once per instruction set: see csrc/common/simd.h.
function(add_cpu_kernels isa)
  add_library(kernels_${isa} OBJECT ${CPU_KERNELS})
  target_compile_definitions(kernels_${isa} PRIVATE UNGHOST_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_cpu_kernels(portable)
# Ask the compiler, not the host: the build may be a cross or a universal one.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef UNGHOST_X86)
if(UNGHOST_X86)
  add_cpu_kernels(avx2 -mavx2 -mfma)
  add_cpu_kernels(avx512 -mavx2 -mfma -mavx512f)
  target_compile_definitions(_native PRIVATE UNGHOST_X86)
endif()

string(TOUPPER "${UNGHOST_CUDA}" cuda_choice)
set(without_cuda "")
if(NOT UNGHOST_CUDA)
  set(without_cuda "UNGHOST_CUDA is off")
else()
  include(CheckLanguage)
  include(CheckSourceCompiles)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE) # look again: a kept build folder remembers a failure
  endif()
  check_language(CUDA)
  set(host_advice "set CUDAHOSTCXX to a C++ compiler that it supports, or CUDACXX to another nvcc")
  if(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(default_architectures ON)
    endif()
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
      set(without_cuda "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.0; set CUDACXX to a newer one")
    else()
      if(default_architectures)
        # Code for each major version serves its minor ones, and the PTX serves later GPUs.
        set(architectures 80-real 90)
        if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
          list(APPEND architectures 100-real 120-real)
        endif()
        set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures" FORCE)
      endif()
      # CMake's own check includes few headers, and nvcc can fail on a newer standard library.
      set(CMAKE_CUDA_STANDARD 17)
      check_source_compiles(CUDA [[
        #include <algorithm>
        #include <cmath>
        #include <stdexcept>
        #include <string>
        int main() { return 0; }
      ]] UNGHOST_NVCC_READS_HEADERS)
      if(NOT UNGHOST_NVCC_READS_HEADERS)
        unset(UNGHOST_NVCC_READS_HEADERS CACHE)
        set(without_cuda "${CMAKE_CUDA_COMPILER} cannot compile the host's C++ headers; ${host_advice}")
      endif()
    endif()
  else()
    set(nvcc "$ENV{CUDACXX}")
    if(NOT nvcc)
      unset(nvcc)
      find_program(nvcc nvcc PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
    endif()
    if(nvcc)
      set(without_cuda "${nvcc} cannot build a test program; ${host_advice}")
    else()
      set(without_cuda "nvcc was not found; put it on the PATH, or set CUDACXX")
    endif()
  endif()
  if(without_cuda AND NOT cuda_choice STREQUAL "AUTO")
    message(FATAL_ERROR "UNGHOST_CUDA is on, but ${without_cuda}.")
  endif()
endif()

if(without_cuda)
  message(STATUS "unghost: building for the CPU only, because ${without_cuda}")
else()
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  message(STATUS "unghost: building with CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
  target_sources(_native PRIVATE ${CUDA_KERNELS})
  target_compile_definitions(_native PRIVATE UNGHOST_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
  list(JOIN architectures " " shown)
  set_source_files_properties(csrc/bindings.cpp PROPERTIES
    COMPILE_DEFINITIONS UNGHOST_CUDA_ARCHITECTURES="${shown}")
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>")
  # Keep the static runtime's symbols apart from those of the runtime that torch loads.
  target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
  set_target_properties(_native PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 17)
endif()
