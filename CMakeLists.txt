cmake_minimum_required(VERSION 3.24)
project(freqdg LANGUAGES CXX)

set(FREQDG_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO (where nvcc works)")
option(FREQDG_SANITIZE "Build the CPU module with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/bindings.cpp csrc/cpu/fft_plan.cpp csrc/cpu/runtime.cpp)
if(FREQDG_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  target_compile_options(_cpu PRIVATE ${sanitize})
  target_link_options(_cpu PRIVATE ${sanitize})
endif()

# The kernels, once per instruction set, each in its own namespace. The bindings choose at run time.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT
    csrc/cpu/fft.cpp csrc/cpu/filter_layout.cpp csrc/cpu/spectral_filter.cpp csrc/cpu/augment.cpp
    csrc/cpu/folded_layout.cpp csrc/cpu/folded_filter.cpp csrc/cpu/short_grid.cpp
    csrc/cpu/eigh.cpp csrc/cpu/low_rank_project.cpp csrc/cpu/bilinear.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE FREQDG_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE
    -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno ${ARGN} ${sanitize})
  target_link_libraries(_cpu PRIVATE kernels_${isa})
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  target_compile_definitions(_cpu PRIVATE FREQDG_X86)
endif()

if(FREQDG_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(FREQDG_CUDA ON)
  else()
    set(FREQDG_CUDA OFF)
  endif()
endif()

if(FREQDG_CUDA)
  enable_language(CUDA)
  # Machine code for Ampere, Ada and Hopper, and PTX for what comes after. CUDAARCHS overrides this.
  if(NOT DEFINED ENV{CUDAARCHS} AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
    set(CMAKE_CUDA_ARCHITECTURES 80)
  elseif(NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90)
  endif()
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/bindings.cpp csrc/cuda/launch.cu)
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
endif()
